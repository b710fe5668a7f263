"""A plain pre-LayerNorm transformer, from float input to float output."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from memkit.catalog.models import TransformerSize, find_preset

Device = torch.device | str | None


class Block(nn.Module):
    def __init__(self, size: TransformerSize, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False, device=device, dtype=dtype)
        self.head_size, self.causal = size.d // size.heads, size.causal
        self.attention_norm = nn.LayerNorm(size.d, device=device, dtype=dtype)
        self.q, self.k, self.v, self.o = (linear(size.d, size.d) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(size.d, device=device, dtype=dtype)
        self.up, self.down = linear(size.d, size.ff), linear(size.ff, size.d)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.o(self.attend(self.attention_norm(x)))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    """Maps `[batch, seq, d]` to the same shape. `ff` defaults to 4d."""

    def __init__(
        self,
        d: int,
        heads: int,
        layers: int,
        ff: int | None = None,
        *,
        causal: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        size = TransformerSize(d, heads, layers, 4 * d if ff is None else ff, causal)
        self.blocks = nn.ModuleList(Block(size, device, dtype) for _ in range(layers))
        self.norm = nn.LayerNorm(d, device=device, dtype=dtype)

    @classmethod
    def from_preset(
        cls, name: str, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> Transformer:
        size = find_preset(name)
        return cls(
            size.d, size.heads, size.layers, size.ff, causal=size.causal, device=device, dtype=dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return self.norm(x)
