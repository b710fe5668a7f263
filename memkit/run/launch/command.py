"""Starts a command as it was typed, and ends it. Its processes join by worker/bootstrap.py."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

import psutil

from memkit.backends.selection import Backend
from memkit.common.job_folder import JOB_VARIABLE, JobFolder, write_pickle
from memkit.common.processes import kill_tree
from memkit.records.caveats import Caveat
from memkit.records.command import Command
from memkit.run.launch.combining import Cause, Ended, combine, held_back_caveats, unstarted_result
from memkit.run.launch.command_line import command_line
from memkit.run.launch.environment import helper_variables
from memkit.run.launch.host_memory import HostMemory
from memkit.sandbox.caches import view_for
from memkit.sandbox.record import VIEW_VARIABLE, Protection, View, read_journal
from memkit.sandbox.settling import HeldBack, settle
from memkit.worker.protocol import (
    GRACE_SECONDS,
    Job,
    Result,
    Script,
)

if sys.platform == "linux":
    from memkit.sandbox import supervisor
    from memkit.sandbox.clearing import VIEW_FILE, remove_job_folder
else:
    from shutil import rmtree as remove_job_folder

_POLL_SECONDS = 0.02


class CommandLauncher:
    """The files of its first run stay out of the user's folders until `close`."""

    def __init__(self, job: Job) -> None:
        """Raises ValueError if the command cannot start."""
        self._job, self._inherited = job, dict(os.environ)
        command_line(job.script.command, job.backend, self._inherited)
        allowed_folders(job)
        self._first: Execution | None = None
        self._held_back: HeldBack | None = None
        self._running: list[Execution] = []
        self._is_killed = False

    @property
    def shares_files(self) -> bool:
        return self._held_back is not None or bool(self._job.script.command.allow_writes)

    def start(self, job: Job, on_result: Callable[[Result], None]) -> None:
        execution = Execution(job, self._inherited)
        self._first = self._first or execution
        work = threading.Thread(target=lambda: on_result(self._run(execution)), daemon=True)
        work.name = "memkit-command"
        work.start()

    def pass_on(self, number: signal.Signals) -> None:
        for execution in list(self._running):
            execution.pass_on(number)

    def kill(self) -> None:
        self._is_killed = True
        for execution in list(self._running):
            execution.kill()

    def close(self) -> list[Caveat]:
        if self._first is None:
            return []
        keeps_logs = self._job.script.keep_logs
        with self._first:
            held = self._held_back or self._first.settle(keeps_logs)
        return held_back_caveats(held, self._job.directory) if keeps_logs else []

    def _run(self, execution: Execution) -> Result:
        keeps_logs = self._job.script.keep_logs
        try:
            execution.start()
            self._running.append(execution)
            if self._is_killed:
                execution.kill()
            result = execution.wait()
            self._running.remove(execution)
            # Under an overlay a rerun finds the folder as the first run did. Without one it finds
            # that run's logs, and so has to leave its own.
            if execution is not self._first:
                with execution:
                    execution.settle(keeps_logs and self._held_back is not None)
            elif execution.protection is Protection.GUARD:
                self._held_back = execution.settle(keeps_logs)
            return result
        except Exception as error:  # or whoever waits would do so for ever
            execution.__exit__()
            return unstarted_result(error)


