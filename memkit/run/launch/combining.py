"""Makes one Result out of what a job's processes have left, even if that is nothing."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from memkit.common.errors import own_failure
from memkit.common.job_folder import JobFolder
from memkit.common.processes import describe_exit
from memkit.common.writing import full_disk_advice, is_disk_full, says_disk_is_full
from memkit.records.caveats import Caveat, CaveatKind, Effect
from memkit.records.measurement import Ending
from memkit.run.launch.sharing import with_its_cards_others
from memkit.worker.protocol import (
    TIMEOUT_STATUS,
    Job,
    Result,
    partial_peak,
    timeout_advice,
)


class Cause(Enum):
    EXITED = auto()
    STEPS_MADE = auto()
    TIMED_OUT = auto()
    SIGNALLED = auto()  # it has exited, after Ctrl-C or SIGTERM
    REFUSED = auto()  # by memkit, which says why


@dataclass(frozen=True)
class Ended:
    ending: Cause
    exit_code: int  # negative for a signal
    results: list[Result]
    lost: int  # processes that started their device, and left no result
    refusal: Result | None = None
    progress: Sequence[Result] = ()  # the latest figures of each process


def combine(job: Job, ended: Ended, folder: JobFolder) -> Result:
    """That of a command's worst rank, with the others."""
    ranks = _by_rank(job, _with_figures_so_far(ended), folder)
    worst = worst_of(ranks)
    if worst.memory and (done := worst.coverage) and done.ended_by is Ending.ITSELF:
        worst = replace(worst, coverage=replace(done, total_steps=done.steps))
    others = [result for result in ended.results if result is not worst]
    reasons = {reason for result in (worst, *others) for reason in result.rerun_reasons}
    return replace(
        worst,
        ranks=tuple(ranks),
        rerun_reasons=tuple(sorted(reasons, key=lambda reason: reason.value)),
        suspects=tuple(sorted({s for r in (worst, *others) for s in r.suspects}, reverse=True)),
        exit_status=_exit_status(ended),
        world_size=max(len(ranks), worst.world_size or job.script.command.world_size or 1),
        start_method="script",
    )


def _with_figures_so_far(ended: Ended) -> Ended:
    """For a job that was cut short, they take the place of whatever error that has caused."""
    ending = {Cause.TIMED_OUT: Ending.TIMEOUT, Cause.SIGNALLED: Ending.SIGNAL}.get(ended.ending)
    latest = {result.pid: result for result in ended.progress}
    if ending is None or not latest:
        return replace(ended, ending=Cause.EXITED) if ending is Ending.SIGNAL else ended
    for result in ended.results:
        if result.used_device and result.status in ("ok", "oom"):
            latest[result.pid] = result
        elif result.pid in latest and result.status == "timeout":
            latest[result.pid] = replace(latest[result.pid], message=result.message)
    results = [
        replace(each, coverage=each.coverage and replace(each.coverage, ended_by=ending))
        for each in latest.values()
    ]
    return Ended(Cause.STEPS_MADE, 0, results, lost=0)


def _exit_status(ended: Ended) -> int:
    if ended.ending in (Cause.EXITED, Cause.SIGNALLED):  # a shell reports a signal in this way
        return ended.exit_code if ended.exit_code >= 0 else 128 - ended.exit_code
    return {Cause.STEPS_MADE: 0, Cause.TIMED_OUT: TIMEOUT_STATUS, Cause.REFUSED: 1}[ended.ending]


def worst_of(results: Sequence[Result]) -> Result:
    """The first that ran out of memory or failed; else by their objections, and then peaks."""

    def badness(result: Result) -> tuple[bool, bool, int, int]:
        peak = result.memory.peak_allocated if result.memory else 0
        effect = min([Effect.FITS_SO_FAR, *(caveat.kind.effect for caveat in result.caveats)])
        return result.status == "oom", result.status != "ok", -effect, peak

    return max(results, key=badness)


