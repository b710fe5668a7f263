"""Fits the efficiencies to published times, and scores them on sources that a fit did not see."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy

from memkit.catalog.gpus import GpuProfile
from memkit.records.work import StepTrace
from memkit.timing.durations import Efficiencies
from memkit.timing.step_time import estimate_seconds

NAMES = [field.name for field in fields(Efficiencies)]
# The curves as they are. What no time depends on stays at this, so it knows nothing of any card.
_START = numpy.log([5e-6 if name.startswith("seconds") else 1.0 for name in NAMES])
_PULL_TO_START, _ROUNDS, _NUDGE = 0.01, 4, -0.2


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    source: str
    seconds: float
    baseline: str | None
    gpu: GpuProfile
    trace: StepTrace


@functools.cache
def estimate(sample: Sample, efficiencies: Efficiencies) -> float:
    return estimate_seconds(sample.trace, sample.gpu, efficiencies)


def _efficiencies(logs: numpy.ndarray) -> Efficiencies:
    return Efficiencies(**dict(zip(NAMES, map(math.exp, logs), strict=True)))


@functools.cache
def _slopes(sample: Sample) -> numpy.ndarray:
    """Of the estimate's logarithm. Those at the start serve every round, and every fit."""
    points = [_START, *(_START + _NUDGE * numpy.eye(len(NAMES)))]
    first, *nudged = numpy.log([estimate(sample, _efficiencies(point)) for point in points])
    return (numpy.array(nudged) - first) / _NUDGE


def fit(samples: Sequence[Sample]) -> Efficiencies:
    """Least squares of the logarithms of the ratios, by Gauss-Newton. Sources weigh the same."""
    sizes = Counter(sample.source for sample in samples)
    weights = numpy.array([1 / sizes[sample.source] for sample in samples])

    def misses(logs: numpy.ndarray) -> numpy.ndarray:
        return numpy.log([estimate(each, _efficiencies(logs)) / each.seconds for each in samples])

    logs, unit = _START, numpy.eye(len(NAMES))
    slopes = numpy.array([_slopes(sample) for sample in samples]).T
    for _ in range(_ROUNDS):
        now = misses(logs)
        curvature = (slopes * weights) @ slopes.T + _PULL_TO_START * unit
        gradient = (slopes * weights) @ now + _PULL_TO_START * (logs - _START)
        logs = logs - numpy.linalg.solve(curvature, gradient)
    return _efficiencies(logs)


def blind_estimates(samples: Sequence[Sample]) -> dict[str, float]:
    """Each from a fit to the other sources."""
    estimates = {}
    for source in dict.fromkeys(sample.source for sample in samples):
        efficiencies = fit([sample for sample in samples if sample.source != source])
        estimates |= {s.name: estimate(s, efficiencies) for s in samples if s.source == source}
    return estimates


def range_of(samples: Sequence[Sample], blind: Mapping[str, float]) -> tuple[float, float]:
    """The true time over the estimate, without the twentieth at either end."""
    low, high = numpy.quantile([each.seconds / blind[each.name] for each in samples], [0.05, 0.95])
    return float(low), float(high)


def share_in_range(samples: Sequence[Sample], blind: Mapping[str, float]) -> float:
    """Each source is held to the range of the others."""
    inside = 0
    for sample in samples:
        low, high = range_of([each for each in samples if each.source != sample.source], blind)
        inside += low <= sample.seconds / blind[sample.name] <= high
    return inside / len(samples)


def pair_ratios(
    samples: Sequence[Sample], estimates: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """The published and the estimated ratio of each time to that without its technique."""
    published = {sample.name: sample.seconds for sample in samples}
    return {
        s.name: (s.seconds / published[s.baseline], estimates[s.name] / estimates[s.baseline])
        for s in samples
        if s.baseline in published
    }


def is_in_order(published: float, estimated: float) -> bool:
    """A tie is wrong."""
    return (published - 1) * (estimated - 1) > 0
