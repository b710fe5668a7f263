"""Tries one change at a time. If the job does not fit, it looks for the least set that does."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from memkit.backends.selection import Backend, on_null
from memkit.catalog.gpus import LARGEST_MEMORY
from memkit.records.advice import FOR_ANY_LOOP, Advice, Change, Trial
from memkit.records.measurement import Observed, short_message
from memkit.run.reruns import as_a_trial
from memkit.run.results import estimated_seconds, to_measurement
from memkit.worker.protocol import Job, MemoryFigures, Result

RunAll = Callable[[Sequence[Job]], list[Result]]
Set = tuple[Change, ...]

_MOST_SETS = 8
_NUMBERS = ("same", "rounding", "changed")
_RIVALS = (
    {Change.FUSED_OPTIMIZER, Change.EIGHT_BIT_OPTIMIZER},
    {Change.HALF_BATCH, Change.BATCH_OF_ONE},
    {Change.SHARDING, Change.OFFLOAD},
    {Change.LORA, Change.QLORA},
)
_LEAST_SHARE = 0.01  # of a phase's peak, that a change must save to be in a set
_SHORTEST_CAP = 128
_NEXT_PROMISE = 0.93


def check_advisable(backend: Backend) -> None:
    """Raises before any work is done."""
    if backend.card is None:
        raise ValueError("advice is measured on a GPU's allocator; name a card, as in --gpu l4")
    on_null(backend)


def advise(job: Job, result: Result, run_all: RunAll) -> Advice:
    """Every trial is on the null device, so none touches a real card or a real file."""
    if result.status not in ("ok", "oom"):
        return Advice(problem=f"the workload itself ended as {result.status}")
    has_fitted = to_measurement(job, result).has_fitted
    job = replace(job, attribute=False, snapshot=False, sets_allowances_aside=True)
    plain = as_a_trial(job, result)
    roomy = plain if has_fitted else as_a_trial(job, result, LARGEST_MEMORY)
    base = _base_of(job, roomy, result, has_fitted, run_all)
    if base is None:
        return Advice(problem="it did not run unchanged on the null device, so nothing was tried")
    plain, roomy = (replace(each, length_cap=base.cap) for each in (plain, roomy))
    offered = [change for change in Change if base.has_a_trainer or change in FOR_ANY_LOOP]
    wanted = [change for change in offered if not _why_not(change, base)]
    alone = dict(zip(wanted, run_all([replace(roomy, changes=(c,)) for c in wanted]), strict=True))
    trials = {
        change: _trial(roomy, (change,), alone[change], base)
        if change in alone
        else Trial(changes=(change.title,), numbers=change.numbers, problem=_why_not(change, base))
        for change in offered
    }
    advice = Advice(trials=tuple(trials.values()))
    if has_fitted:
        return advice
    usable = {change: each for change, each in alone.items() if not trials[change].problem}
    sets = _promising_sets(usable, base.memory, plain.backend)
    at_once = plain.backend.parallel_workers()
    for first in range(0, len(sets), at_once):
        batch = sets[first : first + at_once]
        ran = run_all([replace(plain, changes=changes) for changes in batch])
        for changes, each in zip(batch, ran, strict=True):
            trial = _trial(plain, changes, each, base)
            if not trial.problem and to_measurement(plain, each).has_fitted:
                return replace(advice, fitting=trial)
    problem = "no set of these changes was found to fit; lower the batch size, or use a larger card"
    return replace(advice, problem=problem)


class _Base(NamedTuple):
    """The job as it is."""

    memory: MemoryFigures
    seconds: float | None
    observed: Observed
    has_a_trainer: bool

    @property
    def cap(self) -> int:
        """The highest power of two that cuts any sample."""
        return max((length for length, _ in self.observed.lengths), default=0) // 2

    @property
    def cut_share(self) -> float:
        return self.observed.lengths[-1][1] / sum(count for _, count in self.observed.lengths)


def _base_of(
    job: Job, roomy: Job, result: Result, has_fitted: bool, run_all: RunAll
) -> _Base | None:
    is_on_null = job.backend.capabilities.plays_cards
    memory, seconds = result.need, result.need_seconds
    if memory is None:
        if not (has_fitted and is_on_null):
            result = run_all([roomy])[0]
        memory, seconds = result.memory, estimated_seconds(roomy, result)
    if memory is None:
        return None
    return _Base(memory, seconds, result.observed or Observed(), result.trainer is not None)


def _why_not(change: Change, base: _Base) -> str | None:
    """What the job's own run has shown."""
    if change.title in base.observed.savings:
        return "it is on already"
    if change is Change.BF16_AUTOCAST and base.observed.autocast:
        return "autocast is on already"
    if change is Change.SHARDING and any(
        "ZeRO-3" in each or "FSDP" in each for each in base.observed.parallelism
    ):
        return "it is fully sharded already"
    if change is Change.LENGTH_CAP and base.cap < _SHORTEST_CAP:
        return "no loader gave long sequences of tokens"
    return None