class Execution:
    """One run of a command."""

    def __init__(self, job: Job, inherited: Mapping[str, str]) -> None:
        self._job, self._inherited = job, inherited
        self._process: subprocess.Popen[bytes] | None = None
        self._clearer: subprocess.Popen[bytes] | None = None
        self._view: View | None = None
        self._was_killed = False
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._undo:
            if self._process is not None and self._process.poll() is None:
                self.kill()
                self._process.wait()
            self.settle(keep_logs=False)

    def start(self) -> None:
        job = self._job
        words, variables = command_line(job.script.command, job.backend, self._inherited)
        self.folder = JobFolder(Path(tempfile.mkdtemp(prefix="memkit-")).resolve())
        self._undo.callback(self._remove_folder)
        self._started = time.monotonic()
        write_pickle(self.folder.job, replace(job, started=time.time()))
        variables[JOB_VARIABLE] = str(self.folder.path)
        options: dict[str, Any] = {"cwd": self._job.directory}
        if not job.has_terminal:
            output: IO[bytes] = self._undo.enter_context(self.folder.output.open("ab"))
            options |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            options["start_new_session"] = True  # Ctrl-C goes to the caller, which decides
        if sys.platform == "linux":
            self._process = self._start_supervisor(words, variables, options)
        else:
            self._process = subprocess.Popen(words, env=variables, **options)

    def wait(self) -> Result:
        assert self._process is not None
        host = HostMemory() if self._job.backend.capabilities.plays_cards else None
        ending, refusal = Cause.EXITED, None
        results: list[Result] = []
        while ending is Cause.EXITED and self._process.poll() is None:
            time.sleep(_POLL_SECONDS)
            if len(self.folder.ended_processes()) != len(results):
                results = self.folder.read_results()
            if host and (reason := host.why_to_end(self._process.pid)):
                ending, refusal = Cause.REFUSED, Result("error", reason)
            else:
                ending = self._why_to_end(results)
        if ending is not Cause.EXITED:
            self.kill()
        code, results = self._process.wait(), self.folder.read_results()
        lost = len(self.folder.processes_with_a_device() - self.folder.ended_processes())
        if refusal is None and (refusal := self._why_it_could_not_run(results)):
            ending = Cause.REFUSED
        result = combine(self._job, Ended(ending, code, results, lost, refusal), self.folder)
        seconds = time.monotonic() - self._started
        return replace(result, seconds=seconds, output=self.folder.last_output())

    def pass_on(self, number: signal.Signals) -> None:
        """For a signal that the caller got. If the command got it too, it gets no second one."""
        if self._process is None:
            return
        if sys.platform == "linux":
            self._process.send_signal(supervisor.REQUESTS[number])
        elif number != signal.SIGINT:
            self._process.terminate()

    def kill(self) -> None:
        self._was_killed = True
        if self._process is None or self._process.poll() is not None:
            return
        if sys.platform == "linux":
            self._process.send_signal(supervisor.KILL_REQUEST)
        else:
            kill_tree(self._process.pid)

    @property
    def protection(self) -> Protection | None:
        entries = read_journal(self.folder.path) if self._view else []
        return next((entry for entry in entries if isinstance(entry, Protection)), None)

    def settle(self, keep_logs: bool) -> HeldBack:
        """Only the first call does anything."""
        view, self._view = self._view, None
        if view is None or sys.platform != "linux":
            return HeldBack()
        was_cut_short = self._was_killed or bool(self._process and self._process.returncode < 0)
        try:
            return settle(view, keep_logs, was_cut_short)
        finally:
            (self.folder.path / VIEW_FILE).unlink(missing_ok=True)

    def _why_to_end(self, results: list[Result]) -> Cause:
        timeout = self._job.timeout
        if timeout is not None and time.monotonic() - self._started > timeout + GRACE_SECONDS:
            return Cause.TIMED_OUT
        waiting = [result for result in results if result.ends_command]
        if any(result.status == "timeout" for result in waiting):
            return Cause.TIMED_OUT
        if not waiting:
            return Cause.EXITED
        done = {result.rank for result in results if result.used_device}
        for pid, rank in self.folder.ranks_by_process().items():
            if rank not in done and _is_running(pid) and waiting[0].pid != pid:
                return Cause.EXITED
        return Cause.STEPS_MADE

    def _why_it_could_not_run(self, results: list[Result]) -> Result | None:
        if self.folder.unstarted.exists():
            return Result("error", self.folder.unstarted.read_text())
        remote = self.folder.refused_program()
        if remote is None or any(result.used_device for result in results):
            return None
        return Result(
            "unsupported",
            f"the command starts its work through {remote}, "
            "which would run on other hosts, with real GPUs and real files; give memkit the "
            "command that the first node runs, with its number of nodes and a node rank of 0",
        )

    def _start_supervisor(
        self, words: list[str], variables: dict[str, str], options: dict[str, Any]
    ) -> subprocess.Popen[bytes]:
        assert sys.platform == "linux"
        if self._job.is_sandboxed:
            for folder in (
                allowed := allowed_folders(self._job)
            ):  # only one that exists can be left out of an overlay
                folder.mkdir(parents=True, exist_ok=True)
            self._view = view_for(self.folder.path, allowed, variables, self._job.directory)
            (self.folder.path / VIEW_FILE).write_bytes(pickle.dumps(self._view))
            variables[VIEW_VARIABLE] = str(self.folder.path)
        own = helper_variables(self._inherited)
        # A shell waits for the end of its input, which comes early only if the caller is killed.
        clearing = 'read _; exec "$0" -P -m memkit.sandbox.clearing "$1"'
        self._clearer = subprocess.Popen(
            ["/bin/sh", "-c", clearing, sys.executable, self.folder.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=self._job.directory,
            env=own,
            start_new_session=True,
        )
        assert self._clearer.stdin is not None
        lifeline = self._clearer.stdin.fileno()
        order = supervisor.Order(words, variables, self._view, os.getpid(), lifeline)
        write_pickle(self.folder.order, order)
        # It starts with these blocked, so that none can end it before it listens.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.HEARD)
        try:
            words = [sys.executable, "-P", "-m", supervisor.__name__, str(self.folder.path)]
            return subprocess.Popen(words, env=own, pass_fds=[lifeline], **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _remove_folder(self) -> None:
        with suppress(OSError):
            remove_job_folder(self.folder.path)
        if self._clearer is not None:
            self._clearer.kill()
            self._clearer.communicate()


def allowed_folders(job: Job) -> list[Path]:
    names = job.script.command.allow_writes
    folders = [Path(job.directory, os.path.expanduser(name)) for name in names]
    for name, folder in zip(names, folders, strict=True):
        if not name or (folder.exists() and not folder.is_dir()):
            raise ValueError(f"--allow-writes takes a folder, and {name!r} is none")
    return folders


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def describe_protection(backend: Backend) -> str:
    """What keeps a command from changing files here, as found by running one."""
    with Execution(Job(Script(Command(["/bin/sh", "-c", ":"])), backend), os.environ) as execution:
        execution.start()
        message, protection = execution.wait().message, execution.protection
        is_refused = protection is None or execution.folder.unstarted.exists()
    return (
        message or ""
        if is_refused or not protection
        else f"safe from a command on null: {protection.value}"
    )
