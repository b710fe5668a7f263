"""Sets memory against time: which results can be compared, and which of them no other beats."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from memkit.records.measurement import Measurement

UNBEATEN_MARK = "*"
_BASELINE_OPTIMIZERS = ("adamw", "adamw-foreach", "adamw-fused")


class Cost(NamedTuple):
    memory: int  # the peak, and paged state, which is on the card while there is room
    seconds: float


def step_time(result: Measurement) -> float | None:
    """The real time where there is one, or else the estimate."""
    if result.step_seconds:
        return statistics.median(result.step_seconds)
    return result.estimated_step_seconds


def is_estimated(result: Measurement) -> bool:
    return not result.step_seconds and result.estimated_step_seconds is not None


def time_text(result: Measurement) -> str | None:
    """An estimate has a tilde and two digits."""
    if (seconds := step_time(result)) is None:
        return None
    if not is_estimated(result):
        return f"{seconds * 1000:.1f} ms"
    rounded = float(f"{seconds:.2g}")
    return f"~{rounded:g} s" if rounded >= 1 else f"~{rounded * 1000:g} ms"


def time_ratio_text(result: Measurement, baseline: Measurement) -> str | None:
    seconds, base = step_time(result), step_time(baseline)
    if not (seconds and base):
        return None
    if is_estimated(result):
        return f"~{float(f'{seconds / base:.2g}'):.{1 if seconds >= 0.995 * base else 2}f}x"
    return f"{seconds / base:.2f}x"


def host_bytes(result: Measurement) -> int | None:
    """The real process's where kernels ran, or else what its tensors would take."""
    return result.peak_host_tensors if result.peak_rss is None else result.peak_rss


def costs_of(results: Mapping[str, Measurement]) -> dict[str, Cost]:
    """Of those that have both figures."""
    return {
        name: Cost(result.peak_allocated + (result.peak_managed or 0), seconds)
        for name, result in results.items()
        if result.peak_allocated is not None and (seconds := step_time(result))
    }


def unbeaten(results: Mapping[str, Measurement]) -> list[str]:
    """Those for which each other one needs more memory or more time, or just as much of both."""
    costs = costs_of(results)

    def is_beaten(cost: Cost) -> bool:
        return any(
            other != cost and other.memory <= cost.memory and other.seconds <= cost.seconds
            for other in costs.values()
        )

    return [name for name, cost in costs.items() if not is_beaten(cost)] if len(costs) > 1 else []


def baseline_of(results: Mapping[str, Measurement]) -> str | None:
    """The first of AdamW with nothing that saves memory, or else the first that has a peak."""
    cases = {name: r.case for name, r in results.items() if r.case and r.peak_allocated}
    if len(results) < 2:
        return None
    for optimizer in _BASELINE_OPTIMIZERS:
        for name, case in cases.items():
            is_plain = case.weights == "dense" and not (case.offload or case.checkpointing)
            if case.optimizer == optimizer and is_plain:
                return name
    return next(iter(cases), None)


def comparable_sets(results: Mapping[str, Measurement]) -> list[dict[str, Measurement]]:
    """Cases of one benchmark whose steps do the same job. `results` are by test id."""
    sets: defaultdict[object, dict[str, Measurement]] = defaultdict(dict)
    for name, result in results.items():
        if case := result.case:
            job = case.model, case.batch, case.seq, case.resolution, case.world_size
            sets[benchmark_of(name), result.environment.label, job][name] = result
    return list(sets.values())


def benchmark_of(test_id: str) -> str:
    """The function of "file.py::test_offload[bf16]". A name of another form has none."""
    return test_id.partition("[")[0].partition("::")[2]
