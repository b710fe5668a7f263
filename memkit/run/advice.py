"""Tries one change at a time. If the job does not fit, it looks for the least set that does."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace

from memkit.backends.selection import Backend, on_null
from memkit.catalog.gpus import LARGEST_MEMORY
from memkit.records.advice import Advice, Change, Trial
from memkit.records.measurement import short_message
from memkit.run.reruns import as_a_trial
from memkit.run.results import to_measurement
from memkit.worker.protocol import Job, MemoryFigures, Result

RunAll = Callable[[Sequence[Job]], list[Result]]
Set = tuple[Change, ...]

_MOST_SETS = 8
_NUMBERS = ("same", "rounding", "changed")
_RIVALS = {Change.FUSED_OPTIMIZER, Change.EIGHT_BIT_OPTIMIZER}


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
    base = result.memory if has_fitted and job.backend.capabilities.plays_cards else result.need
    if base is None:
        base = run_all([roomy])[0].memory
    if base is None:
        return Advice(problem="it did not run unchanged on the null device, so nothing was tried")
    results = run_all([replace(roomy, changes=(change,)) for change in Change])
    alone = dict(zip(Change, results, strict=True))
    trials = tuple(_trial((change,), each, base) for change, each in alone.items())
    if has_fitted:
        return Advice(trials=trials)
    usable = {c: alone[c] for c, trial in zip(Change, trials, strict=True) if not trial.problem}
    sets = _promising_sets(usable, base, plain.backend)
    at_once = plain.backend.parallel_workers()
    for first in range(0, len(sets), at_once):
        batch = sets[first : first + at_once]
        ran = run_all([replace(plain, changes=changes) for changes in batch])
        for changes, each in zip(batch, ran, strict=True):
            if (
                not (trial := _trial(changes, each, base)).problem
                and to_measurement(plain, each).has_fitted
            ):
                return Advice(trials=trials, fitting=trial)
    problem = "no set of these changes was found to fit; lower the batch size, or use a larger card"
    return Advice(trials=trials, problem=problem)


def _trial(changes: Set, result: Result, base: MemoryFigures) -> Trial:
    trial = Trial(
        changes=tuple(change.title for change in changes),
        edits=tuple(each.text for each in result.applications if each.was_applied),
        numbers=max((change.numbers for change in changes), key=_NUMBERS.index),
    )
    refusals = [each.text for each in result.applications if not each.was_applied]
    if result.memory is None:
        ending = f"with it the run ended as {result.status}: {short_message(result.message)}"
        return replace(trial, problem=ending)
    if refusals:
        return replace(trial, problem=refusals[0])
    return replace(
        trial,
        peak_allocated=result.memory.peak_allocated,
        peak_reserved=result.memory.peak_reserved,
        saves_allocated=base.peak_allocated - result.memory.peak_allocated,
        saves_reserved=(base.peak_reserved or 0) - (result.memory.peak_reserved or 0),
    )


def _promising_sets(
    alone: dict[Change, Result], base: MemoryFigures, backend: Backend
) -> list[Set]:
    """The least invasive first: any set of milder changes comes before a harsher one."""
    assert backend.card is not None
    room = backend.card.memory - backend.card.context
    every = [
        changes
        for count in range(1, len(alone) + 1)
        for changes in itertools.combinations(alone, count)
        if not set(changes) >= _RIVALS
    ]
    every.sort(key=lambda changes: sum(2 ** list(Change).index(change) for change in changes))
    hopeful = [each for each in every if _best_case([alone[c] for c in each], base) <= room]
    # The harshest set is tried in any case, since changes can help each other.
    return list(dict.fromkeys([*hopeful[: _MOST_SETS - 1], *every[-1:]]))


def _best_case(results: list[Result], base: MemoryFigures) -> int:
    """The peak if each change saved, in each phase, all that it saves alone."""
    changed = [r.memory.phase_peaks for r in results if r.memory and r.memory.phase_peaks]
    if base.phase_peaks is None:
        return 0
    peaks = []
    for before, *after in zip(*map(astuple, [base.phase_peaks, *changed]), strict=True):
        if before is not None:
            peaks.append(before - sum(max(0, before - (size or 0)) for size in after))
    return max(peaks, default=0)
