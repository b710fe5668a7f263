"""A small GPT, from tokens to logits. Its shape follows memory-native (Kharki; MIT)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memkit.catalog.models import TransformerSize, find_preset
from memkit.models.transformer import Block, Device


class _Linear(nn.Linear):
    """Bias-free, with weights of variance init_gain² / in_features."""

    def __init__(self, like: nn.Linear, init_gain: float, **placement: Any) -> None:
        self.init_gain = init_gain
        super().__init__(like.in_features, like.out_features, bias=False, **placement)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.init_gain / math.sqrt(self.in_features))


class _Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)


def _block(size: TransformerSize, **placement: Any) -> Block:
    block = Block(size, "meta", placement["dtype"])
    for name, layer in list(block.named_children()):
        if isinstance(layer, nn.Linear):
            # The two layers that add to the residual stream share its variance between them.
            gain = 1 / math.sqrt(2 * size.layers) if name in ("o", "down") else 1.0
            setattr(block, name, _Linear(layer, gain, **placement))
        else:
            setattr(block, name, nn.LayerNorm(size.d, **placement))
    return block


class GPT(nn.Module):
    """Maps token ids `[batch, seq]` to logits. The head is tied to the token embedding."""

    def __init__(
        self,
        vocabulary: int,
        context: int,
        d: int,
        heads: int,
        layers: int,
        ff: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        size = TransformerSize(d, heads, layers, 4 * d if ff is None else ff)
        self.tokens = _Embedding(vocabulary, d, device=device, dtype=dtype)
        self.positions = _Embedding(context, d, device=device, dtype=dtype)
        self.blocks = nn.ModuleList(_block(size, device=device, dtype=dtype) for _ in range(layers))
        self.norm = nn.LayerNorm(d, device=device, dtype=dtype)

    @classmethod
    def from_preset(
        cls, name: str, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> GPT:
        size = find_preset(name)
        if size.vocabulary is None:
            raise ValueError(f"{name} takes no tokens; build it with Transformer.from_preset")
        shape = size.d, size.heads, size.layers, size.ff
        return cls(size.vocabulary, size.seq, *shape, device=device, dtype=dtype)

    def forward(self, ids: Tensor) -> Tensor:
        length, context = ids.shape[-1], self.positions.num_embeddings
        if length > context:
            raise ValueError(f"the input has {length} tokens, but the context is {context}")
        x = self.tokens(ids) + self.positions(torch.arange(length, device=ids.device))
        for block in self.blocks:
            x = block(x)
        return functional.linear(self.norm(x), self.tokens.weight)

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self(ids).flatten(0, 1), targets.flatten())
