"""Finds out whether the first rank can stand for all, by the first steps of the last one."""

from collections.abc import Callable
from dataclasses import replace

from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import short_message
from memkit.worker.protocol import Job, Result

_STEPS_OF_A_PROBE = 2
_MOST_RANKS = 8  # that are run, beside the last
_LEAST_PATIENCE = 30.0
_ALIKE = 0.005  # of a peak


def patience_for(first: Result) -> float:
    """The seconds that a probe gets."""
    return max(_LEAST_PATIENCE, 3 * first.seconds)


def probe_of(job: Job, world_size: int, with_the_first: bool = False) -> Job:
    ranks = (0, world_size - 1) if with_the_first else (world_size - 1,)
    steps = min(job.script.steps or _STEPS_OF_A_PROBE, _STEPS_OF_A_PROBE)
    probe = _on_ranks(job, ranks, stands_for_all=True)
    command = replace(probe.script.command, allow_writes=())
    return replace(
        probe,
        workload=replace(probe.script, command=command, steps=steps, keeps_files=False),
        attribute=False,
        snapshot=False,
        count_work=False,
    )


def with_other_ranks(
    job: Job, first: Result, probe: Result, execute: Callable[[Job], Result]
) -> tuple[Job, Result]:
    """`first` if it stands for all. Otherwise the job on more ranks, and its result."""
    size = first.world_size or 1
    has_missed = any(caveat.kind is CaveatKind.ABSENT_RANK for caveat in probe.caveats)
    # It may have failed, or differ, for want of what the first one sends.
    if probe.status not in ("ok", "oom") or (has_missed and _may_need_more(probe, first)):
        pair = probe_of(job, size, with_the_first=True)
        probe = execute(replace(pair, timeout=2 * patience_for(first)))
    last = next((each for each in probe.ranks if each.rank == size - 1), probe)
    fails_no_worse = last.status != "ok" and _wanted(last) <= _wanted(first) * (1 + _ALIKE)
    if first.status == "oom" and fails_no_worse:
        return job, first
    if last.status not in ("ok", "oom"):
        reason = f"rank {size - 1} could not be measured: {short_message(last.message)}"
        return job, _in_doubt(first, reason)
    is_a_stage = any(caveat.kind is CaveatKind.PIPELINE for caveat in first.caveats)
    if not (is_a_stage or _may_need_more(last, first)):
        return job, first
    ranks = tuple(sorted({*range(min(size, _MOST_RANKS)), size - 1}))
    wider = _on_ranks(job, ranks, stands_for_all=len(ranks) < size)
    result = execute(wider)
    if result.status not in ("ok", "oom"):
        reason = f"its ranks differ, and failed together: {short_message(result.message)}"
        return job, replace(last, world_size=size) if last.status == "oom" else _in_doubt(
            first, reason
        )
    return wider, result


def with_doubt_of_the_rest(job: Job, result: Result) -> Result:
    """The ranks between the first and the last stand for the others, if they are alike."""
    middle = result.ranks[1:-1]
    if not job.script.stands_for_all_ranks or not any(
        _may_need_more(one, other) for one in middle for other in middle
    ):
        return result
    reason = f"its ranks differ, and only {len(result.ranks)} of {result.world_size} ran"
    return _in_doubt(result, reason)


def _on_ranks(job: Job, ranks: tuple[int, ...], stands_for_all: bool) -> Job:
    command = replace(job.script.command, ranks=ranks)
    script = replace(job.script, command=command, stands_for_all_ranks=stands_for_all)
    return replace(job, workload=script, has_terminal=False)


def _may_need_more(one: Result, other: Result) -> bool:
    if one.status != "ok" or not all(use.is_its_own for use in one.cards):
        return True
    return any(
        inputs != others_inputs or peak > others_peak * (1 + _ALIKE)
        for (peak, inputs), (others_peak, others_inputs) in zip(
            one.opening, other.opening, strict=False
        )
    )


def _wanted(result: Result) -> int:
    return result.at_oom.wanted if result.at_oom else 0


def _in_doubt(result: Result, reason: str) -> Result:
    caveat = Caveat(CaveatKind.UNLIKE_RANKS, f"{reason}; --ranks all runs every rank")
    return result.with_caveat(caveat)
