"""Makes a Measurement of a Result."""

import linecache
import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from memkit._version import __version__
from memkit.backends.installed import allocator_settings, installed_torch
from memkit.backends.null.toolchain import cudnn_version
from memkit.common.writing import (
    check_writable,
    write_atomically,
)
from memkit.records.attribution import Alive, AtOom, Attribution, Line
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Ending, Environment, HeldBack, Measurement, PeakStep
from memkit.sandbox.policy import NETWORK_VARIABLE
from memkit.timing.step_time import RANGE, borrowed_from, estimate
from memkit.worker.protocol import Job, Result

FilePath = str | os.PathLike[str]
# Outside torch's allocator. The least and the most in the public reports of docs/backends.md.
_NCCL_BUFFERS = (342 * 10**6, 3300 * 10**6)
_MOST_NAMED = 6
_PICKLE_START = b"\x80"


def check_snapshot(path: FilePath | None, attribute: bool) -> None:
    if path is not None:
        if not attribute:
            raise ValueError("a snapshot needs attribution, and so the cuda or the null backend")
        check_writable(Path(path), "a snapshot", _PICKLE_START)


def to_measurement(job: Job, result: Result, snapshot: FilePath | None = None) -> Measurement:
    """Also writes the snapshot, if one was asked for and made."""
    memory = result.memory or result.need
    peaks = tuple(rank.memory.peak_allocated for rank in result.ranks if rank.memory)
    measurement = Measurement(
        status=result.status,
        message=result.message,
        case=None if job.command else result.case or job.loop.case,
        built=result.built,
        coverage=result.coverage,
        peak_step=result.peak_step or _step_of(result.at_oom, result.rank),
        environment=_environment(job, result),
        peak_rss=result.peak_rss,
        step_seconds=result.step_seconds,
        worker_seconds=result.seconds,
        workspace_allowance=memory.other.workspace_allowance if memory else None,
        largest_workspace=memory.other.largest_workspace if memory else None,
        needed_allocated=result.need.peak_allocated if result.need else None,
        smallest_gpu=result.smallest_gpu,
        advice=result.advice,
        at_oom=_oom_with_code(result.at_oom) if result.at_oom else None,
        rank_peaks=peaks if len(peaks) > 1 and result.status == "ok" else None,
        observed=result.observed,
        metrics=result.metrics,
        held_back=result.held_back,
        caveats=(*result.caveats, *_held_back_caveats(job, result.held_back or HeldBack())),
    )
    if memory is None:
        return measurement
    if memory.snapshot and snapshot is not None:
        write_atomically(Path(snapshot), memory.snapshot)
    if memory.attribution is not None:
        attribution = _with_code(memory.attribution)
        measurement = replace(
            measurement,
            breakdown=attribution.peak.kinds,
            attribution=attribution,
            findings=memory.findings,
        )
    if result.memory is None:  # a run that did not fit has no peaks
        return measurement
    played = job.backend.profile  # where kernels run, steps are timed instead
    step = estimate(result.trace, played) if result.trace and played else None
    seconds = step.seconds if step else result.step_seconds_by_parts
    if played and played.rates and (seconds or result.job_seconds):
        measurement = replace(
            measurement, estimated_range=RANGE, kernels_measured_on=borrowed_from(played)
        )
    cards = {f"cuda:{use.card.partition('/')[2]}": use.allocated for use in result.cards}
    return replace(
        measurement,
        card_peaks=cards if len(cards) > 1 else None,
        peak_allocated=memory.peak_allocated,
        peak_reserved=memory.peak_reserved,
        steady_peak_allocated=memory.steady_peak_allocated,
        phase_peaks=memory.phase_peaks,
        peak_pinned=memory.other.peak_pinned,
        peak_managed=memory.other.peak_managed,
        peak_host_tensors=memory.other.peak_host_tensors,
        work=result.trace.total() if result.trace else None,
        estimated_step_seconds=seconds,
        step_bound=step.bound if step else None,
        estimated_job_seconds=_job_seconds(result),
    )


def estimated_seconds(job: Job, result: Result) -> float | None:
    """Of the whole job, or else of one step."""
    measured = to_measurement(job, result)
    return measured.estimated_job_seconds or measured.estimated_step_seconds


