"""One measurement of a Case, a function or a Command, from its first job to its Measurement."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from memkit.backends.selection import Backend
from memkit.common.errors import BackendUnavailableError, check_count, check_timeout
from memkit.records.case import Case, with_input_size
from memkit.records.command import Command
from memkit.records.measurement import Measurement
from memkit.run.advice import advise, check_advisable
from memkit.run.known_cases import with_known_traits
from memkit.run.launch.environment import (
    describe_environment,
    describe_script_run,
    worker_variables,
)
from memkit.run.launch.fork import start_method
from memkit.run.pickling import pickle_workload
from memkit.run.pool import Submission, shared_pool
from memkit.run.reruns import after_rerun, next_job, with_unknown_need
from memkit.run.results import FilePath, check_snapshot, to_measurement
from memkit.run.scripts import ScriptRun
from memkit.worker.protocol import WORKER_VARIABLE, Job, Loop, Result, Script

if TYPE_CHECKING:
    import torch

Workload = Callable[["torch.device"], Callable[[], object]] | Case | Command

WARMUP, STEPS, TIMEOUT = 3, 10, 600.0
_WAIT_SECONDS = 0.25  # Windows cannot interrupt a wait, so it comes in slices
_KILL_SECONDS = 5


@dataclass(frozen=True)
class Schedule:
    warmup: int = WARMUP
    steps: int = STEPS
    timeout: float | None = TIMEOUT
    attribute: bool = True
    snapshot: FilePath | None = None
    explain_oom: bool = True
    advise: bool = False
    keep_logs: bool = True  # the new files of a command

    def __post_init__(self) -> None:
        check_count("warmup", self.warmup, least=0)
        check_count("steps", self.steps)
        check_timeout(self.timeout)


class Run:
    """A job that counts memory and, on a real GPU, one that times the steps."""

    def __init__(
        self, workload: Workload, schedule: Schedule, assume_steps_alike: bool = False
    ) -> None:
        """`assume_steps_alike` lets even a Hugging Face model that skips layers end early."""
        _check_workload(workload)
        self._case = with_input_size(workload) if isinstance(workload, Case) else None
        self._schedule, self._assume_steps_alike = schedule, assume_steps_alike
        self._work: Loop | Script
        if isinstance(workload, Command):
            self._work = Script(
                workload,
                schedule.warmup + schedule.steps,
                schedule.warmup,
                keep_logs=schedule.keep_logs,
            )
        else:
            self._work = Loop(pickle_workload(workload), schedule.warmup, schedule.steps)
        self._jobs: list[QueuedJob] = []

    @property
    def identity(self) -> Hashable:
        """Equal for runs of the same workload and schedule."""
        return self._case or self._work, self._schedule

    def start(self, backend: Backend) -> None:
        schedule, ranks = self._schedule, self._case.world_size if self._case else 1
        can = backend.capabilities
        check_snapshot(schedule.snapshot, schedule.attribute and can.has_history)
        if schedule.advise:
            check_advisable(backend)
        self._environment = describe_environment(backend, schedule.warmup, schedule.steps, ranks)
        work, is_script = self._work, isinstance(self._work, Script)
        # Where kernels run, every step is timed, and what a process has loaded shows in its RSS.
        if self._case is not None and isinstance(work, Loop) and not can.runs_kernels:
            work = with_known_traits(work, self._case, self._assume_steps_alike)
        counting = Job(
            work,
            backend,
            schedule.timeout,
            attribute=schedule.attribute,
            snapshot=schedule.snapshot is not None,
            skip_unused_work=not is_script,
            explain_oom=schedule.explain_oom,
            advise=schedule.advise,
            import_path=tuple(sys.path),
        )
        # A lone rank sends nothing, so its time is wrong. A script's steps hold other work.
        if not can.runs_kernels or ranks > 1 or is_script:
            jobs = [counting]
        elif can.measures_vram:  # what the first pass leaves on the card could fail the second
            jobs = [
                counting,
                replace(counting, count_memory=False, time_steps=True, explain_oom=False),
            ]
        else:
            jobs = [replace(counting, time_steps=True)]
        self._jobs = [QueuedJob(job) for job in jobs]

    @property
    def is_done(self) -> bool:
        if not self._jobs or (counted := self._jobs[0].result) is None:
            return False
        return counted.status != "ok" or all(job.result is not None for job in self._jobs)

    def hurry(self) -> None:
        """Puts it before all runs that have not started."""
        for job in reversed(self._jobs):
            job.hurry()

    def cancel(self) -> None:
        """Returns once its workers are gone."""
        for job in reversed(self._jobs):
            job.cancel()

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Calls `meanwhile` a few times a second."""
        for job in self._jobs:
            if job.wait(meanwhile).status != "ok":
                return

    def result(self, quiet: bool = False) -> Measurement:
        """Waits for the workers, and passes on what the workload printed."""
        result = self._jobs[0].wait()
        if result.status == "ok" and len(self._jobs) > 1:
            timed = self._jobs[1].wait()
            both = replace(result, step_seconds=timed.step_seconds, peak_rss=timed.peak_rss)
            result = both if timed.status == "ok" else timed
        self.cancel()
        if self._schedule.advise and isinstance(self._work, Loop):  # a command's run does so itself
            result = replace(result, advice=advise(self._jobs[0].job, result, _run_all))
        if not quiet:
            with suppress(UnicodeError):
                sys.stderr.write(result.output)
        if isinstance(self._work, Script):
            self._environment = describe_script_run(self._jobs[0].job, result)
        backend = self._jobs[0].job.backend
        return to_measurement(
            result, backend, self._environment, self._schedule.snapshot, self._case
        )


