"""Pre-training steps of a 16B mixture of experts with latent attention, on one rank of many.

Written from the architecture. Every block is recomputed, and every expert gets as many tokens.
"""

import argparse
import contextlib
import gc
import json
import os

p = argparse.ArgumentParser()
p.add_argument("--split", choices=["experts", "context", "pipeline"], required=True)
p.add_argument("--vocab", type=int, default=102400)
p.add_argument("--seq", type=int, default=4096)
p.add_argument("--depth", type=int, default=27)
a = p.parse_args()
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

BATCH, D, HEADS, PLAIN, TURNED, LATENT = 8, 2048, 16, 128, 64, 512
EXPERTS, CHOSEN, NARROW, WIDE, ALIGN = 64, 6, 1408, 10944, 8
SPREAD = 8 if a.split == "experts" else 1  # ranks that the experts are spread over


def linear(rows, columns):
    return nn.Linear(rows, columns, bias=False)


def turn(t, table):
    pairs = torch.view_as_complex(t.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * table[None, :, None]).flatten(3).type_as(t)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.squeeze = linear(D, HEADS * (PLAIN + TURNED)), linear(D, LATENT + TURNED)
        self.norm, self.kv = nn.RMSNorm(LATENT, 1e-5), linear(LATENT, HEADS * 2 * PLAIN)
        self.o = linear(HEADS * PLAIN, D)

    def forward(self, x, table):
        q_plain, q_turned = self.q(x).unflatten(2, (HEADS, -1)).split([PLAIN, TURNED], -1)
        q_turned = turn(q_turned, table)
        q = torch.cat([q_plain, q_turned], -1)
        latent, k_turned = self.squeeze(x).split([LATENT, TURNED], -1)
        k_turned = turn(k_turned.unsqueeze(2), table)
        k_plain, v = self.kv(self.norm(latent)).unflatten(2, (HEADS, -1)).split(PLAIN, -1)
        del latent
        k = torch.cat([k_plain, k_turned.expand(-1, -1, HEADS, -1)], -1)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            y = F.scaled_dot_product_attention(
                *(t.transpose(1, 2) for t in (q, k, v)), is_causal=True
            )
        return self.o(y.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.gate, self.down, self.up = linear(D, inner), linear(inner, D), linear(D, inner)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class LoneExpert(nn.Module):
    """A stack of one. FSDP2 shards the first dimension, so it pads this to one for each rank."""

    def __init__(self, inner):
        super().__init__()
        self.gate, self.down, self.up = (
            nn.Parameter(torch.empty(1, *shape)) for shape in ((D, inner), (inner, D), (D, inner))
        )

    def forward(self, x):
        h = F.silu(F.grouped_mm(x[None], self.gate)) * F.grouped_mm(x[None], self.up)
        return F.grouped_mm(h, self.down).view_as(x)


def exchanged(rows):
    received = rows.new_empty(rows.shape)
    dist.all_to_all_single(received, rows.contiguous())
    return received


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        return exchanged(rows)

    @staticmethod
    def backward(context, gradient):
        return exchanged(gradient)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = EXPERTS // SPREAD
        self.gate, self.down, self.up = (
            nn.Parameter(torch.empty(self.count, *shape))
            for shape in ((NARROW, D), (D, NARROW), (NARROW, D))
        )

    def products(self, x, ends):
        h = F.silu(F.grouped_mm(x, self.gate.mT, offs=ends))
        h = h * F.grouped_mm(x, self.up.mT, offs=ends)
        return F.grouped_mm(h, self.down.mT, offs=ends)

    def aligned(self, x):
        """Pads each expert's rows from one more row of zeros, and takes the padding out again."""
        rows = len(x)
        order = torch.arange(rows + self.count * ALIGN, dtype=torch.int32, device="cuda")
        order.clamp_(max=rows)
        ends = torch.arange(1, self.count + 1, dtype=torch.int32, device="cuda")
        x = torch.cat([x, x.new_zeros(1, D)])
        x = x[order]
        y = self.products(x, ends * (rows // self.count))
        restored = y.new_empty(rows + 1, D)
        restored[order] = y
        return restored[:rows]

    def forward(self, x):
        if SPREAD == 1:
            return self.aligned(x)
        torch.cuda.current_stream().synchronize()  # to learn how many rows each rank gets
        received = Exchange.apply(x)
        return Exchange.apply(self.aligned(received))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.router = Experts(), linear(D, EXPERTS)
        self.shared = (LoneExpert if a.split == "context" else Gated)(2 * NARROW)

    def forward(self, tokens):
        x = tokens.flatten(0, 1)
        scores = self.router(x).float().softmax(1)
        chosen = scores.detach().topk(CHOSEN).indices
        order = chosen.flatten().argsort(stable=True)
        weights = scores.gather(1, chosen).flatten()[order]
        rows = (order // CHOSEN)[:, None].expand(-1, D)
        sent = x.gather(0, rows)
        y = self.experts(sent)
        y = (y.float() * weights[:, None]).type_as(x)
        return self.shared(x).scatter_add(0, rows, y).view_as(tokens)


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.mix, self.n1, self.n2 = Mixer(), nn.RMSNorm(D, 1e-5), nn.RMSNorm(D, 1e-5)
        self.mlp = Routed() if index else Gated(WIDE)

    def compute(self, h, table):
        h = h + self.mix(self.n1(h), table)
        return h + self.mlp(self.n2(h))

    def forward(self, h, table):
        return checkpoint(self.compute, h, table, use_reentrant=False, preserve_rng_state=False)


class Part(nn.Module):
    """The decoder, or a stage of it."""

    def __init__(self, indices):
        super().__init__()
        self.first, self.last = 0 in indices, a.depth - 1 in indices
        if self.first:
            self.embed = nn.Embedding(a.vocab, D)
        self.blocks = nn.ModuleList(Block(index) for index in indices)
        if self.last:
            self.norm, self.head = nn.RMSNorm(D), linear(D, a.vocab)

    def forward(self, x):
        h = self.embed(x) if self.first else x
        for block in self.blocks:
            h = block(h, self.table)
        if self.last:
            h = self.norm(h)
            h = self.head(h)
        return h


def prefetch(part):
    """Each unit gathers the next block together with that block's experts."""
    units = [[b, b.mlp.experts] if i else [b] for i, b in enumerate(part.blocks)]
    for unit, ahead in zip([part.embed, *part.blocks], [*units, [part.norm, part.head]]):
        unit.set_modules_to_forward_prefetch(ahead)
    for unit, behind in zip([*part.blocks, part.head], [[part.embed], *units]):
        unit.set_modules_to_backward_prefetch(behind)


def build(indices, mesh):
    with torch.device("meta"):
        part = Part(indices)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)

    def shard(unit, again, over=mesh):
        fully_shard(unit, mesh=over, mp_policy=policy, reshard_after_forward=again)

    if a.split == "context":  # the older layout, whose root holds the embedding and the head
        for block in part.blocks:
            shard(block, block is not part.blocks[-1])
        shard(part, True)
    else:
        again = a.split != "pipeline"
        if part.first:
            shard(part.embed, again)
        for block in part.blocks:
            if SPREAD > 1 and isinstance(block.mlp, Routed):
                shard(block.mlp.experts, again, grid["copies"])
            shard(block, again)
        if part.last:
            shard([part.norm, part.head], False)
        shard(part, None)
        if SPREAD > 1:
            prefetch(part)
    part.to_empty(device="cuda")
    part.table = torch.ones(a.seq, TURNED // 2, dtype=torch.complex64, device="cuda")
    return part


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def whole_passes(ids, labels):
    (model,) = parts
    shared = contextlib.nullcontext()
    if a.split == "context":
        shared = context_parallel(
            grid["context"],
            buffers=[ids, labels, model.table],
            buffer_seq_dims=[1, 1, 0],
            no_restore_buffers={ids, labels},
        )
    with shared:
        loss_of(model(ids), labels).backward()


def own_group(lists):
    groups = {tuple(ranks): dist.new_group(list(ranks), sort_ranks=False) for ranks in lists}
    return next(group for ranks, group in groups.items() if dist.get_rank() in ranks)


def staged(part, index, group):
    """Its shapes are given, since no other stage runs that could send them."""
    with torch.device("meta"):
        ids = torch.empty(1, a.seq, dtype=torch.long)
        hidden, logits = (
            torch.empty(1, a.seq, width, dtype=torch.bfloat16, requires_grad=True)
            for width in (D, a.vocab)
        )
    taken, given = ids if part.first else hidden, logits if part.last else hidden
    return PipelineStage(part, index, 8, torch.device("cuda"), taken, given, group=group)


def staged_passes(ids, labels):
    inputs = [ids] if parts[0].first else []
    schedule.step(*inputs, **(dict(target=labels, losses=[]) if parts[-1].last else {}))


gc.disable()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
world = dist.get_world_size()
if a.split == "pipeline":
    # The figures are the last stage's, so the ranks are ordered to put the first rank there.
    chains = [[6, 4, 2, 0], [1, 3, 5, 7]]
    chain, copies = own_group(chains), DeviceMesh.from_group(own_group(zip(*chains)), "cuda")
    # Eight stages, two on each rank. The embedding and the head count as a block each.
    cuts = [0, 3, 7, 11, 15, 19, 22, 25, 27] if a.depth == 27 else range(9)
    mine = range(chain.rank(), 8, 4)
    parts = [build(range(cuts[i], cuts[i + 1]), copies) for i in mine]
    stages = [staged(part, i, chain) for i, part in zip(mine, parts)]
    schedule, passes = ScheduleInterleaved1F1B(stages, BATCH, loss_of), staged_passes
else:
    inner = SPREAD if a.split == "experts" else 2
    grid = init_device_mesh("cuda", (world // inner, inner), mesh_dim_names=("copies", a.split))
    parts, passes = [build(range(a.depth), init_device_mesh("cuda", (world,)))], whole_passes
figures = {"reserved_after_setup": torch.cuda.max_memory_reserved()}
optimizers = [torch.optim.AdamW(part.parameters(), 2.2e-4, fused=True) for part in parts]

for step in range(3):
    for optimizer in optimizers:
        optimizer.zero_grad()
    passes(*(torch.zeros(BATCH, a.seq, dtype=torch.long).cuda() for _ in range(2)))
    shards = [w.grad.to_local() for part in parts for w in part.parameters()]
    norm = nn.utils.get_total_norm(shards, foreach=True)
    del shards
    for optimizer in optimizers:
        optimizer.step()
    if step == 0:
        norm.item()
        figures["reserved_first_step"] = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
figures["peak_reserved"] = torch.cuda.max_memory_reserved()
print(json.dumps(figures))