def _step_of(moment: AtOom | None, rank: int | None) -> PeakStep | None:
    if moment is None or moment.step is None or moment.phase is None:
        return None
    return PeakStep(number=moment.step, phase=moment.phase, rank=rank or 0, inputs=moment.inputs)


def _job_seconds(result: Result) -> float | None:
    """Of a job that was ended early, only if it is known how many such steps it has."""
    done = result.coverage
    if not result.job_seconds or done is None:
        return None
    if done.ended_by is Ending.ITSELF:
        return result.job_seconds
    return (
        result.job_seconds * done.total_steps / done.steps
        if done.total_steps and done.steps
        else None
    )


def _environment(job: Job, result: Result) -> Environment:
    backend, torch, warmup = job.backend, installed_torch(), job.workload.warmup
    if job.command:  # it may have made fewer steps than were asked for
        warmup = min(warmup, result.finished_steps)
        steps, world_size = result.finished_steps - warmup, result.world_size or 1
    else:
        steps, world_size = job.loop.steps, job.loop.case.world_size if job.loop.case else 1
    settings = result.allocator_settings
    return Environment(
        backend=backend.name,
        backend_reason=backend.reason,
        gpu=backend.gpu_name,
        gpu_memory=backend.gpu_memory,
        context_allowance=backend.card.context * result.contexts if backend.card else None,
        nccl_allowance=_NCCL_BUFFERS if backend.card and world_size > 1 else None,
        memkit=__version__,
        python=result.python or platform.python_version(),
        torch=torch.version,
        cuda=torch.cuda,
        cudnn=cudnn_version() if backend.card else None,
        libraries=result.versions or {},
        allocator_settings=allocator_settings() if settings is None else settings,
        warmup=warmup,
        steps=steps,
        world_size=world_size,
        start_method=result.start_method,
    )


def _with_code(attribution: Attribution) -> Attribution:
    """The text of a notebook's cells is known to this process alone."""
    steady = _filled(attribution.steady) if attribution.steady else None
    leaks = _filled_lines(attribution.leaks)
    training = _filled(attribution.training) if attribution.training else None
    return Attribution(_filled(attribution.peak), steady, attribution.timeline, leaks, training)


def _oom_with_code(moment: AtOom) -> AtOom:
    file, _, number = (moment.source or ":0").rpartition(":")
    code = moment.code or linecache.getline(file, int(number)).strip() or None
    return replace(moment, code=code, alive=_filled(moment.alive) if moment.alive else None)


def _filled(alive: Alive) -> Alive:
    return replace(alive, lines=_filled_lines(alive.lines), calls=_filled_lines(alive.calls))


def _filled_lines(lines: tuple[Line, ...]) -> tuple[Line, ...]:
    return tuple(
        replace(line, code=line.code or linecache.getline(line.file, line.number).strip())
        for line in lines
    )


def _held_back_caveats(job: Job, held: HeldBack) -> Iterator[Caveat]:
    if held.files and job.script.keeps_files:
        names = [
            name.removeprefix(os.path.join(job.directory, "")) for name in held.files[:_MOST_NAMED]
        ]
        more = f" and {held.file_count - len(names):,} more" if held.file_count > len(names) else ""
        kept = f" The small ones can be read in {held.folder}." if held.folder else ""
        message = (
            f"what the command wrote was held back: {', '.join(names)}{more}.{kept} "
            "--allow-writes DIR makes changes beneath DIR real"
        )
        yield Caveat(CaveatKind.HELD_BACK, message, count=held.file_count)
    for host in dict.fromkeys(each.host for each in held.requests):
        first, *others = (each for each in held.requests if each.host == host)
        count = first.count + sum(each.count for each in others)
        what = (
            first.request
            if count == 1
            else f"{count:,} requests, the first of them {first.request},"
        )
        fix = f"--allow-network {host}" if job.command else f"{NETWORK_VARIABLE}={host}"
        message = f"{what} did not reach {host}; with {fix} its requests are real"
        yield Caveat(CaveatKind.REFUSED_REQUEST, message, count=count)
