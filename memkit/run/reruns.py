"""The one place that decides whether a job is run again, and how."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from memkit.backends.selection import on_null, select_backend
from memkit.catalog.gpus import LARGEST_MEMORY, gpu_profiles
from memkit.common.errors import BackendUnavailableError
from memkit.common.sizes import format_bytes
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Verdict, short_message
from memkit.run.results import to_measurement
from memkit.worker.protocol import Job, RerunReason, Result

Execute = Callable[[Job], Result]
_STEPS_TO_SETTLE = 3


def with_reruns(job: Job, result: Result, execute: Execute) -> Result:
    """What is reported of a job whose first run gave `result`."""
    # A command at a terminal has shown its output, and one outside the sandbox has written files.
    may_repeat = not job.has_terminal and (job.command is None or job.is_sandboxed)
    job, handled = replace(job, has_terminal=False), set[RerunReason]()
    while may_repeat and (reasons := [r for r in result.rerun_reasons if r not in handled]):
        handled.add(reasons[0])
        if reasons[0] is RerunReason.COLD_COMPILE:
            result = execute(job)  # the cache is filled now, so this gives what later runs give
        elif job.skip_unused_work:
            result = execute(job := replace(job, skip_unused_work=False))
    if result.status == "oom" and job.explain_oom and job.backend.card is not None:
        return _with_its_need(job, result, execute)
    if job.sets_allowances_aside:
        return _with_allowances_set_aside(job, result, execute)
    return result


def as_a_trial(job: Job, result: Result, memory: int | None = None) -> Job:
    """On a null card, of that size. After an OOM, a command goes a little further than it came."""
    workload = job.workload
    if job.command and result.status == "oom":
        further = result.finished_steps + _STEPS_TO_SETTLE
        workload = replace(workload, steps=min(workload.steps or further, further))
    backend = on_null(job.backend, memory)
    return replace(
        job,
        workload=workload,
        backend=backend,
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
    smallest = _smallest_card(trial, need, job.backend.gpu_memory or 0, execute)
    return replace(
        result,
        need=whole.memory,
        observed=whole.observed,
        caveats=whole.caveats,
        smallest_gpu=smallest,
    )


def _smallest_card(job: Job, need: int, too_small: int, execute: Execute) -> str | None:
    """Only a run can tell: another card has other kernels, and may fragment."""
    for card in sorted(gpu_profiles(), key=lambda card: card.memory):
        if card.memory > too_small and card.memory - card.context >= need:
            with suppress(BackendUnavailableError):  # this torch has no kernels for it
                trial = replace(job, backend=select_backend(gpu=card.key))
                ran = to_measurement(trial, run_again(trial, execute))
                if ran.has_fitted:
                    return card.key
                if ran.verdict is None and ran.status != "unsupported":
                    break
    return None


def _with_unknown_need(result: Result, reason: str) -> Result:
    note = Caveat(CaveatKind.NO_NEED, f"how much it needs is not known: {reason}")
    return replace(result, caveats=(*result.caveats, note))


def _with_allowances_set_aside(job: Job, result: Result, execute: Execute) -> Result:
    """Finds out whether a run has room for its allowances, by taking them off the card.

    Headroom alone cannot tell. The allocator keeps freed blocks while there is room, and cuDNN's
    workspaces can double what it reserves that way; it gives them back when memory is short.
    """
    first, card = to_measurement(job, result), job.backend.card
    if card is None or first.verdict is not Verdict.UNCERTAIN or first.objection:
        return result
    memory = card.memory - first.allowances
    least = max((first.peak_allocated or 0) - (first.largest_workspace or 0), 1)
    if least + card.context > memory:
        return result
    second = execute(as_a_trial(job, result, memory))
    note = Caveat(
        CaveatKind.SET_ASIDE,
        f"measured with the allowances, {format_bytes(first.allowances)}, taken off the card; with "
        "all of it, torch reserves more and may take larger workspaces",
    )
    second = replace(second, caveats=(*second.caveats, note))
    return second if to_measurement(job, second).has_fitted else result
