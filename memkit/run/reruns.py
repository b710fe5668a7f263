"""Decides whether a job is run again, and how. skipping.py has the reasons of fast-forwarding."""

from contextlib import suppress
from dataclasses import replace

from memkit.backends.selection import on_null, select_backend
from memkit.catalog.gpus import LARGEST_MEMORY, gpu_profiles
from memkit.common.errors import BackendUnavailableError
from memkit.common.sizes import format_bytes
from memkit.records.caveats import Caveat, CaveatKind, Effect
from memkit.records.measurement import Verdict, short_message
from memkit.run.results import estimated_seconds, to_measurement
from memkit.run.skipping import Execute, unless_it_fails, without_doubt_of_skipping
from memkit.worker.protocol import Job, RerunReason, Result

_LEAST_PATIENCE = 120.0  # seconds, with the need of a job that may never end


def with_reruns(job: Job, result: Result, execute: Execute) -> Result:
    """What is reported of a job whose first run gave `result`."""
    job = replace(job, has_terminal=False)
    if job.command is None or job.is_sandboxed:  # one outside the sandbox has written files
        job, result = _repeated(job, result, execute)
    if result.status == "oom" and job.explain_oom and job.backend.card is not None:
        return _with_its_need(job, result, execute)
    if job.sets_allowances_aside:
        result = _with_allowances_set_aside(job, result, execute)
    return _with_smaller_sizes(job, result, execute) if job.explain_oom else result


def _repeated(job: Job, result: Result, execute: Execute) -> tuple[Job, Result]:
    if RerunReason.COLD_COMPILE in result.rerun_reasons and not result.was_cut_short:
        if result.status == "oom" and job.backend.capabilities.plays_cards:
            execute(as_a_trial(job, result, LARGEST_MEMORY))  # it may have died while compiling
        # The cache is filled now, so this gives what later runs give.
        result = unless_it_fails(execute(job), result)
    if RerunReason.SKIPPED_WORK_WAS_NEEDED in result.rerun_reasons and job.skip_unused_work:
        result = execute(job := replace(job, skip_unused_work=False))
    return without_doubt_of_skipping(job, result, execute) if job.command else (job, result)


def as_a_trial(job: Job, result: Result, memory: int | None = None) -> Job:
    """On a null card, of that size. Without the OOM that has ended it, a job may never end."""
    timeout, done = job.timeout, result.coverage
    if result.status == "oom" and done and not (done.total_steps or job.script.steps):
        timeout = timeout or max(_LEAST_PATIENCE, 10 * result.seconds)
    return replace(
        job,
        timeout=timeout,
        backend=on_null(job.backend, memory),
        count_memory=True,
        time_steps=False,
        explain_oom=False,
        has_terminal=False,
    )


def run_again(job: Job, execute: Execute) -> Result:
    return with_reruns(job, execute(job), execute)


def _with_its_need(job: Job, result: Result, execute: Execute) -> Result:
    try:
        roomy = as_a_trial(job, result, LARGEST_MEMORY)
    except BackendUnavailableError:
        return _with_unknown_need(result, "the null backend cannot run here")
    whole = run_again(roomy, execute)
    if whole.memory is None:
        return _with_unknown_need(result, short_message(whole.message))
    need = whole.memory.peak_allocated + (whole.memory.other.workspace_allowance or 0)
    trial = replace(
        roomy, attribute=False, snapshot=False, skip_unused_work=False, sets_allowances_aside=True
    )
    result = replace(
        result,
        need=whole.memory,
        need_seconds=estimated_seconds(roomy, whole),
        peak_step=whole.peak_step,
        observed=whole.observed,
        caveats=(*whole.caveats, *(c for c in result.caveats if c.kind is CaveatKind.FRAGMENTS)),
    )
    if whole.was_cut_short:
        message = (
            f"it needs at least that much: the run without a limit was cut short after "
            f"{whole.finished_steps:,} steps"
        )
        result = result.with_caveat(Caveat(CaveatKind.NO_NEED, message))
        return _with_unknown_card(result, "its need is not")
    return _with_smallest_card(trial, result, need, job.backend.gpu_memory or 0, execute)


