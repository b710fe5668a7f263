"""How long one kernel takes, by curves that `make kernel-curves` fits to public measurements.

The formulas take numbers, or arrays of them. Rates are the data sheet's, each second.
"""

import functools
import math
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from memkit.catalog.gpus import GpuProfile, find_gpu

_LOW_POWER = ("Tesla T4", "NVIDIA L4")  # 70 W cards lower their clocks under load
# GeForce 50's multiprocessors are nearer to Ada's than to those of the B200.
_COUNTS_AS = {120: 89}


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Only `latency` and `share` mean the same for each kind of kernel."""

    latency: float  # seconds
    share: float  # of the data sheet's rate, which a large kernel reaches
    ramp: float = 0.0  # how slowly it reaches that
    idle: float = 0.0  # a product with fewer outputs than this leaves multiprocessors idle
    bandwidth: float = 1.0  # the share of it that a thin product reaches

    def product(self, flops: Any, depth: Any, size: Any, rate: float, bandwidth: float) -> Any:
        """Starting and storing an output costs as much as `ramp` more terms of its sum."""
        outputs = flops / (2 * depth)
        busy = (outputs**2 + self.idle**2) ** 0.5
        arithmetic = 2 * busy * (depth + self.ramp) / (self.share * rate)
        traffic = size / (self.bandwidth * bandwidth)
        return self.latency + (arithmetic**4 + traffic**4) ** 0.25  # the longer, or a little more

    def attention(self, flops: Any, keys: Any, rate: float) -> Any:
        """A query costs as much as `ramp` more keys."""
        return self.latency + flops * (1 + self.ramp / keys) / (self.share * rate)

    def traffic(self, size: Any, bandwidth: float) -> Any:
        return self.latency + size / (self.share * bandwidth)

    def collective(self, sent: Any, ranks: Any, bandwidth: float) -> Any:
        """NCCL reaches half of its bandwidth at about `ramp` bytes."""
        loaded = sent + (sent * self.ramp) ** 0.5
        return self.latency * ranks**0.5 + loaded / (self.share * bandwidth)


def bytes_sent(collective: str, size: Any, ranks: Any) -> Any:
    """By one rank, for a whole tensor of this size."""
    if collective in ("send", "receive", "broadcast"):
        return size
    return (2 if collective == "all_reduce" else 1) * size * (ranks - 1) / ranks


@functools.cache
def _fitted() -> dict[str, dict[str, Curve]]:
    text = resources.files("memkit.timing").joinpath("curves.toml").read_text("utf-8")
    return {
        kind: {card: Curve(**numbers) for card, numbers in cards.items()}
        for kind, cards in tomllib.loads(text).items()
    }


def is_low_power(gpu: GpuProfile) -> bool:
    return gpu.name in _LOW_POWER


@functools.cache
def measured_relative(kind: str, gpu: GpuProfile) -> GpuProfile:
    """The card with a curve of this kind that is most like this one, which may be itself."""

    def distance(other: GpuProfile) -> tuple[bool, int, float]:
        assert gpu.rates and other.rates
        return (
            is_low_power(other) != is_low_power(gpu),
            abs(other.sm - _COUNTS_AS.get(gpu.sm, gpu.sm)),
            abs(math.log(other.rates.memory_bandwidth / gpu.rates.memory_bandwidth)),
        )

    return min(map(find_gpu, _fitted()[kind]), key=distance)


@functools.cache
def curve_of(kind: str, gpu: GpuProfile) -> Curve:
    return _fitted()[kind][measured_relative(kind, gpu).key]