def _trial(job: Job, changes: Set, result: Result, base: _Base) -> Trial:
    made = [each for each in result.applications if each.was_applied]
    trial = Trial(
        changes=tuple(change.title for change in changes),
        edits=tuple(dict.fromkeys(line for each in made for line in each.text.splitlines())),
        numbers=max((change.numbers for change in changes), key=_NUMBERS.index),
    )
    refusals = [each.text for each in result.applications if not each.was_applied]
    if result.memory is None:
        ending = f"with it the run ended as {result.status}: {short_message(result.message)}"
        return replace(trial, problem=ending)
    if refusals:
        return replace(trial, problem=refusals[0])
    seconds = estimated_seconds(job, result)
    return replace(
        trial,
        time_ratio=seconds / base.seconds if seconds and base.seconds else None,
        cut_share=base.cut_share if Change.LENGTH_CAP in changes else None,
        peak_allocated=result.memory.peak_allocated,
        peak_reserved=result.memory.peak_reserved,
        saves_allocated=base.memory.peak_allocated - result.memory.peak_allocated,
        saves_reserved=(base.memory.peak_reserved or 0) - (result.memory.peak_reserved or 0),
    )


def _promising_sets(
    alone: dict[Change, Result], base: MemoryFigures, backend: Backend
) -> list[Set]:
    """The least invasive first: any set of milder changes comes before a harsher one."""
    assert backend.card is not None
    room = backend.card.memory - backend.card.context
    # A saving can show only beside another, which lowers the phase that hides it.
    shares = {change: _shares_left(result, base) for change, result in alone.items()}
    helpful = [
        change
        for change in alone
        if change is Change.EXPANDABLE_SEGMENTS
        or min(shares[change].values(), default=1) < 1 - _LEAST_SHARE
    ]
    every = [
        changes
        for count in range(1, len(helpful) + 1)
        for changes in itertools.combinations(helpful, count)
        if not any(rivals <= set(changes) for rivals in _RIVALS)
    ]
    every.sort(key=lambda changes: sum(2 ** list(Change).index(change) for change in changes))
    hopeful = [each for each in every if _likely_peak([shares[c] for c in each], base) <= room]
    # Like sets fail alike, so each that is tried promises less than those before it.
    chosen: list[Set] = []
    limit = float(room)
    for changes in hopeful:
        peak = _likely_peak([shares[c] for c in changes], base)
        is_the_last_defragmented = bool(chosen) and changes == (
            Change.EXPANDABLE_SEGMENTS,
            *chosen[-1],
        )
        if peak <= limit or is_the_last_defragmented:
            chosen.append(changes)
            limit = min(limit, peak * _NEXT_PROMISE)
    # The harshest set is tried in any case, since changes can help each other.
    return list(dict.fromkeys([*chosen[: _MOST_SETS - 1], *every[-1:]]))


def _shares_left(result: Result, base: MemoryFigures) -> dict[str, float]:
    """Of each phase's peak."""
    if not (result.memory and result.memory.phase_peaks and base.phase_peaks):
        return {}
    after = asdict(result.memory.phase_peaks)
    return {
        name: (after[name] or 0) / size for name, size in asdict(base.phase_peaks).items() if size
    }


def _likely_peak(shares: list[dict[str, float]], base: MemoryFigures) -> float:
    """In each phase, halfway between savings that add up and savings that multiply."""
    peaks = [0.0]
    for phase, size in asdict(base.phase_peaks).items() if base.phase_peaks else ():
        left = [each.get(phase, 1.0) for each in shares]
        added = max(0.0, 1 - sum(1 - each for each in left))
        peaks.append((size or 0) * (added + math.prod(left)) / 2)
    return max(peaks)
