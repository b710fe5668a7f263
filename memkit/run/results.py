"""Makes a Measurement of a Result, and a Result of a process that left none."""

from __future__ import annotations

import linecache
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from memkit.backends.selection import Backend
from memkit.common.processes import describe_exit
from memkit.common.writing import (
    check_writable,
    full_disk_advice,
    is_disk_full,
    says_disk_is_full,
    write_atomically,
)
from memkit.records.attribution import Alive, AtOom, Attribution, Line
from memkit.records.case import Case
from memkit.records.measurement import Environment, Measurement
from memkit.records.work import StepTrace
from memkit.run.packages import with_package_versions
from memkit.timing.step_time import estimate_seconds
from memkit.worker.protocol import OUTPUT_FILE, Job, Result, Script, timeout_advice

FilePath = str | os.PathLike[str]
_PICKLE_START = b"\x80"
_KEPT_OUTPUT = 64 * 1024


def check_snapshot(path: FilePath | None, attribute: bool) -> None:
    if path is not None:
        if not attribute:
            raise ValueError("a snapshot needs attribution, and so the cuda or the null backend")
        check_writable(Path(path), "a snapshot", _PICKLE_START)


def to_measurement(
    result: Result,
    backend: Backend,
    environment: Environment,
    snapshot: FilePath | None,
    case: Case | None = None,
) -> Measurement:
    """Also writes the snapshot, if one was asked for and made."""
    environment = replace(environment, start_method=result.start_method)
    if result.allocator_settings is not None:
        environment = replace(environment, allocator_settings=result.allocator_settings)
    measurement = Measurement(
        status=result.status,
        message=result.message,
        case=case,
        environment=environment,
        peak_rss=result.peak_rss,
        step_seconds=result.step_seconds,
        worker_seconds=result.seconds,
        workspace_allowance=result.workspace_allowance,
        largest_workspace=result.largest_workspace,
        needed_allocated=result.need.peak_allocated if result.need else None,
        smallest_gpu=result.smallest_gpu,
        advice=result.advice,
        at_oom=_oom_with_code(result.at_oom) if result.at_oom else None,
        rank_peaks=result.rank_peaks,
        observed=result.observed,
        metrics=result.metrics,
        caveats=result.caveats,
    )
    if (memory := result.memory or result.need) is None:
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
        measurement = with_package_versions(measurement)
    if result.memory is None:  # a run that did not fit has no peaks
        return measurement
    return replace(
        measurement,
        peak_allocated=memory.peak_allocated,
        peak_reserved=memory.peak_reserved,
        steady_peak_allocated=memory.steady_peak_allocated,
        phase_peaks=memory.phase_peaks,
        peak_pinned=memory.peak_pinned,
        peak_managed=memory.peak_managed,
        peak_host_tensors=memory.peak_host_tensors,
        work=result.trace.total() if result.trace else None,
        estimated_step_seconds=_estimate(result.trace, backend),
    )


def _estimate(trace: StepTrace | None, backend: Backend) -> float | None:
    """Only for a card that is played. Where kernels run, steps are timed."""
    if trace is None or backend.card is None or backend.capabilities.runs_kernels:
        return None
    return estimate_seconds(trace, backend.card)


def missing_result(job: Job, folder: Path, exit_code: int, timed_out: bool) -> Result:
    """For a process that ended without writing one."""
    if timed_out and job.timeout is not None:
        return Result("timeout", f"no result after {job.timeout:g} s; {timeout_advice(job)}")
    if is_disk_full(folder):
        return _no_room()
    if isinstance(job.workload, Script):
        if exit_code == 0:  # a shell or a launcher has gone on without it
            return Result("crashed", "a process that used the GPU was killed, and left no figure")
        ending = describe_exit(exit_code)
        return Result("crashed", f"the script {ending} before it could be measured")
    return Result("crashed", f"the worker {describe_exit(exit_code)}")


def last_output(folder: Path) -> str:
    try:
        with (folder / OUTPUT_FILE).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _KEPT_OUTPUT))
            return file.read(_KEPT_OUTPUT).decode(errors="replace")
    except OSError:
        return ""


def unstarted_result(error: OSError) -> Result:
    if says_disk_is_full(error):
        return _no_room()
    return Result("error", f"no worker could be started: {error}")


def _no_room() -> Result:
    return Result("error", full_disk_advice(tempfile.gettempdir(), "TMPDIR"))


def _with_code(attribution: Attribution) -> Attribution:
    """The text of a notebook's cells is known to this process alone."""
    steady = _filled(attribution.steady) if attribution.steady else None
    leaks = _filled_lines(attribution.leaks)
    return replace(attribution, peak=_filled(attribution.peak), steady=steady, leaks=leaks)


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
