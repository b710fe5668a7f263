"""Fine-tuning steps of a 70B decoder in bfloat16 under FSDP2, with its shards on the host."""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

p = argparse.ArgumentParser()
p.add_argument("--depth", type=int, default=80)
a = p.parse_args()
D, HEAD, KV, INNER, VOCAB = 8192, 128, 8, 28672, 128256
BATCH, SEQ, PIECES = 2, 2048, 8


def linear(rows, columns):
    return nn.Linear(rows, columns, bias=False)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(D))

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(x) * self.weight


def turn(t, angles):
    cos, sin = angles.unsqueeze(2).unbind(-1)
    x, y = t.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(3).type_as(t)


def widen(t):
    return t.unsqueeze(3).expand(-1, -1, -1, D // HEAD // KV, -1).flatten(2, 3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = linear(D, D), linear(D, KV * HEAD), linear(D, KV * HEAD)
        self.o, self.n1, self.n2 = linear(D, D), Norm(), Norm()
        self.gate, self.down, self.up = linear(D, INNER), linear(INNER, D), linear(D, INNER)

    @torch.compile
    def compute(self, h, places, mask):
        x, angles = self.n1(h), table[places]
        q, k, v = (f(x).unflatten(2, (-1, HEAD)) for f in (self.q, self.k, self.v))
        heads = turn(q, angles), widen(turn(k, angles)), widen(v)
        y = flex_attention(*(t.transpose(1, 2) for t in heads), block_mask=mask)
        h = h + self.o(y.transpose(1, 2).flatten(2))
        x = self.n2(h)
        return h + self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, h, places, mask):
        return checkpoint(self.compute, h, places, mask, use_reentrant=False)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, D)
        self.blocks = nn.ModuleList(Block() for _ in range(a.depth))
        self.norm, self.head = Norm(), linear(D, VOCAB)

    def forward(self, ids, places, mask):
        h = self.embed(ids)
        for block in self.blocks:
            h = block(h, places, mask)
        h = self.norm(h)
        return [self.head(piece) for piece in h.chunk(PIECES, 1)]


@torch.compile
def summed_loss(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="sum")


def earlier_in_document(row, head, query, key):
    return (query >= key) & (documents[row, query] == documents[row, key])


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
with torch.device("meta"):
    model = Decoder().bfloat16()
for unit in (model.head, *reversed(model.blocks), model.embed):
    fully_shard(unit, offload_policy=CPUOffloadPolicy(), reshard_after_forward=True)
# Up to torch 2.7, a root never resharded.
fully_shard(model, offload_policy=CPUOffloadPolicy(), reshard_after_forward=False)
model.to_empty(device="cpu")
table = torch.ones(131072, HEAD // 2, 2, device="cuda")

for _ in range(2):
    ids, labels, places, documents = (
        torch.zeros(BATCH, SEQ, dtype=torch.long).cuda() for _ in range(4)
    )
    mask = create_block_mask(earlier_in_document, BATCH, None, SEQ, SEQ, device="cuda")
    logits = model(ids, places, mask)
    loss = sum(
        summed_loss(piece.flatten(0, 1), wanted.flatten())
        for piece, wanted in zip(logits, labels.chunk(PIECES, 1))
    )
    del logits
    (loss / labels.numel()).backward()
    # Adam would step here. It allocates nothing on the card, and needs 50 GiB of the host.
    model.zero_grad()
    loss.item()
stats = torch.cuda.memory_stats()
kinds = ("allocated", "active", "reserved")
print(json.dumps({f"peak_{kind}": stats[f"{kind}_bytes.all.peak"] for kind in kinds}))
