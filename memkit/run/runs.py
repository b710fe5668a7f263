"""One measurement of a Case, a function or a Command, from its first job to its Measurement."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from memkit.backends.selection import Backend
from memkit.catalog.gpus import LARGEST_MEMORY
from memkit.common.errors import check_count, check_timeout
from memkit.records.case import Case, with_input_size
from memkit.records.command import Command
from memkit.records.measurement import Measurement
from memkit.run.advice import advise, check_advisable
from memkit.run.extensions import (
    caveats_on_absent_extensions,
    caveats_on_stand_ins,
    with_needed_extensions,
)
from memkit.run.known_cases import with_known_traits
from memkit.run.launch.command import CommandLauncher
from memkit.run.launch.fork import ForkLauncher
from memkit.run.other_ranks import patience_for, probe_of, with_doubt_of_the_rest, with_other_ranks
from memkit.run.pickling import pickle_workload
from memkit.run.pool import INTERRUPTED, Launcher, Submission, shared_pool
from memkit.run.reruns import run_again, set_aside_caveat, with_reruns, with_room_for
from memkit.run.results import FilePath, check_snapshot, to_measurement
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
    steps: int | None = STEPS  # None is for the whole job of a Command
    timeout: float | None = TIMEOUT
    attribute: bool = True
    snapshot: FilePath | None = None
    explain_oom: bool = True
    sets_allowances_aside: bool = False
    likely_allowances: int = 0  # are set aside in the first run already, which saves a second
    advise: bool = False
    checks_other_ranks: bool = True
    tries_extensions: bool = True  # that a command has looked for, and done without
    is_timed: bool = True  # where kernels run; that takes a pass of its own
    keeps_files: bool = True  # for reading, what a command has written

    def __post_init__(self) -> None:
        check_count("warmup", self.warmup, least=0)
        if self.steps is not None:
            check_count("steps", self.steps)
        check_timeout(self.timeout)


class Run:
    """A first job in the pool, and then, on a thread, whatever follows from its result.

    A Script or a Loop has its own steps, and takes the rest from the schedule. With `say`, a
    command has the terminal, and further runs are announced.
    """

    def __init__(
        self,
        workload: Workload | Script | Loop,
        schedule: Schedule,
        assume_steps_alike: bool = False,
        say: Callable[[str], None] | None = None,
    ) -> None:
        """`assume_steps_alike` lets even a Hugging Face model that skips layers end early."""
        self._work, self._schedule = _as_work(workload, schedule), schedule
        self._assume_steps_alike, self._say = assume_steps_alike, say
        self._pool = shared_pool()
        self._launcher: Launcher | None = None
        self._outcome: Future[Result] = Future()
        self._is_interrupted = False
        self.jobs_run = 1
        self._probe: Future[Result] | None = None  # of the last rank

    @property
    def identity(self) -> Hashable:
        """Equal for runs of the same workload and schedule."""
        return getattr(self._work, "case", None) or self._work, self._schedule

    def start(self, backend: Backend) -> Self:
        schedule, can = self._schedule, backend.capabilities
        check_snapshot(schedule.snapshot, schedule.attribute and can.has_history)
        if schedule.advise:
            check_advisable(backend)
        job = Job(
            self._work,
            backend,
            schedule.timeout,
            attribute=schedule.attribute,
            snapshot=schedule.snapshot is not None,
            explain_oom=schedule.explain_oom,
            sets_allowances_aside=schedule.sets_allowances_aside or isinstance(self._work, Script),
            has_terminal=self._say is not None,
            import_path=tuple(sys.path),
        )
        self._is_timed_apart = False
        if job.command is None:  # a script's steps hold other work, and are not timed
            job, case = replace(job, skip_unused_work=True), job.loop.case
            is_a_lone_rank = case is not None and case.world_size > 1  # which sends nothing
            # Where kernels run, each step is timed, and what a process has loaded is in its RSS.
            if case and not can.runs_kernels:
                job = replace(
                    job, workload=with_known_traits(job.loop, case, self._assume_steps_alike)
                )
            elif can.runs_kernels and schedule.is_timed and not is_a_lone_rank:
                # What the first pass leaves on a card could fail the second.
                self._is_timed_apart = can.measures_vram
                job = replace(job, time_steps=not can.measures_vram)
        self.job, self._launcher = job, launcher_for(job)
        if isinstance(self._launcher, CommandLauncher) and not self._launcher.shares_files:
            self._launcher.on_world_size = self._start_probe
        first = with_room_for(job, schedule.likely_allowances)
        self._pool.submit(Submission(first, self._launcher)).add_done_callback(self._start_thread)
        return self

    @property
    def progress(self) -> Result | None:
        """A command's figures so far."""
        return self._launcher.progress() if isinstance(self._launcher, CommandLauncher) else None

    @property
    def is_done(self) -> bool:
        return self._outcome.done()

    @property
    def is_waiting(self) -> bool:
        return self._launcher is not None and self._pool.is_waiting(self._launcher)

    def hurry(self) -> None:
        """Puts it before all runs that have not started."""
        if self._launcher:
            self._pool.hurry(self._launcher)

    def cancel(self) -> None:
        """Returns once its processes are gone."""
        if self._launcher and not self.is_done:
            self._kill()
            wait([self._outcome], _KILL_SECONDS)

    def pass_on(self, number: signal.Signals) -> None:
        """The script decides what to do about it. A second Ctrl-C ends it."""
        is_second, self._is_interrupted = self._is_interrupted, True
        if self.is_waiting or (is_second and number == signal.SIGINT):
            self._kill()
        elif self._launcher:
            self._launcher.pass_on(number)

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> Result:
        """Calls `meanwhile` a few times a second."""
        while not wait([self._outcome], _WAIT_SECONDS).done:
            meanwhile()
        return self._outcome.result()

    def result(self, quiet: bool = False) -> Measurement:
        """Waits for it, and passes on what the workload printed."""
        try:
            result = self.wait()
        finally:
            self.cancel()
        if not quiet:
            with suppress(UnicodeError):
                sys.stderr.write(result.output)
        return to_measurement(self.job, result, self._schedule.snapshot)

    def _kill(self) -> None:
        assert self._launcher
        with self._pool.lock:
            self._is_interrupted = True
            self._pool.withdraw(self._launcher)

    def _start_thread(self, first: Future[Result]) -> None:
        def work() -> None:
            try:
                self._outcome.set_result(self._follow_up(first.result()))
            except Exception as error:  # or whoever waits would do so for ever
                self._outcome.set_exception(error)

        threading.Thread(target=work, name="memkit-run", daemon=True).start()

    def _follow_up(self, first: Result) -> Result:
        asked = self.job
        if self._schedule.likely_allowances and first.status == "ok":
            first = first.with_caveat(set_aside_caveat(self._schedule.likely_allowances))
        if self.job.command:
            self.job, first = with_needed_extensions(self.job, first, self._start_over)
        job, result = self._with_other_ranks(first)
        result = with_reruns(job, result, self._execute)
        if asked.command:
            caveats = [*caveats_on_stand_ins(job, asked.command.extensions)]
            if self._schedule.tries_extensions and self.job.is_sandboxed:
                result = replace(result, extensions=first.extensions)
                caveats += caveats_on_absent_extensions(job, result, self._execute)
            result = replace(result, caveats=(*caveats, *result.caveats))
        if job.command and result.status == "ok":
            result = with_doubt_of_the_rest(job, result)
        if result.status == "ok" and self._is_timed_apart:
            timing = replace(job, count_memory=False, time_steps=True, explain_oom=False)
            timed = run_again(timing, self._execute)
            both = replace(result, step_seconds=timed.step_seconds, peak_rss=timed.peak_rss)
            result = both if timed.status == "ok" else timed
        if self._schedule.advise and not self._is_interrupted:
            advice = advise(job, result, self._try_all)
            result = replace(result, advice=None if self._is_interrupted else advice)
        return replace(result, held_back=first.held_back)

    def _start_over(self, job: Job) -> Result:
        """With a stand-in for what the first run has failed without."""
        assert isinstance(self._launcher, CommandLauncher)
        if self._probe:
            self._launcher.end_running()
            self._probe.result()
        if self._say:
            self._say(f"running it again, with {_stand_ins_text(job)}")
        before, self.job, self._probe = self.job, job, None
        self._launcher.start_over()
        try:
            return self._execute(job, is_announced=False)
        finally:
            self.job = before

    def _start_probe(self, world_size: int) -> None:
        """Beside the first rank, as soon as it is plain that there are others."""
        assert self._launcher
        command, can = self.job.script.command, self.job.backend.capabilities
        is_wanted = self._schedule.checks_other_ranks and can.makes_values_up
        # Under a launcher, each rank has a memkit of its own.
        is_wanted = is_wanted and command.ranks is None and "LOCAL_RANK" not in os.environ
        with self._pool.lock:
            if is_wanted and self._probe is None and not self._is_interrupted:
                probe = Submission(probe_of(self.job, world_size), self._launcher)
                self._probe = self._pool.submit(probe, urgent=True)

    def _with_other_ranks(self, first: Result) -> tuple[Job, Result]:
        is_whole = first.status == "ok" and not first.was_cut_short
        if self.job.command and is_whole and (first.world_size or 1) > 1:
            self._start_probe(first.world_size or 1)
        if self._probe and isinstance(self._launcher, CommandLauncher):
            # Alone, the last rank may wait for ever for a file of the first one's.
            seconds = patience_for(first) if is_whole or first.status == "oom" else _WAIT_SECONDS
            while not wait([self._probe], seconds).done:
                self._launcher.end_running()
        probe = self._probe.result() if self._probe else None
        if probe is None or (first.status == "ok" and not is_whole) or (first.world_size or 1) < 2:
            return self.job, first
        if first.status not in ("ok", "oom"):
            return self.job, first
        return with_other_ranks(self.job, first, probe, self._execute)

    def _try_all(self, jobs: Sequence[Job]) -> list[Result]:
        assert self._launcher
        with ThreadPoolExecutor(
            1 if self._launcher.shares_files else len(jobs), "memkit"
        ) as threads:
            return list(threads.map(lambda job: run_again(job, self._execute), jobs))

    def _execute(self, job: Job, is_announced: bool = True) -> Result:
        assert self._launcher
        with self._pool.lock:
            if self._is_interrupted:
                return INTERRUPTED
            if self._say and is_announced:
                self._say(_announcement(job, self.job))
            self.jobs_run += 1
            result = self._pool.submit(Submission(job, self._launcher), urgent=True)
        return result.result()


