"""Makes one Result for each rank of a command, out of what all its processes have left."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from memkit.common.processes import describe_exit
from memkit.records.caveats import Caveat, CaveatKind
from memkit.run.launch.command import Ended, Ending
from memkit.run.results import missing_result
from memkit.sandbox.settling import HeldBack
from memkit.worker.protocol import (
    NEVER_USED,
    TIMEOUT_STATUS,
    Job,
    RerunReason,
    Result,
    Script,
    partial_peak,
)

_MOST_PATHS = 12


def exit_status(ended: Ended) -> int:
    if ended.ending is Ending.EXITED:  # a shell reports a signal in this way
        return ended.exit_code if ended.exit_code >= 0 else 128 - ended.exit_code
    return {Ending.STEPS_MADE: 0, Ending.TIMED_OUT: TIMEOUT_STATUS, Ending.REFUSED: 1}[ended.ending]


def worst_of(results: Sequence[Result]) -> Result:
    """The one that decides: the first that ran out of memory or failed, or else the highest."""

    def badness(result: Result) -> tuple[bool, bool, int]:
        peak = result.memory.peak_allocated if result.memory else 0
        return result.status == "oom", result.status != "ok", peak

    return max(results, key=badness)


def results_by_rank(job: Job, ended: Ended, folder: Path) -> list[Result]:
    if ended.refusal is not None:
        return [ended.refusal]
    used = [result for result in ended.results if result.used_device]
    if ended.ending is Ending.TIMED_OUT:
        late = [result for result in (*used, *ended.results) if result.status == "timeout"]
        return late[:1] or [missing_result(job, folder, ended.exit_code, timed_out=True)]
    is_over = ended.ending is Ending.EXITED
    if all(result.status == "ok" for result in used):
        if is_over and ended.lost:
            return [missing_result(job, folder, ended.exit_code, timed_out=False)]
        if is_over and ended.exit_code:
            return [_why_it_failed(job, ended, used, folder)]
    if not used:
        return [_without_an_allocation(ended.results)]
    numbers = sorted({result.rank or 0 for result in used})
    by_rank = [_of_one_rank([r for r in used if (r.rank or 0) == number]) for number in numbers]
    return _with_every_chosen_rank(job, by_rank)


def _why_it_failed(job: Job, ended: Ended, used: list[Result], folder: Path) -> Result:
    """The command has failed, although no process that used the device saw an error."""
    for result in used:
        if result.oom_in_last_step:
            reasons = (RerunReason.OUT_OF_MEMORY,)
            return replace(
                _failed(result, result.oom_in_last_step), status="oom", rerun_reasons=reasons
            )
    raised = [r for r in ended.results if r.status != "ok" and r.message != NEVER_USED]
    if raised and not used:  # a launcher's own error comes after that of its rank
        return raised[0]
    if ended.exit_code < 0 and not used:
        return missing_result(job, folder, ended.exit_code, timed_out=False)
    ending = (
        f"exited with {ended.exit_code}" if ended.exit_code > 0 else describe_exit(ended.exit_code)
    )
    if not used:
        return Result("error", f"the script {ending}")
    highest = worst_of(used)
    assert highest.memory is not None
    failed = replace(_failed(highest, f"the script {ending}"), at_oom=None)
    return replace(failed, caveats=(partial_peak(highest.memory.peak_allocated), *failed.caveats))


def _failed(result: Result, message: str) -> Result:
    return Result(
        "error",
        message,
        result.caveats,
        finished_steps=result.finished_steps,
        allocator_settings=result.allocator_settings,
        at_oom=result.at_oom,
        rank=result.rank,
        world_size=result.world_size,
    )


def _without_an_allocation(results: list[Result]) -> Result:
    telling = [result for result in results if result.message != NEVER_USED]
    if telling:
        return worst_of(telling)
    return results[0] if results else Result("unsupported", "the script never imported torch")


def _of_one_rank(results: list[Result]) -> Result:
    worst = worst_of(results)
    if len(results) == 1:
        return worst
    message = (
        f"{len(results)} processes used the device, and these are the figures of the highest; if "
        "they run at once on one card, their peaks add up"
    )
    return replace(worst, caveats=(Caveat(CaveatKind.SEVERAL_PROCESSES, message), *worst.caveats))


def _with_every_chosen_rank(job: Job, results: list[Result]) -> list[Result]:
    assert isinstance(job.workload, Script)
    chosen, ran = job.workload.command.ranks, {result.rank or 0 for result in results}
    if worst_of(results).status != "ok" or chosen is None or isinstance(chosen, str):
        return results
    world_size = max(result.world_size or 1 for result in results)
    return results + [
        Result("error", f"rank {rank} gave no figure; the world size is {world_size}", rank=rank)
        for rank in chosen
        if rank not in ran
    ]


def held_back_caveats(held: HeldBack, directory: str) -> list[Caveat]:
    def listed(paths: Sequence[Path]) -> str:
        names = [str(path).removeprefix(os.path.join(directory, "")) for path in paths]
        more = f" and {len(names) - _MOST_PATHS:,} more" if len(names) > _MOST_PATHS else ""
        return ", ".join(names[:_MOST_PATHS]) + more

    fix = "--allow-writes DIR makes changes beneath DIR real"
    messages = (
        (
            CaveatKind.CHECKPOINT,
            held.weights,
            "values are made up here, so new weights were held back",
        ),
        (CaveatKind.HELD_BACK, held.changes, "changes to earlier files were held back"),
        (CaveatKind.HELD_BACK, held.refused, "changes to earlier files were refused"),
    )
    caveats = [
        Caveat(kind, f"{message}: {listed(paths)}; {fix}", count=len(paths))
        for kind, paths, message in messages
        if paths
    ]
    return caveats + [
        Caveat(CaveatKind.HELD_BACK, f"could not write {each}") for each in held.failures
    ]
