"""Runs a fast-forwarded job again wherever skipping may have changed its answer."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace

from memkit.backends.selection import on_null
from memkit.common.sizes import format_bytes
from memkit.records.caveats import Caveat, CaveatKind
from memkit.run.pool import INTERRUPTED
from memkit.worker.protocol import Job, RerunReason, Result

Execute = Callable[[Job], Result]
_SUSPECTS_TRIED = 64, 256  # in each rerun; then all calls run
_ALL_CALLS = ((0, sys.maxsize),)
# Shares of the card. Below either, fragments are not taken to fill it.
_TIGHT_ALLOCATED, _TIGHT_RESERVED = 2 / 3, 0.9
_MOST_ALLOCATIONS_REPEATED = 3_000_000  # a few minutes' worth, and the same on any machine
_MARGIN = 0.05  # of the card


def without_doubt_of_skipping(job: Job, result: Result, execute: Execute) -> tuple[Job, Result]:
    """The job as it ran last, and what is reported of it."""
    has_failed = result.status in ("error", "crashed")
    if has_failed and RerunReason.SKIPPING_MAY_HAVE_FAILED in result.rerun_reasons:
        plain = replace(job, workload=replace(job.script, is_plain=True))
        again = execute(plain)
        return (job, result) if again is INTERRUPTED else (plain, again)
    job, result = _with_suspects_run(job, result, execute)
    return job, _with_fragments_decided(job, result, execute)


def unless_it_fails(again: Result, first: Result) -> Result:
    """As a command does that has read the terminal's input."""
    return again if again.status in ("ok", "oom") and not again.was_cut_short else first


def _with_suspects_run(job: Job, result: Result, execute: Execute) -> tuple[Job, Result]:
    for count in (*_SUSPECTS_TRIED, None):
        if result.status != "ok" or not result.suspects:
            break
        calls = tuple((each.first, each.last) for each in result.suspects[:count])
        job = _forcing(job, (*job.script.forced_calls, *calls) if count else _ALL_CALLS)
        again = result if result.was_cut_short else unless_it_fails(execute(job), result)
        if again is result:
            reach = result.suspects[0].reach
            bound = f"up to {format_bytes(int(reach))}" if math.isfinite(reach) else "more"
            message = f"calls that were skipped may take {bound}; --every-step runs them"
            return job, result.with_caveat(Caveat(CaveatKind.SKIPPED_PEAK, message))
        result = again
    return job, result


def _with_fragments_decided(job: Job, result: Result, execute: Execute) -> Result:
    """Near a card's end, whether a block is found depends on every allocation before it."""
    card = job.backend.card
    if (
        card is None
        or result.was_cut_short
        or not _rests_on_fragments(result, card.memory - card.context)
    ):
        return result
    if result.allocations_skipped <= _MOST_ALLOCATIONS_REPEATED:
        return unless_it_fails(execute(_forcing(job, _ALL_CALLS)), result)
    if result.status == "oom":
        message = "fragments filled the card, and with --every-step they can lie otherwise"
        return result.with_caveat(Caveat(CaveatKind.FRAGMENTS, message))
    smaller = on_null(job.backend, card.memory - int(_MARGIN * card.memory))
    again = execute(replace(job, backend=smaller, attribute=False, snapshot=False))
    if again.status == "ok" and not again.was_cut_short:
        return result
    message = (
        f"it runs out of memory with {_MARGIN:.0%} less, so fragments that skipped steps would "
        "leave can decide; --every-step tells, and PYTORCH_ALLOC_CONF=expandable_segments:True "
        "avoids them"
    )
    return result.with_caveat(Caveat(CaveatKind.TIGHT_FIT, message))


def _rests_on_fragments(result: Result, room: int) -> bool:
    settings = "".join((result.allocator_settings or {}).values()).replace(" ", "")
    if not result.allocations_skipped or "expandable_segments:True" in settings:
        return False
    if result.status == "oom":
        return result.at_oom is not None and 0 < result.at_oom.wanted <= room
    memory, seen = result.memory, result.observed
    if memory is None or seen is None or not seen.shapes_varied:
        return False
    is_full = (memory.peak_reserved or 0) > _TIGHT_RESERVED * room
    return is_full and memory.peak_allocated > _TIGHT_ALLOCATED * room


def _forcing(job: Job, calls: tuple[tuple[int, int], ...]) -> Job:
    return replace(job, workload=replace(job.script, forced_calls=calls))