def run_job(job: Job) -> Result:
    """With its reruns, for a job that no Schedule describes."""
    launcher = launcher_for(job)
    return run_again(job, lambda each: shared_pool().submit(Submission(each, launcher)).result())


def launcher_for(job: Job) -> Launcher:
    if WORKER_VARIABLE in os.environ:
        raise RuntimeError(
            "a measurement was started inside a worker; if your module does so on import, "
            "move the call under `if __name__ == '__main__':`"
        )
    return CommandLauncher(job) if job.command else ForkLauncher(job)


def _announcement(job: Job, first: Job) -> str:
    if job.changes:
        return f"trying {' and '.join(change.title for change in job.changes)}"
    if job.command and first.command and job.command.extensions != first.command.extensions:
        return f"trying it with {_stand_ins_text(job)}"
    if job.backend.gpu_memory == LARGEST_MEMORY:
        return "it does not fit; running it again on a null card without a limit"
    if job.command and job.script.is_plain:
        return "skipping may have made it fail; running it again with every step"
    if job.command and job.script.forced_calls:
        return f"running it again on a null {job.backend.gpu_name}, with calls that were skipped"
    if job.command and job.command != first.command and (ranks := job.command.ranks):
        return f"running it on a null {job.backend.gpu_name}, as ranks {', '.join(map(str, ranks))}"
    return f"running it again on a null {job.backend.gpu_name}"


def _stand_ins_text(job: Job) -> str:
    return f"a stand-in for {' and '.join(job.script.command.extensions)}"


def _as_work(workload: Workload | Script | Loop, schedule: Schedule) -> Script | Loop:
    if isinstance(workload, Script | Loop):
        return workload
    if schedule.steps is None:
        if not isinstance(workload, Command):
            raise ValueError(
                "steps=None runs a Command to its end; a step of your own needs a count"
            )
        return Script(workload, keeps_files=schedule.keeps_files)
    if isinstance(workload, Command):
        steps = schedule.warmup + schedule.steps
        return Script(workload, steps, schedule.warmup, keeps_files=schedule.keeps_files)
    _check_workload(workload)
    case = with_input_size(workload) if isinstance(workload, Case) else None
    return Loop(pickle_workload(workload), schedule.warmup, schedule.steps, case=case)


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
