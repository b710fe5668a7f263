"""Steps of GPT-2 XL in float16 under DeepSpeed's ZeRO-3. Attention is spelled out, as in 2022."""

import argparse
import json
import math
import os

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.ops.adam import FusedAdam
from torch import nn
from torch.utils.checkpoint import checkpoint

p = argparse.ArgumentParser()
p.add_argument("--depth", type=int, default=48)
p.add_argument("--batch", type=int, default=40)
a = p.parse_args()
D, HEADS, VOCAB, SEQ, DROP = 1600, 25, 50257, 1024, 0.1


def gelu(x):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))).tanh())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.n1, self.qkv, self.out = nn.LayerNorm(D), nn.Linear(D, 3 * D), nn.Linear(D, D)
        self.n2, self.up, self.down = nn.LayerNorm(D), nn.Linear(D, 4 * D), nn.Linear(4 * D, D)
        self.register_buffer("past", torch.ones(SEQ, SEQ, dtype=torch.uint8).tril())

    def mix(self, x, padding):
        q, k, v = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).split(D, 2))
        scores = q @ k.mT
        scores = scores / math.sqrt(D // HEADS)
        scores = scores.where(self.past.bool(), torch.finfo(scores.dtype).min)
        scores = scores + padding
        scores = scores.softmax(-1)
        scores = F.dropout(scores, DROP)
        return F.dropout(self.out((scores @ v).transpose(1, 2).flatten(2)), DROP)

    def forward(self, h, padding):
        mixed = self.mix(self.n1(h), padding)
        h = h + mixed
        return h + F.dropout(self.down(gelu(self.up(self.n2(h)))), DROP)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, D), nn.Embedding(SEQ, D)
        self.blocks = nn.ModuleList(Block() for _ in range(a.depth))
        self.norm, self.head = nn.LayerNorm(D), nn.Linear(D, VOCAB, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        padding = torch.zeros(a.batch, 1, 1, SEQ, dtype=torch.half, device=ids.device)
        h = F.dropout(self.words(ids) + self.places(torch.arange(SEQ, device=ids.device)), DROP)
        for block in self.blocks:
            h = checkpoint(block, h, padding, use_reentrant=True)
        logits = self.head(self.norm(h))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


config = {
    "train_micro_batch_size_per_gpu": a.batch,
    "fp16": {"enabled": True, "initial_scale_power": 5},
    "zero_optimization": {  # what Lightning's strategy sets
        "stage": 3,
        "overlap_comm": True,
        "allgather_bucket_size": 200_000_000,
        "reduce_bucket_size": 200_000_000,
        "sub_group_size": 10**12,
    },
}
deepspeed.init_distributed()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.half):
    model = Decoder()
engine, *_ = deepspeed.initialize(
    model=model, optimizer=FusedAdam(model.parameters(), 1e-3), config=config
)
for _ in range(3):
    ids = torch.randint(VOCAB, (a.batch, SEQ), device="cuda")
    engine.backward(engine(ids))
    engine.step()
print(json.dumps({"peak": torch.cuda.max_memory_allocated()}))