def _check_workload(workload: object) -> None:
    torch = sys.modules.get("torch")  # whoever has a model has imported it
    if torch is not None and isinstance(workload, torch.nn.Module):
        raise TypeError(
            "a model alone does not say what a step is. Build it in a function that returns one, "
            "and measure that:\n\n"
            "    def workload(device):\n"
            f"        model = {type(workload).__name__}(...).to(device)\n"
            "        return lambda: model(torch.randn(..., device=device)).sum().backward()"
        )
    if not callable(workload) and not isinstance(workload, Case | Command):
        raise TypeError(
            "a workload is a memkit.Case, a memkit.Command or a function `device -> step`, "
            f"not {workload!r}"
        )


def run_quietly(workload: Workload, schedule: Schedule, backend: Backend) -> Measurement:
    """Without passing on what the workload prints."""
    run = Run(workload, schedule)
    run.start(backend)
    try:
        return run.result(quiet=True)
    finally:
        run.cancel()


def _run_all(jobs: Sequence[Job]) -> list[Result]:
    queued = [QueuedJob(job) for job in jobs]
    try:
        return [each.wait() for each in queued]
    finally:
        for each in reversed(queued):
            each.cancel()


class QueuedJob:
    """A job in the pool, with its reruns. They run in the environment of its start."""

    def __init__(self, job: Job) -> None:
        if WORKER_VARIABLE in os.environ:
            raise RuntimeError(
                "a measurement was started inside a worker; if your module does so on import, "
                "move the call under `if __name__ == '__main__':`"
            )
        self.result: Result | None = None  # once it stands
        self._pool, self._done = shared_pool(), threading.Event()
        self._so_far: Result | None = None
        self._is_cancelled = False
        self.job, variables = job, worker_variables(job.backend)
        # A bad command or start method raises here, not in the pool.
        is_script = isinstance(job.workload, Script)
        script = ScriptRun(job, variables, has_terminal=False) if is_script else None
        start_method(variables)
        self._submission = Submission(job, variables, self._receive, script)
        self._pool.submit(self._submission)

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> Result:
        while not self._done.wait(_WAIT_SECONDS):
            meanwhile()
        assert self.result is not None
        return self.result

    def hurry(self) -> None:
        self._pool.hurry(self._submission)

    def cancel(self) -> None:
        with self._pool.lock:
            self._is_cancelled = True
            self._pool.withdraw(self._submission)
        if self._submission.kill is not None:
            self._done.wait(_KILL_SECONDS)

    def _receive(self, result: Result) -> None:
        """The pool's lock is held."""
        job = self._submission.job
        self._so_far = result if self._so_far is None else after_rerun(self._so_far, job, result)
        again = None
        try:
            if not self._is_cancelled and self._submission.script is None:  # that makes its own
                again = next_job(job, result)
        except BackendUnavailableError:
            self._so_far = with_unknown_need(self._so_far, "the null backend cannot run here")
        if again is not None:
            variables = self._submission.environment
            if not again.backend.is_same_kind(job.backend):
                variables = worker_variables(again.backend)
            self._submission = Submission(again, variables, self._receive)
            self._pool.submit(self._submission, urgent=True)
        else:
            self.result = self._so_far
            self._done.set()