def _with_smallest_card(
    job: Job, result: Result, need: int, too_small: int, execute: Execute
) -> Result:
    """Only a run can tell: another card has other kernels, and may fragment."""
    for card in sorted(gpu_profiles(), key=lambda card: card.memory):
        if card.memory > too_small and card.memory - card.context >= need:
            with suppress(BackendUnavailableError):  # this torch has no kernels for it
                trial = replace(job, backend=select_backend(gpu=card.key))
                ran = to_measurement(trial, run_again(trial, execute))
                if ran.has_fitted:
                    return replace(result, smallest_gpu=card.key)
                if ran.coverage and ran.coverage.was_cut_short:
                    return _with_unknown_card(result, f"the run on {card.key} was cut short")
                if ran.verdict is None and ran.status != "unsupported":
                    return _with_unknown_card(
                        result, f"on {card.key}, {short_message(ran.message)}"
                    )
    return result


def _with_unknown_card(result: Result, reason: str) -> Result:
    message = f"the smallest card that it fits is not known: {reason}"
    return result.with_caveat(Caveat(CaveatKind.NO_SMALLEST_CARD, message))


def _with_smaller_sizes(job: Job, result: Result, execute: Execute) -> Result:
    """For a name such as A100."""
    first, card = to_measurement(job, result), job.backend.profile
    for key in card.smaller_sizes if card and first.has_fitted else ():
        trial = replace(job, backend=select_backend(gpu=key), explain_oom=False, attribute=False)
        smaller = to_measurement(trial, result)  # it has the same kernels
        room = (trial.backend.gpu_memory or 0) - (first.environment.context_allowance or 0)
        is_too_large = (first.peak_allocated or 0) - (first.largest_workspace or 0) > room
        if not is_too_large and (first.peak_reserved or 0) + first.allowances > room:
            smaller = to_measurement(trial, run_again(replace(trial, snapshot=False), execute))
        name = f"{key} ({format_bytes(trial.backend.gpu_memory or 0)}), which has the same name"
        if is_too_large or smaller.verdict is Verdict.DOES_NOT_FIT:
            caveat = Caveat(CaveatKind.SMALLER_CARD, f"it does not fit on {name}")
        elif smaller.has_fitted:
            caveat = Caveat(CaveatKind.OTHER_SIZE, f"the same holds on {name}")
        else:
            caveat = Caveat(CaveatKind.SMALLER_CARD, f"it may not fit on {name}")
        result = result.with_caveat(caveat)
    return result


def _with_unknown_need(result: Result, reason: str) -> Result:
    note = Caveat(CaveatKind.NO_NEED, f"how much it needs is not known: {reason}")
    return result.with_caveat(note)


def _with_allowances_set_aside(job: Job, result: Result, execute: Execute) -> Result:
    """Finds out whether a run has room for its allowances, by taking them off the card.

    Headroom alone cannot tell. The allocator keeps freed blocks while there is room, and cuDNN's
    workspaces can double what it reserves that way; it gives them back when memory is short.
    """
    first, card = to_measurement(job, result), job.backend.card
    is_doubted = first.objection and first.objection.kind.effect <= Effect.UNCERTAIN
    if card is None or first.has_fitted or first.verdict is not Verdict.UNCERTAIN or is_doubted:
        return result
    if result.was_cut_short or (not job.backend.capabilities.plays_cards and job.command):
        return result
    memory = card.memory - first.allowances
    least = max((first.peak_allocated or 0) - (first.largest_workspace or 0), 1)
    if least + card.context > memory:
        return result
    second = run_again(
        replace(as_a_trial(job, result, memory), sets_allowances_aside=False), execute
    )
    second = second.with_caveat(set_aside_caveat(first.allowances))
    return second if to_measurement(job, second).has_fitted else result


def with_room_for(job: Job, allowances: int) -> Job:
    if not (allowances and (card := job.backend.card)):
        return job
    return replace(
        job, backend=on_null(job.backend, max(card.memory - allowances, card.context + 1))
    )


def set_aside_caveat(allowances: int) -> Caveat:
    return Caveat(
        CaveatKind.SET_ASIDE,
        f"measured with the allowances, {format_bytes(allowances)}, taken off the card; with all "
        "of it, torch may reserve more and take larger workspaces",
    )
