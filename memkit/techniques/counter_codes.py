"""How counter layers store weights and activations."""

import torch
from torch import Tensor
from torch.nn import functional


def encode(visible: Tensor, counter: Tensor, threshold: int) -> Tensor:
    """One byte from a visible value in {-1, 0, 1} and a counter within ±(threshold - 1)."""
    levels = 2 * threshold - 1
    return torch.add(counter, visible, alpha=levels).add_(levels + threshold - 1).to(torch.uint8)


def visible_of(codes: Tensor, threshold: int, dtype: torch.dtype) -> Tensor:
    return (codes // (2 * threshold - 1)).to(dtype).sub_(1)


def counter_of(codes: Tensor, threshold: int) -> Tensor:
    return (codes % (2 * threshold - 1)).float().sub_(threshold - 1)


def pack(codes: Tensor) -> Tensor:
    """Four 6-bit codes of a row make three bytes, low byte first."""
    a, b, c, d = codes.unflatten(-1, (-1, 4)).unbind(-1)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], dim=-1).flatten(-2)


def unpack(packed: Tensor) -> Tensor:
    low, middle, high = packed.unflatten(-1, (-1, 3)).unbind(-1)
    fields = [low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2]
    return torch.stack(fields, dim=-1).bitwise_and_(63).flatten(-2)


def round_stochastically_(values: Tensor) -> Tensor:
    return values.add_(torch.rand_like(values)).floor_()


def compress_rows(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Unbiased codes, and a scale for each row. At 4 bits two codes share a byte."""
    largest = 2 ** (bits - 1) - 1
    scale = x.abs().amax(dim=1, keepdim=True).float().clamp_(min=1e-12).div_(largest)
    codes = round_stochastically_(x / scale).clamp_(-largest, largest)
    if bits != 4:
        return codes.to(torch.int8 if bits <= 8 else torch.int16), scale
    nibbles = functional.pad(codes.add_(8).to(torch.uint8), (0, x.shape[1] % 2))
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scale


def expand_rows(codes: Tensor, scale: Tensor, width: int) -> Tensor:
    if codes.dtype != torch.uint8:
        return codes * scale
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)[:, :width]
    return nibbles.float().sub_(8).mul_(scale)
