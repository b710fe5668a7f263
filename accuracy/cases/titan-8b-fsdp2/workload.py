"""Pre-training steps of a Llama-shaped decoder on one rank of many. Written from the architecture."""

import argparse
import collections
import contextlib
import gc
import json
import os

p = argparse.ArgumentParser()
p.add_argument("--size", choices=["small", "2-7b", "3-8b"], default="3-8b")
p.add_argument("--batch", type=int, default=1)
p.add_argument("--seq", type=int, default=8192)
p.add_argument("--table", type=int, default=8192, help="rows of the rotary table")
p.add_argument("--keep", choices=["all", "products", "inputs", "alternate"], default="products")
p.add_argument("--shard", choices=["fsdp1", "fsdp2", "fsdp2-never", "fsdp2-ends"], default="fsdp2")
p.add_argument("--tp", type=int, default=1)
p.add_argument("--cp", action="store_true", help="all ranks share each sequence")
p.add_argument("--fused-norm", action="store_true")
p.add_argument("--fused-adam", action="store_true")
p.add_argument("--cudnn", action="store_true")
p.add_argument("--compile", action="store_true")
p.add_argument("--expandable", action="store_true")
p.add_argument(
    "--hold-logits", action="store_true", help="float logits live until the next forward ends"
)
p.add_argument("--read-loss", action="store_true", help="item() in every step")
p.add_argument("--steps", type=int, default=3)
a = p.parse_args()
if a.expandable:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"

import torch
import torch.distributed as dist
import torch.nn.functional as F
from compat.private import ALWAYS_KEPT, checkpoint_wrapper
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

D, HEAD, DEPTH, VOCAB, KV, INNER = {
    "small": (256, 16, 6, 2048, 16, 768),
    "2-7b": (4096, 128, 32, 32000, 32, 11008),
    "3-8b": (4096, 128, 32, 128256, 8, 14336),
}[a.size]
KERNEL = SDPBackend.CUDNN_ATTENTION if a.cudnn else SDPBackend.FLASH_ATTENTION


class PlainNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def unit(self, wide):
        return wide * (wide.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()

    def forward(self, x):
        return self.unit(x.float()).type_as(x) * self.weight


Norm = nn.RMSNorm if a.fused_norm else PlainNorm


def linear(rows, columns):
    return nn.Linear(rows, columns, bias=False)


def turn(q, k, table):
    pairs = [torch.view_as_complex(t.float().reshape(*t.shape[:-1], -1, 2)) for t in (q, k)]
    angles = table[: q.shape[1]].view(1, q.shape[1], 1, -1)
    turned = [torch.view_as_real(t * angles).flatten(3) for t in pairs]
    return turned[0].type_as(q), turned[1].type_as(k)


def widen(t):
    times = D // HEAD // KV
    if times == 1:
        return t
    b, s, h, _ = t.shape
    return t.unsqueeze(3).expand(b, s, h, times, HEAD).reshape(b, s, h * times, HEAD)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (
            linear(D, D),
            linear(D, KV * HEAD),
            linear(D, KV * HEAD),
            linear(D, D),
        )

    def forward(self, x, table):
        b, s, _ = x.shape
        q, k, v = (f(x).view(b, s, -1, HEAD) for f in (self.q, self.k, self.v))
        q, k = turn(q, k, table)
        wide_k, wide_v = widen(k), widen(v)
        q, k, v = q.transpose(1, 2), wide_k.transpose(1, 2), wide_v.transpose(1, 2)
        with sdpa_kernel(KERNEL):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        y = y.transpose(1, 2).contiguous()
        return self.o(y.view(b, s, -1))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.down, self.up = linear(D, INNER), linear(INNER, D), linear(D, INNER)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.mlp, self.n1, self.n2 = Mixer(), Gated(), Norm(D, 1e-5), Norm(D, 1e-5)

    def forward(self, x, table):
        h = x + self.mix(self.n1(x), table)
        return h + self.mlp(self.n2(h))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, D)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm, self.head = Norm(D, 1e-5), linear(D, VOCAB)

    def forward(self, ids):
        h = self.embed(ids)
        for block in self.blocks:
            h = block(h, self.table)
        h = self.norm(h)
        return self.head(h).float() if a.hold_logits else self.head(h)


