"""Measures a command: starts it as it was typed, with its reruns, and gathers what it found.

Each of its processes joins by itself (worker/join.py).
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from memkit.backends.selection import Backend
from memkit.common.errors import BackendUnavailableError
from memkit.records.command import Command
from memkit.run.advice import advise
from memkit.run.launch.combining import exit_status, held_back_caveats, results_by_rank, worst_of
from memkit.run.launch.command import Execution, allowed_folders
from memkit.run.launch.command_line import command_line
from memkit.run.launch.environment import worker_variables
from memkit.run.reruns import after_rerun, next_job, with_unknown_need
from memkit.run.results import unstarted_result
from memkit.sandbox.record import Protection
from memkit.worker.protocol import Job, RerunReason, Result, Script


@dataclass(frozen=True)
class Outcome:
    exit_status: int
    worst: Result
    ranks: list[Result]  # those that ran, in their order


class ScriptRun:
    """`kill` and `pass_on` may be called from another thread, or from a signal's handler."""

    def __init__(self, job: Job, variables: Mapping[str, str], has_terminal: bool) -> None:
        """Raises ValueError if the command cannot start."""
        assert isinstance(job.workload, Script)
        self._job, self._command, self._has_terminal = job, job.workload.command, has_terminal
        self._line = command_line(self._command, job.backend, variables)
        allowed_folders(job)
        self._keeps_logs = job.workload.keep_logs
        self._running: list[Execution] = []
        self._keeps_rerun_logs = False
        self._is_interrupted = self._is_killed = False

    def run(self, announce: Callable[[Sequence[Job]], None] = lambda _: None) -> Outcome:
        """`announce` is told of further runs, before they start."""
        started = time.monotonic()
        with Execution(self._job, self._line, self._has_terminal) as first:
            status, ranks = self._execute(first, self._job)
            worst = worst_of(ranks)
            # Under an overlay a rerun finds the folder as the first run did. Without one it
            # finds that run's logs, and so has to leave its own.
            is_guarded = first.protection is Protection.GUARD
            self._keeps_rerun_logs = is_guarded and self._keeps_logs
            held = first.settle(self._keeps_logs) if is_guarded else None
            place, worst = ranks.index(worst), self._with_reruns(self._job, worst, announce)
            if self._job.advise and not self._is_interrupted:
                advice = advise(self._job, worst, partial(self._try_all, announce))
                worst = replace(worst, advice=None if self._is_interrupted else advice)
            held = held or first.settle(self._keeps_logs)
            output = "" if self._has_terminal else first.output()
        ranks[place] = worst
        peaks = tuple(each.memory.peak_allocated for each in ranks if each.memory)
        on_files = held_back_caveats(held, self._job.directory) if self._keeps_logs else ()
        worst = replace(
            worst,
            caveats=(*worst.caveats, *on_files),
            rerun_reasons=(),
            rank_peaks=peaks if len(peaks) > 1 and worst.status == "ok" else None,
            world_size=max(len(ranks), worst.world_size or self._command.world_size or 1),
            seconds=time.monotonic() - started,
            start_method="script",
            output=output,
        )
        return Outcome(status, worst, ranks)

    def run_in_background(self, on_result: Callable[[Result], None]) -> None:
        def work() -> None:
            try:
                result = self.run().worst
            except Exception as error:  # or whoever waits would do so for ever
                result = Result("error", f"the command could not be measured: {error!r}")
            on_result(result)

        threading.Thread(target=work, name="memkit-command", daemon=True).start()

    def pass_on(self, number: signal.Signals) -> None:
        """The script decides what to do about it. A second Ctrl-C ends it."""
        is_second, self._is_interrupted = self._is_interrupted, True
        if not self._running or (is_second and number == signal.SIGINT):
            return self.kill()
        for execution in list(self._running):
            execution.pass_on(number)

    def kill(self) -> None:
        self._is_interrupted = self._is_killed = True
        for execution in list(self._running):
            execution.kill()

    def _execute(self, execution: Execution, job: Job) -> tuple[int, list[Result]]:
        try:
            execution.start()
        except OSError as error:
            return 1, [unstarted_result(error)]
        self._running.append(execution)
        if self._is_killed:
            execution.kill()
        ended = execution.wait()
        self._running.remove(execution)
        return exit_status(ended), results_by_rank(job, ended, execution.folder)

    def _rerun(self, job: Job) -> Result:
        """Silently."""
        if self._is_interrupted:
            return Result("error", "it was interrupted")
        line = self._line
        if not job.backend.is_same_kind(self._job.backend):
            line = command_line(self._command, job.backend, worker_variables(job.backend))
        with Execution(job, line, has_terminal=False) as execution:
            result = worst_of(self._execute(execution, job)[1])
            execution.settle(self._keeps_rerun_logs)
        return result

    def _with_reruns(
        self, job: Job, result: Result, announce: Callable[[Sequence[Job]], None]
    ) -> Result:
        latest = result
        while not self._is_interrupted:
            try:
                again = next_job(job, latest, may_repeat=not self._has_terminal)
            except BackendUnavailableError:
                return with_unknown_need(result, "the null backend cannot run here")
            if again is None:
                break
            announce([again])
            job, latest = again, self._rerun(again)
            result = after_rerun(result, job, latest)
        return result

    def _try_all(
        self, announce: Callable[[Sequence[Job]], None], jobs: Sequence[Job]
    ) -> list[Result]:
        announce(jobs)
        # Side by side only if each has a view of its own.
        is_shared = self._keeps_rerun_logs or self._command.allow_writes
        with ThreadPoolExecutor(1 if is_shared else jobs[0].backend.parallel_workers()) as pool:
            return list(pool.map(self._try, jobs))

    def _try(self, job: Job) -> Result:
        result = self._rerun(job)
        is_cold = RerunReason.COLD_COMPILE in result.rerun_reasons
        return self._rerun(job) if is_cold else result


def describe_protection(backend: Backend) -> str:
    """What keeps a command from changing files here, as found by running one."""
    job = Job(Script(command := Command(["/bin/sh", "-c", ":"])), backend)
    line = command_line(command, backend, worker_variables(backend))
    with Execution(job, line, has_terminal=False) as execution:
        execution.start()
        if refusal := execution.wait().refusal:
            return refusal.message or ""
        assert execution.protection is not None
        return f"safe from a command on null: {execution.protection.value}"
