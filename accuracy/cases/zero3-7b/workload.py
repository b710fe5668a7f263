"""Steps of a wide post-norm encoder under DeepSpeed's ZeRO-3, with every block recomputed."""

import argparse
import json
import os

import deepspeed
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

p = argparse.ArgumentParser()
p.add_argument("--bf16-states", action="store_true", help="master weights and moments too")
p.add_argument("--depth", type=int, default=32)
a = p.parse_args()
D, HEADS, VOCAB, SEQ = 4096, 32, 50257, 512


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.MultiheadAttention(D, HEADS, batch_first=True)
        self.n1, self.n2 = nn.LayerNorm(D), nn.LayerNorm(D)
        self.mlp = nn.Sequential(nn.Linear(D, 4 * D), nn.GELU(), nn.Linear(4 * D, D))

    def forward(self, h):
        mixed, weights = self.mix(h, h, h)
        h = self.n1(h + mixed)
        return self.n2(h + self.mlp(h))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, D), nn.Embedding(SEQ, D)
        self.blocks = nn.ModuleList(Block() for _ in range(a.depth))
        self.head = nn.Linear(D, VOCAB)

    def forward(self, ids):
        h = self.words(ids) + self.places(torch.arange(SEQ, device=ids.device)[None])
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=False)
        return self.head(h)


config = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 50_000_000,
        "stage3_param_persistence_threshold": 0,
    },
}
if a.bf16_states:
    config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    config["torch_autocast"] = {"enabled": True, "dtype": "torch.bfloat16"}

deepspeed.init_distributed()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = Encoder()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for _ in range(3):
    ids = torch.zeros(1, SEQ, dtype=torch.long).cuda()
    labels = ids.clone()
    with torch.autocast("cuda", torch.bfloat16, enabled=a.bf16_states):
        logits = engine(ids)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    loss.backward()
    engine.step()
    loss.item()
print(
    json.dumps({"held": torch.cuda.memory_allocated(), "peak": torch.cuda.max_memory_allocated()})
)