def keep_products():
    """Keeps flash attention, scattered sums and every other matrix product."""
    seen, aten = collections.Counter(), torch.ops.aten

    def choose(context, op, *_, **__):
        keep = op in ALWAYS_KEPT
        if op == aten.mm.default:
            seen[context.is_recompute] += 1
            keep = seen[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(choose)


def split_tensors(model, mesh):
    columns, rows, along = (
        parallel.ColwiseParallel,
        parallel.RowwiseParallel,
        parallel.SequenceParallel,
    )
    gather = parallel.PrepareModuleInput
    parallel.parallelize_module(
        model,
        mesh,
        {
            "embed": rows(input_layouts=Replicate(), output_layouts=Shard(1)),
            "norm": along(),
            "head": columns(
                input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False
            ),
        },
    )
    for block in model.blocks:
        plan = {name: columns() for name in ("mix.q", "mix.k", "mix.v", "mlp.gate", "mlp.up")}
        plan |= {name: rows(output_layouts=Shard(1)) for name in ("mix.o", "mlp.down")}
        plan |= {
            "n1": along(),
            "n2": along(),
            "mix": gather(
                input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)
            ),
            "mlp": gather(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
        }
        parallel.parallelize_module(block, mesh, plan)


def split_sequences(ids, labels):
    if not a.cp:
        return contextlib.nullcontext()
    return context_parallel(
        mesh,
        buffers=[ids, labels, inner.table],
        buffer_seq_dims=[1, 1, 0],
        no_restore_buffers={ids, labels},
    )


gc.disable()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
world = dist.get_world_size()
if a.tp > 1:
    mesh = init_device_mesh("cuda", (world // a.tp, a.tp), mesh_dim_names=("dp", "tp"))
else:
    mesh = init_device_mesh("cuda", (world,), mesh_dim_names=("dp",))
with torch.device("meta"):
    model = inner = Decoder()
if a.tp > 1:
    split_tensors(model, mesh["tp"])
for i, block in enumerate(model.blocks):
    if a.keep != "all" and (a.keep != "alternate" or i % 2):
        extra = {"context_fn": keep_products} if a.keep == "products" else {}
        block = checkpoint_wrapper(block, preserve_rng_state=False, **extra)
    model.blocks[i] = torch.compile(block, fullgraph=True) if a.compile else block

if a.shard == "fsdp1":
    options = dict(
        mixed_precision=MixedPrecision(torch.bfloat16, torch.float32),
        use_orig_params=True,
        device_mesh=mesh["dp"],
        param_init_fn=lambda module: module.to_empty(device="cuda", recurse=False),
    )
    for i, block in enumerate(model.blocks):
        model.blocks[i] = FullyShardedDataParallel(block, **options)
    model = FullyShardedDataParallel(model, **options)
else:
    options = dict(mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    if a.shard == "fsdp2-ends":  # the embedding and the head are units of their own
        fully_shard(model.embed, **options, reshard_after_forward=True)
    for i, block in enumerate(model.blocks):
        again = {"fsdp2": i < DEPTH - 1, "fsdp2-never": False, "fsdp2-ends": True}[a.shard]
        fully_shard(block, **options, reshard_after_forward=again)
    if a.shard == "fsdp2-ends":
        fully_shard([model.norm, model.head], **options, reshard_after_forward=False)
    fully_shard(
        model, **options, reshard_after_forward=False
    )  # up to torch 2.7, a root never resharded
    model.to_empty(device="cuda")
inner.table = torch.ones(a.table, HEAD // 2, dtype=torch.complex64, device="cuda")
figures = {"reserved_after_setup": torch.cuda.max_memory_reserved()}
optimizer = torch.optim.AdamW(
    model.parameters(), 3e-4, fused=a.fused_adam, foreach=not a.fused_adam
)

for step in range(a.steps):
    ids = torch.zeros(a.batch, a.seq, dtype=torch.long).cuda()
    labels = torch.zeros(a.batch, a.seq, dtype=torch.long).cuda()
    optimizer.zero_grad()
    with parallel.loss_parallel() if a.tp > 1 else split_sequences(ids, labels):
        logits = model(ids)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(0, 1))
        if not a.hold_logits:
            del logits
        loss.backward()
    if a.shard == "fsdp1":
        model.clip_grad_norm_(1.0)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    if a.read_loss or step == 0:
        loss.item()
    if step == 0:
        figures["reserved_first_step"] = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
stats = torch.cuda.memory_stats()
figures |= {
    f"peak_{kind}": stats[f"{kind}_bytes.all.peak"] for kind in ("allocated", "active", "reserved")
}
print(json.dumps(figures))
