"""MPT under the first FSDP, as one rank of llm-foundry's benchmarks."""

import functools

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from memkit.backends.null.runtime import Runtime
from memkit.distributed.lone_rank import LoneRank

VOCABULARY = 50368
# Width, heads and layers.
SIZES = {
    "125m": (768, 12, 12),
    "350m": (1024, 16, 24),
    "760m": (1536, 12, 24),
    "1b": (2048, 16, 24),
    "3b": (2560, 20, 32),
    "7b": (4096, 32, 32),
    "13b": (5120, 40, 40),
    "30b": (7168, 56, 48),
    "70b": (8192, 64, 80),
}


class Block(nn.Module):
    def __init__(self, width, heads, recomputes):
        super().__init__()
        self.heads, self.recomputes = heads, recomputes
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def layers(self, x):
        q, k, v = (t.unflatten(-1, (self.heads, -1)) for t in self.before(x).chunk(3, -1))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads = (t.transpose(1, 2) for t in (q, k, v))
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.after(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def forward(self, x):
        return (
            checkpoint(self.layers, x, use_reentrant=False) if self.recomputes else self.layers(x)
        )


class Mpt(nn.Module):
    def __init__(self, width, heads, layers, seq, recomputes):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(seq, width)
        self.blocks = nn.Sequential(*(Block(width, heads, recomputes) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        """Its norms and its loss stay in 16 bits, as the source's own kernels do."""
        hidden = self.norm(self.blocks(self.words(tokens) + self.places.weight))
        logits = functional.linear(hidden, self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def mpt(device, *, size, seq, cards, batch, passes, reduces_in, strategy, recomputes):
    rank = LoneRank(lambda _: None, runtime=Runtime())
    distributed.init_process_group(store=distributed.HashStore(), rank=0, world_size=cards)
    with torch.device("meta"):
        model = Mpt(*SIZES[size], seq, recomputes)
    model = fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, getattr(torch, reduces_in)),
        param_init_fn=functools.partial(nn.Module.to_empty, device=device, recurse=False),
        device_id=device,
    )
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)  # Composer's is a plain loop
    tokens = torch.randint(VOCABULARY, (batch, seq), device=device)

    def step():
        for _ in range(passes):
            model(tokens).backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    step.rank = rank  # it answers the collectives for as long as it is kept
    return step
