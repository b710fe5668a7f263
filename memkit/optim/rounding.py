"""Stochastic rounding to half precision, which keeps small updates alive on average."""

import math

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
_EXPONENT_BITS = 0x7F800000


def spacing_range(dtype: torch.dtype) -> tuple[float, float]:
    """The smallest and largest gap between neighbouring values of a half dtype.

    bf16's subnormal gaps are subnormal in fp32 too, and may be flushed to zero; those are widened.
    """
    info = torch.finfo(dtype)
    smallest = max(info.tiny * info.eps, torch.finfo(torch.float32).tiny)
    return smallest, 2.0 ** math.floor(math.log2(info.max)) * info.eps


def round_into(target: Tensor, values: Tensor, generator: torch.Generator | None) -> None:
    """Stores fp32 `values`, which it overwrites, in a half `target`; to nearest with no generator.

    It works in units of the local spacing. Adding noise to the bit pattern would be quicker, but is
    biased among fp16's subnormals and can turn a NaN into a number.
    """
    if generator is not None:
        epsilon = torch.finfo(target.dtype).eps
        spacing = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        spacing.mul_(epsilon).clamp_(*spacing_range(target.dtype))
        # As many levels as fp32 has between two half values, so the sum below is exact.
        levels = round(epsilon / torch.finfo(torch.float32).eps)
        noise = torch.empty_like(values, dtype=torch.int16)
        noise.random_(-levels // 2, levels // 2, generator=generator)
        values.div_(spacing).add_(noise, alpha=1 / levels).add_(0.5).floor_().mul_(spacing)
    target.copy_(values)


def subtract(parameter: Tensor, change: Tensor, generator: torch.Generator | None) -> None:
    """`parameter -= change`, rounded once. The fp32 `change` is overwritten."""
    if parameter.dtype in HALF:
        round_into(parameter, torch.sub(parameter, change, out=change), generator)
    else:
        parameter.sub_(change)
