"""The one place that decides whether a job is run again, and how."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from memkit.backends.selection import on_null, select_backend
from memkit.catalog.gpus import LARGEST_MEMORY, gpu_profiles
from memkit.common.errors import BackendUnavailableError
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import short_message
from memkit.worker.protocol import Job, RerunReason, Result, Script

_STEPS_TO_SETTLE = 3


def next_job(job: Job, result: Result, may_repeat: bool = True) -> Job | None:
    """None if the result stands. Each reason leads to one rerun at most, or one for each card.

    Without `may_repeat`, only a missing figure is worth it, as for a script at a terminal. Raises
    BackendUnavailableError if the rerun needs the null backend, and that cannot run.
    """
    if RerunReason.NEED_IS_KNOWN in job.rerun_for:
        return _on_the_next_card(job) if result.status in ("oom", "unsupported") else None
    for reason in result.rerun_reasons:
        is_allowed = may_repeat or reason is RerunReason.OUT_OF_MEMORY
        if is_allowed and reason not in job.rerun_for and (again := _job_for(reason, job, result)):
            return replace(again, rerun_for=(*job.rerun_for, reason))
    if RerunReason.OUT_OF_MEMORY in job.rerun_for and result.memory is not None:
        need = result.memory.peak_allocated + (result.workspace_allowance or 0)
        cards = tuple(card for card in job.larger_cards if card.memory - card.context >= need)
        return _on_the_next_card(replace(job, larger_cards=cards))
    return None


def _job_for(reason: RerunReason, job: Job, result: Result) -> Job | None:
    if reason is RerunReason.OUT_OF_MEMORY:
        is_wanted = job.explain_oom and job.backend.card is not None
        return _without_a_limit(job, result.finished_steps) if is_wanted else None
    if isinstance(job.workload, Script) and job.backend.capabilities.runs_kernels:
        return None  # it would write its real files twice
    if reason is RerunReason.SKIPPED_WORK_WAS_NEEDED and job.skip_unused_work:
        return replace(job, skip_unused_work=False)
    if reason is RerunReason.COLD_COMPILE:
        return job  # the cache is filled now, so this gives what every later run gives
    return None


def _without_a_limit(job: Job, finished_steps: int) -> Job:
    """On a null card that cannot be filled."""
    workload, memory = job.workload, job.backend.gpu_memory or 0
    if isinstance(workload, Script):
        workload = steps_to_settle(workload, finished_steps)
    larger = (card for card in gpu_profiles() if card.memory > memory)
    return replace(
        job,
        workload=workload,
        backend=on_null(job.backend, LARGEST_MEMORY),
        card=None,
        count_memory=True,
        time_steps=False,
        larger_cards=tuple(sorted(larger, key=lambda card: card.memory)),
    )


def steps_to_settle(script: Script, finished_steps: int) -> Script:
    """A little further than it came before it ran out of memory."""
    further = finished_steps + _STEPS_TO_SETTLE
    return replace(script, steps=min(script.steps or further, further))


def _on_the_next_card(job: Job) -> Job | None:
    """Only a run can tell: another card has other kernels, and may fragment."""
    for tried, card in enumerate(job.larger_cards, 1):
        with suppress(BackendUnavailableError):  # this torch has no kernels for it
            return replace(
                job,
                backend=select_backend(gpu=card.key),
                larger_cards=job.larger_cards[tried:],
                rerun_for=(*job.rerun_for, RerunReason.NEED_IS_KNOWN),
                attribute=False,
                snapshot=False,
                skip_unused_work=False,
            )
    return None


def after_rerun(earlier: Result, rerun: Job, later: Result) -> Result:
    """What is reported. A rerun replaces the result, unless it only explains an OOM."""
    if RerunReason.NEED_IS_KNOWN in rerun.rerun_for:
        fits = later.status == "ok"
        return replace(earlier, smallest_gpu=rerun.backend.gpu_name) if fits else earlier
    if RerunReason.OUT_OF_MEMORY not in rerun.rerun_for:
        return later
    if later.memory is None:
        return with_unknown_need(earlier, short_message(later.message))
    return replace(
        earlier,
        need=later.memory,
        workspace_allowance=later.workspace_allowance,
        largest_workspace=later.largest_workspace,
        observed=later.observed,
        caveats=later.caveats,
    )


def with_unknown_need(result: Result, reason: str) -> Result:
    note = Caveat(CaveatKind.NO_NEED, f"how much it needs is not known: {reason}")
    return replace(result, caveats=(*result.caveats, note))
