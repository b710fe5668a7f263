"""Steps of OPT 1.3B in float16 under DeepSpeed's ZeRO-2. Attention is spelled out, as in 2023."""

import argparse
import json
import os

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.ops.adam import FusedAdam
from torch import nn

p = argparse.ArgumentParser()
p.add_argument("--depth", type=int, default=24)
a = p.parse_args()
D, HEADS, VOCAB, BATCH, SEQ, DROP = 2048, 32, 50272, 8, 512, 0.1
LOWEST = torch.finfo(torch.half).min


def by_head(t):
    return t.unflatten(2, (HEADS, -1)).transpose(1, 2).contiguous()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.v, self.q, self.o = (nn.Linear(D, D) for _ in range(4))
        self.n1, self.up, self.down = nn.LayerNorm(D), nn.Linear(D, 4 * D), nn.Linear(4 * D, D)
        self.n2 = nn.LayerNorm(D)

    def mix(self, x, mask):
        q, k, v = by_head(self.q(x) / 8), by_head(self.k(x)), by_head(self.v(x))
        scores = (q @ k.mT + mask).maximum(torch.tensor(LOWEST))
        scores = scores.softmax(-1, torch.float32).half()
        return self.o((scores @ v).transpose(1, 2).flatten(2))

    def forward(self, h, mask):
        h = h + F.dropout(self.mix(self.n1(h), mask), DROP)
        return h + F.dropout(self.down(self.up(self.n2(h)).relu()), DROP)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, D), nn.Embedding(2050, D)
        self.norm, self.blocks = nn.LayerNorm(D), nn.ModuleList(Block() for _ in range(a.depth))

    def forward(self, ids):
        mask = torch.full((BATCH, 1, SEQ, SEQ), LOWEST, dtype=torch.half, device="cuda").triu(1)
        h = self.words(ids) + self.places(torch.ones_like(ids).cumsum(1))
        for block in self.blocks:
            h = block(h, mask)
        logits = F.linear(self.norm(h), self.words.weight)
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


config = {
    "train_micro_batch_size_per_gpu": BATCH,
    "fp16": {"enabled": True},
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2},
}
deepspeed.init_distributed()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = Decoder()
groups = [
    {"params": [w for name, w in model.named_parameters() if name.endswith(kind)]}
    for kind in ("weight", "bias")
]
engine, *_ = deepspeed.initialize(model=model, optimizer=FusedAdam(groups, 1e-5), config=config)
for _ in range(3):
    logits, loss = engine(torch.zeros(BATCH, SEQ, dtype=torch.long).cuda())
    engine.backward(loss)
    engine.step()
held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
print(json.dumps({"held": held, "peak": peak}))
