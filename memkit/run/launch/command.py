"""One run of a command: its folder and its view, its processes, and when they are ended."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import IO, Any, Self

import psutil

from memkit.common.processes import kill_tree
from memkit.run.launch.command_line import CommandLine
from memkit.run.launch.environment import STARTUP_FOLDER
from memkit.run.launch.host_memory import HostMemory
from memkit.run.results import last_output
from memkit.sandbox.caches import view_for
from memkit.sandbox.record import VIEW_VARIABLE, Protection, View, read_journal
from memkit.sandbox.settling import HeldBack, settle
from memkit.worker.names import JOB_VARIABLE, RANK_PREFIX
from memkit.worker.protocol import (
    GRACE_SECONDS,
    OUTPUT_FILE,
    STARTED_PREFIX,
    Job,
    Result,
    Script,
    read_results,
    write_job,
)

if sys.platform == "linux":
    from memkit.sandbox import supervisor as keeper
    from memkit.sandbox.clearing import VIEW_FILE, remove_job_folder
else:
    from shutil import rmtree as remove_job_folder

_POLL_SECONDS = 0.02
_REMOTE_PREFIX = "remote-"  # and a program's name, as csrc/files.c writes it


class Ending(Enum):
    EXITED = auto()
    STEPS_MADE = auto()
    TIMED_OUT = auto()
    REFUSED = auto()  # by memkit, which says why


@dataclass(frozen=True)
class Ended:
    ending: Ending
    exit_code: int  # negative for a signal
    results: list[Result]
    lost: int  # processes that started their device, and left no result
    refusal: Result | None = None


class Execution:
    """Its files stay out of the user's folders until `settle`."""

    def __init__(self, job: Job, line: CommandLine, has_terminal: bool) -> None:
        assert isinstance(job.workload, Script)
        self._job, self._line, self._has_terminal = job, line, has_terminal
        self._allowed = allowed_folders(job)
        self._process: subprocess.Popen[bytes] | None = None
        self._clearer: subprocess.Popen[bytes] | None = None
        self._folder: Path | None = None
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

    @property
    def folder(self) -> Path:
        assert self._folder is not None
        return self._folder

    def output(self) -> str:
        """The end of what it printed, if it had no terminal."""
        return last_output(self._folder) if self._folder else ""

    def start(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="memkit-")).resolve()
        self._undo.callback(self._remove_folder)
        self._started = time.monotonic()
        write_job(self.folder, replace(self._job, started=time.time()))
        variables = {**self._line.variables, JOB_VARIABLE: str(self.folder)}
        options: dict[str, Any] = {"cwd": self._job.directory}
        if not self._has_terminal:
            output: IO[bytes] = self._undo.enter_context((self.folder / OUTPUT_FILE).open("ab"))
            options |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            options["start_new_session"] = True  # Ctrl-C goes to the caller, which decides
        if sys.platform == "linux":
            self._process = self._start_keeper(variables, options)
        else:
            self._process = subprocess.Popen(self._line.words, env=variables, **options)

    def wait(self) -> Ended:
        assert self._process is not None
        host = None if self._job.backend.capabilities.runs_kernels else HostMemory()
        ending, refusal = Ending.EXITED, None
        results: list[Result] = []
        while ending is Ending.EXITED and self._process.poll() is None:
            time.sleep(_POLL_SECONDS)
            if len(list(self.folder.glob("result-*"))) != len(results):
                results = read_results(self.folder)
            if host and (reason := host.why_to_end(self._process.pid)):
                ending, refusal = Ending.REFUSED, Result("error", reason)
            else:
                ending = self._why_to_end(results)
        if ending is not Ending.EXITED:
            self.kill()
        code, results = self._process.wait(), read_results(self.folder)
        started = {file.name for file in self.folder.glob(f"{STARTED_PREFIX}*")}
        lost = len(started - {f"{STARTED_PREFIX}{result.pid}" for result in results})
        if refusal is None and (refusal := self._why_it_could_not_run(results)):
            ending = Ending.REFUSED
        return Ended(ending, code, results, lost, refusal)

    def pass_on(self, number: signal.Signals) -> None:
        """For a signal that the caller got. If the command got it too, it gets no second one."""
        if self._process is None:
            return
        if sys.platform == "linux":
            self._process.send_signal(keeper.REQUESTS[number])
        elif number != signal.SIGINT:
            self._process.terminate()

    def kill(self) -> None:
        self._was_killed = True
        if self._process is None or self._process.poll() is not None:
            return
        if sys.platform == "linux":
            self._process.send_signal(keeper.KILL_REQUEST)
        else:
            kill_tree(self._process.pid)

    @property
    def protection(self) -> Protection | None:
        entries = read_journal(self.folder) if self._view else []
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
            (self.folder / VIEW_FILE).unlink(missing_ok=True)

    def _why_to_end(self, results: list[Result]) -> Ending:
        timeout = self._job.timeout
        if timeout is not None and time.monotonic() - self._started > timeout + GRACE_SECONDS:
            return Ending.TIMED_OUT
        waiting = [result for result in results if result.ends_command]
        if any(result.status == "timeout" for result in waiting):
            return Ending.TIMED_OUT
        if not waiting:
            return Ending.EXITED
        done = {str(result.rank) for result in results if result.used_device}
        for file in self.folder.glob(f"{RANK_PREFIX}*"):
            _, rank, pid = file.name.split("-")
            if rank not in done and _is_running(int(pid)) and waiting[0].pid != int(pid):
                return Ending.EXITED
        return Ending.STEPS_MADE

    def _why_it_could_not_run(self, results: list[Result]) -> Result | None:
        if sys.platform == "linux" and (self.folder / keeper.UNSTARTED_FILE).exists():
            return Result("error", (self.folder / keeper.UNSTARTED_FILE).read_text())
        remote = next(self.folder.glob(f"{_REMOTE_PREFIX}*"), None)
        if remote is None or any(result.used_device for result in results):
            return None
        return Result(
            "unsupported",
            f"the command starts its work through {remote.name.removeprefix(_REMOTE_PREFIX)}, "
            "which would run on other hosts, with real GPUs and real files; give memkit the "
            "command that the first node runs, with its number of nodes and a node rank of 0",
        )

    def _start_keeper(
        self, variables: dict[str, str], options: dict[str, Any]
    ) -> subprocess.Popen[bytes]:
        assert sys.platform == "linux"
        if not self._job.backend.capabilities.runs_kernels:
            for folder in self._allowed:  # only one that exists can be left out of an overlay
                folder.mkdir(parents=True, exist_ok=True)
            self._view = view_for(self.folder, self._allowed, variables, self._job.directory)
            (self.folder / VIEW_FILE).write_bytes(pickle.dumps(self._view))
            variables[VIEW_VARIABLE] = str(self.folder)
        # memkit's own helpers take no part in the job.
        own = {name: value for name, value in os.environ.items() if name != JOB_VARIABLE}
        own["PYTHONPATH"] = str(STARTUP_FOLDER)
        # A shell waits for the end of its input, which comes early only if the caller is killed.
        clearing = 'read _; exec "$0" -P -m memkit.sandbox.clearing "$1"'
        self._clearer = subprocess.Popen(
            ["/bin/sh", "-c", clearing, sys.executable, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=self._job.directory,
            env=own,
            start_new_session=True,
        )
        assert self._clearer.stdin is not None
        lifeline = self._clearer.stdin.fileno()
        order = keeper.Order(self._line.words, variables, self._view, os.getpid(), lifeline)
        (self.folder / keeper.ORDER_FILE).write_bytes(pickle.dumps(order))
        # It starts with these blocked, so that none can end it before it listens.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, keeper.HEARD)
        try:
            words = [sys.executable, "-P", "-m", keeper.__name__, str(self.folder)]
            return subprocess.Popen(words, env=own, pass_fds=[lifeline], **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _remove_folder(self) -> None:
        with suppress(OSError):
            remove_job_folder(self.folder)
        if self._clearer is not None:
            self._clearer.kill()
            self._clearer.communicate()


def allowed_folders(job: Job) -> list[Path]:
    assert isinstance(job.workload, Script)
    names = job.workload.command.allow_writes
    folders = [Path(job.directory, os.path.expanduser(name)) for name in names]
    for name, folder in zip(names, folders, strict=True):
        if not name or (folder.exists() and not folder.is_dir()):
            raise ValueError(f"--allow-writes takes a folder, and {name!r} is none")
    return folders


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
