"""AdamConvRot's update of a large tensor in plain torch; convrot_kernel.py has it in Triton."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from memkit.optim.rotation import rotate
from memkit.optim.rounding import subtract

BLOCK = 256
# About 100 bytes of temporaries an element, so some 25 MiB whatever the size of the tensor.
_CHUNK_BLOCKS = 1024

# Packed codes (blocks, 32 * bits) and scales (blocks).
Moment = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Settings:
    """Everything about one update but the tensors."""

    bits: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    step: int
    decoupled_decay: float
    coupled_decay: float
    drops_non_finite: bool
    seed: int | None  # None rounds to nearest

    @property
    def largest_code(self) -> int:
        return 2 ** (self.bits - 1) - 1

    @property
    def rescaled_code(self) -> float:
        """Where a rescaled block's largest entry lands, leaving it room to grow."""
        return max(self.largest_code / 1.25, 1.0)

    @property
    def corrections(self) -> tuple[float, float]:
        """Adam's bias corrections, of the first moment and of the root of the second."""
        return 1 - self.beta1**self.step, math.sqrt(1 - self.beta2**self.step)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Eight codes, shifted to be positive, make one little-endian word of `bits` bytes."""
    shifts = torch.arange(0, 8 * bits, bits, device=codes.device)
    fields = codes.long().add_(2 ** (bits - 1) - 1).view(len(codes), -1, 8)
    words = fields.bitwise_left_shift_(shifts).sum(dim=-1, keepdim=True)
    return words.view(torch.uint8)[..., :bits].flatten(1)


def unpack(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8 * bits, bits, device=packed.device)
    words = functional.pad(packed.view(len(packed), -1, bits), (0, 8 - bits)).view(torch.int64)
    fields = (words >> shifts).bitwise_and_(2**bits - 1)
    return fields.flatten(1).float().sub_(2 ** (bits - 1) - 1)


def prepared_gradient(gradient: Tensor, weights: Tensor, settings: Settings) -> Tensor:
    gradient = gradient.to(torch.float32, copy=True)
    if settings.drops_non_finite:
        gradient.nan_to_num_(0.0, 0.0, 0.0)
    return (
        gradient.add_(weights, alpha=settings.coupled_decay) if settings.coupled_decay else gradient
    )


def descend(
    weights: Tensor, ratio: Tensor, settings: Settings, noise: torch.Generator | None
) -> None:
    if settings.decoupled_decay:
        ratio.add_(weights, alpha=settings.decoupled_decay)
    subtract(weights, ratio.mul_(settings.lr), noise)


def noise_for(device: torch.device, settings: Settings) -> torch.Generator | None:
    return None if settings.seed is None else torch.Generator(device).manual_seed(settings.seed)


def update_blocks(
    weights: Tensor, gradient: Tensor, first: Moment, second: Moment, settings: Settings
) -> None:
    """`weights` and `gradient` are flat."""
    noise = noise_for(weights.device, settings)
    for start in range(0, len(first[0]), _CHUNK_BLOCKS):
        blocks = slice(start, start + _CHUNK_BLOCKS)
        elements = slice(start * BLOCK, blocks.stop * BLOCK)
        chunk = weights[elements]
        g = prepared_gradient(gradient[elements], chunk, settings)
        g = functional.pad(g, (0, -len(g) % BLOCK)).view(-1, BLOCK)
        mean, root = (_Blocks(m[0][blocks], m[1][blocks], settings, noise) for m in (first, second))
        descend(chunk, _ratio(g, mean, root, settings).view(-1)[: len(chunk)], settings, noise)


class _Blocks:
    """One moment of some blocks."""

    def __init__(
        self, packed: Tensor, scales: Tensor, settings: Settings, noise: torch.Generator | None
    ) -> None:
        self.packed, self.scales = packed, scales.unsqueeze(1)
        self.codes = unpack(packed, settings.bits)
        self.settings, self.noise = settings, noise

    def decode(self) -> Tensor:
        return rotate(self.codes, BLOCK).mul_(self.scales)

    def absorb(self, decay: float, increment: Tensor) -> None:
        """The decay goes exactly into the scale, and only the increment is rounded.

        Rounding the whole new average instead would freeze a slow one.
        """
        limit, scales = self.settings.largest_code, self.scales * decay
        exact = rotate(increment, BLOCK).addcmul_(self.codes, scales)
        offset = (
            0.5 if self.noise is None else torch.empty_like(exact).uniform_(generator=self.noise)
        )

        def rounded() -> Tensor:
            return (exact / scales.clamp(min=1e-30)).add_(offset).floor_()

        overflows = rounded().abs_().amax(dim=1, keepdim=True) > limit
        wider = exact.abs().amax(dim=1, keepdim=True) / self.settings.rescaled_code
        scales = torch.where(overflows, wider, scales)
        self.packed.copy_(pack(rounded().clamp_(-limit, limit), self.settings.bits))
        self.scales.copy_(scales)


def _ratio(g: Tensor, first: _Blocks, second: _Blocks, settings: Settings) -> Tensor:
    """Advances both moments, and returns Adam's step from their unrounded values."""
    beta1, beta2 = settings.beta1, settings.beta2
    mean = first.decode().mul_(beta1).add_(g, alpha=1 - beta1)
    first.absorb(beta1, g * (1 - beta1))
    old_root = second.decode().clamp_(min=0)
    root = old_root.square().mul_(beta2).addcmul_(g, g, value=1 - beta2).sqrt_()
    second.absorb(math.sqrt(beta2), root - math.sqrt(beta2) * old_root)
    # A root below one code step may be rounding noise, so that step is its floor.
    denominator = root.clamp_(min=second.scales).div_(settings.corrections[1]).add_(settings.eps)
    return mean.div_(settings.corrections[0]).div_(denominator)