def _by_rank(job: Job, ended: Ended, folder: JobFolder) -> list[Result]:
    if ended.refusal is not None:
        return [ended.refusal]
    used = [result for result in ended.results if result.used_device]
    if ended.ending is Cause.TIMED_OUT:
        late = [result for result in (*used, *ended.results) if result.status == "timeout"]
        return late[:1] or [missing_result(job, folder, ended.exit_code, timed_out=True)]
    is_over = ended.ending is Cause.EXITED
    if all(result.status == "ok" for result in used):
        if is_over and ended.lost:
            return [missing_result(job, folder, ended.exit_code, timed_out=False)]
        if is_over and ended.exit_code:
            return [_why_it_failed(job, ended, used, folder)]
    if not used:
        return [_without_an_allocation(ended.results)]
    if (card := job.backend.card) is not None:
        used = [with_its_cards_others(result, used, card) for result in used]
    numbers = sorted({result.rank or 0 for result in used})
    by_rank = [_of_one_rank([r for r in used if (r.rank or 0) == number]) for number in numbers]
    return _with_every_chosen_rank(job, by_rank)


def _why_it_failed(job: Job, ended: Ended, used: list[Result], folder: JobFolder) -> Result:
    """The command has failed, although no process that used the device saw an error."""
    for result in used:
        if result.oom_in_last_step:
            return replace(_failed(result, result.oom_in_last_step), status="oom")
    raised = [r for r in ended.results if r.status != "ok" and not r.was_idle]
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
        coverage=result.coverage,
        allocations_skipped=result.allocations_skipped,
        allocator_settings=result.allocator_settings,
        at_oom=result.at_oom,
        rank=result.rank,
        world_size=result.world_size,
    )


def _without_an_allocation(results: list[Result]) -> Result:
    telling = [result for result in results if not result.was_idle]
    if telling:
        return worst_of(telling)
    return results[0] if results else Result("unsupported", "the script never imported torch")


def _of_one_rank(results: list[Result]) -> Result:
    worst = worst_of(results)
    if len(results) == 1:
        return worst
    if all(result.job_seconds is not None for result in results):  # they take turns on the card
        worst = replace(worst, job_seconds=sum(result.job_seconds or 0 for result in results))
    if worst.contexts > 1:
        return worst
    message = (
        f"{len(results)} processes used the device, each at another time or on another card, and "
        "these are the figures of the highest"
    )
    return replace(worst, caveats=(Caveat(CaveatKind.SEVERAL_PROCESSES, message), *worst.caveats))


def _with_every_chosen_rank(job: Job, results: list[Result]) -> list[Result]:
    chosen, ran = job.script.command.ranks, {result.rank or 0 for result in results}
    if worst_of(results).status != "ok" or chosen is None or isinstance(chosen, str):
        return results
    world_size = max(result.world_size or 1 for result in results)
    return results + [
        Result("error", f"rank {rank} gave no figure; the world size is {world_size}", rank=rank)
        for rank in chosen
        if rank not in ran
    ]


def missing_result(job: Job, folder: JobFolder, exit_code: int, timed_out: bool) -> Result:
    """For a process that ended without writing one."""
    if timed_out and job.timeout is not None:
        return Result("timeout", f"no result after {job.timeout:g} s; {timeout_advice(job)}")
    if is_disk_full(folder.path):
        return no_room()
    if job.command:
        if exit_code == 0:  # a shell or a launcher has gone on without it
            return Result("crashed", "a process that used the GPU was killed, and left no figure")
        ending = describe_exit(exit_code)
        return Result("crashed", f"the script {ending} before it could be measured")
    return Result("crashed", f"the worker {describe_exit(exit_code)}")


def unstarted_result(error: Exception) -> Result:
    if says_disk_is_full(error):
        return no_room()
    is_expected = isinstance(error, OSError)
    return Result(
        "error", f"no worker could be started: {error}" if is_expected else own_failure(error)
    )


def no_room() -> Result:
    return Result("error", full_disk_advice(tempfile.gettempdir(), "TMPDIR"))
