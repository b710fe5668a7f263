"""Starts a command as it was typed, and ends it. Its processes join by worker/bootstrap.py."""

from __future__ import annotations

import os
import shutil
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
from typing import IO, Any, cast

import psutil

from memkit.backends.extensions import wait_for_builds
from memkit.backends.selection import Backend
from memkit.common.job_folder import JOB_VARIABLE, JobFolder, write_pickle
from memkit.common.processes import kill_tree
from memkit.common.words import printable, say
from memkit.common.writing import is_disk_full
from memkit.integrations import Holds, offer_of
from memkit.records.command import ANY_HOST, Command
from memkit.records.measurement import Ending, HeldBack, headline
from memkit.run.launch.combining import (
    Cause,
    Ended,
    combine,
    no_room,
    unstarted_result,
)
from memkit.run.launch.command_line import command_line
from memkit.run.launch.environment import helper_variables
from memkit.run.launch.host_memory import HostMemory
from memkit.sandbox import holding_back
from memkit.sandbox.policy import (
    SANDBOX_VARIABLE,
    Policy,
    Protection,
    allowed_hosts,
    cache_folders,
    read_journal,
)
from memkit.worker.protocol import (
    GRACE_SECONDS,
    Job,
    Result,
    Script,
)

if sys.platform == "linux":
    from memkit.sandbox import supervisor

_POLL_SECONDS = 0.02
# As a process ends, and as a shell reports that.
_ENDINGS_BY_SIGNAL = [code for n in (signal.SIGINT, signal.SIGTERM) for code in (-n, 128 + n)]


class CommandLauncher:
    def __init__(self, job: Job) -> None:
        """Raises ValueError if the command cannot start."""
        self._inherited, command = dict(os.environ), job.script.command
        command_line(command, job.backend, self._inherited)
        hosts, allowed = allowed_hosts(command.allow_network, self._inherited), allowed_folders(job)
        is_open = Path("/") in allowed and ANY_HOST in hosts
        if job.is_sandboxed and sys.platform != "linux" and not is_open:
            raise ValueError(
                "a run that memkit cuts short or repeats needs its sandbox, which needs Linux; to "
                "let it write for real, pass --allow-writes / --allow-network all"
            )
        self.shares_files = bool(allowed)
        self._running: list[Execution] = []
        self._is_killed = self._has_started = False
        self.on_world_size: Callable[[int], None] = lambda size: None  # if another may run too

    def start(self, job: Job, on_result: Callable[[Result], None]) -> None:
        keeps_files, self._has_started = job.script.keeps_files and not self._has_started, True
        execution = Execution(job, self._inherited, keeps_files)
        execution.on_world_size = self.on_world_size
        self._running.append(execution)
        if self._is_killed:
            execution.kill()

        def work() -> None:
            try:
                result = execution.run()
            except Exception as error:  # or whoever waits would do so for ever
                result = unstarted_result(error)
            self._running.remove(execution)
            self.shares_files |= execution.protection is Protection.GUARD
            on_result(result)

        threading.Thread(target=work, name="memkit-command", daemon=True).start()

    def start_over(self) -> None:
        """The next run takes the place of the first."""
        self._has_started = False

    def progress(self) -> Result | None:
        """The figures so far of the run that started first."""
        with suppress(AttributeError, IndexError, OSError):  # it is starting, or has just ended
            return max(self._running[0].folder.read_progress(), key=_steps_made, default=None)
        return None

    def pass_on(self, number: signal.Signals) -> None:
        for execution in list(self._running):
            execution.pass_on(number)

    def kill(self) -> None:
        self._is_killed = True
        self.end_running()

    def end_running(self) -> None:
        for execution in list(self._running):
            execution.kill()


class Execution:
    """One run of a command."""

    def __init__(self, job: Job, inherited: Mapping[str, str], keeps_files: bool = False) -> None:
        self._job, self._inherited, self._keeps_files = job, inherited, keeps_files
        self._process: subprocess.Popen[bytes] | None = None
        self._was_killed = self._was_signalled = False
        self.on_world_size: Callable[[int], None] = lambda size: None
        self.protection: Protection | None = None
        self._journal: Path | None = None

    def run(self) -> Result:
        """Nothing of it is left afterwards, whatever happens."""
        self._held_back: HeldBack | None = None
        with ExitStack() as self._undo:
            self._start()
            result = self._wait()
        return replace(result, held_back=self._held_back)

    def _start(self) -> None:
        job = self._job
        words, variables = command_line(job.script.command, job.backend, self._inherited)
        if job.timeout is not None:
            wait_for_builds()
        self.folder = JobFolder(Path(tempfile.mkdtemp(prefix="memkit-")).resolve())
        self._undo.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
        self._started = time.monotonic()
        write_pickle(self.folder.job, replace(job, started=time.time()))
        if job.backend.capabilities.makes_values_up:
            write_pickle(self.folder.offer, offer_of(job.script.command.extensions))
        variables[JOB_VARIABLE] = str(self.folder.path)
        options: dict[str, Any] = {"cwd": job.directory}
        if not job.has_terminal:
            output: IO[bytes] = self._undo.enter_context(self.folder.output.open("ab"))
            options |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            options["start_new_session"] = True  # Ctrl-C goes to the caller, which decides
        if sys.platform == "linux":
            self._process = self._start_supervisor(words, variables, options)
        else:
            self._process = subprocess.Popen(words, env=variables, **options)
        self._undo.callback(self._process.wait)
        self._undo.callback(self.kill)
        if self._was_killed:
            self.kill()

    def _start_supervisor(
        self, words: list[str], variables: dict[str, str], options: dict[str, Any]
    ) -> subprocess.Popen[bytes]:
        assert sys.platform == "linux"
        own, python = helper_variables(self._inherited), [sys.executable, "-P", "-m"]
        # A shell waits for the end of its input, which comes early only if the caller is killed.
        clearing = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", *python, holding_back.__name__]
        quiet = dict.fromkeys(("stdout", "stderr"), cast(Any, subprocess.DEVNULL))
        clearer = subprocess.Popen(
            [*clearing, str(self.folder.path)],
            stdin=subprocess.PIPE,
            env=own,
            start_new_session=True,
            **quiet,
        )
        self._undo.callback(clearer.communicate)
        self._undo.callback(clearer.kill)
        policy = self._make_policy(variables) if self._job.is_sandboxed else None
        assert clearer.stdin is not None
        lifeline, is_on_null = (
            clearer.stdin.fileno(),
            self._job.backend.capabilities.makes_values_up,
        )
        order = supervisor.Order(words, variables, policy, is_on_null, os.getpid(), lifeline)
        write_pickle(self.folder.order, order)
        # It starts with these blocked, so that none can end it before it listens.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.HEARD)
        try:
            words = [*python, supervisor.__name__, str(self.folder.path)]
            return subprocess.Popen(words, env=own, pass_fds=[lifeline], **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _make_policy(self, variables: dict[str, str]) -> Policy:
        job, command = self._job, self._job.script.command
        for sentence in holding_back.clear_killed_runs():
            say(printable(sentence))
        for folder in (allowed := allowed_folders(job)):
            folder.mkdir(parents=True, exist_ok=True)  # only one that exists can be left out
        journal, lock = holding_back.new_journal()
        self._undo.callback(Path(lock.lock_file).unlink, missing_ok=True)
        self._undo.callback(lock.release)
        policy = Policy(
            self.folder.path,
            journal,
            allowed_hosts(command.allow_network, self._inherited),
            (
                *allowed,
                *cache_folders(Holds.KERNELS, variables, job.directory),
                journal.parent.resolve(),
            ),
            tuple(cache_folders(Holds.DOWNLOADS, variables, job.directory)),
        )
        self._journal = journal
        self._undo.callback(self._hold_back, journal)
        policy.note(policy)
        variables[SANDBOX_VARIABLE] = str(self.folder.path)
        return policy

    def _protection(self) -> Protection | None:
        entries = read_journal(self._journal) if self._journal else ()
        return next((entry for entry in entries if isinstance(entry, Protection)), None)

    def _hold_back(self, journal: Path) -> None:
        self.protection = self._protection()
        self._held_back = holding_back.hold_back(journal, self._keeps_files)

    def _wait(self) -> Result:
        assert self._process is not None
        host = HostMemory() if self._job.backend.capabilities.plays_cards else None
        ending, refusal = Cause.EXITED, None
        results: list[Result] = []
        has_told = False
        while ending is Cause.EXITED and self._process.poll() is None:
            time.sleep(_POLL_SECONDS)
            if len(self.folder.ended_processes()) != len(results):
                results = self.folder.read_results()
            if host and not has_told and (size := self.folder.world_size()) > 1:
                has_told = True
                if self._protection() is not Protection.GUARD:  # else two runs would meet in files
                    self.on_world_size(size)
            if host and (reason := host.why_to_end(self._process.pid)):
                ending, refusal = Cause.REFUSED, Result("error", reason)
            else:
                ending = self._why_to_end(results)
        if ending is not Cause.EXITED:
            self.kill()
        code, results = self._process.wait(), self.folder.read_results()
        lost = len(self.folder.processes_with_a_device() - self.folder.ended_processes())
        if ending is Cause.EXITED and (self._was_signalled or code in _ENDINGS_BY_SIGNAL):
            ending = Cause.SIGNALLED
        if refusal is None and (refusal := self._why_it_could_not_run(results)):
            ending = Cause.REFUSED
        ended = Ended(ending, code, results, lost, refusal, self.folder.read_progress())
        result = combine(self._job, ended, self.folder)
        seconds = time.monotonic() - self._started
        extensions = tuple(self.folder.extensions())
        return replace(
            result, seconds=seconds, output=self.folder.last_output(), extensions=extensions
        )

    def pass_on(self, number: signal.Signals) -> None:
        """For a signal that the caller got. If the command got it too, it gets no second one."""
        if self._process is None:
            return
        self._was_signalled = True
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
        is_late = any(r.coverage and r.coverage.ended_by is Ending.TIMEOUT for r in waiting)
        return Cause.TIMED_OUT if is_late else Cause.STEPS_MADE

    def _why_it_could_not_run(self, results: list[Result]) -> Result | None:
        is_supervised = (
            sys.platform != "linux" or self.folder.supervised.exists() or self._was_killed
        )
        if reason := self.folder.refusal() or (
            not is_supervised and _supervisors_failure(self.folder)
        ):
            return no_room() if is_disk_full(self.folder.path) else Result("error", reason)
        remote = self.folder.refused_program()
        if remote is None or any(result.used_device for result in results):
            return None
        return Result(
            "unsupported",
            f"the command starts its work through {remote}, "
            "which would run on other hosts, with real GPUs and real files; give memkit the "
            "command that the first node runs, with its number of nodes and a node rank of 0",
        )


def allowed_folders(job: Job) -> list[Path]:
    names = job.script.command.allow_writes
    folders = [Path(job.directory, os.path.expanduser(name)) for name in names]
    for name, folder in zip(names, folders, strict=True):
        if not name or (folder.exists() and not folder.is_dir()):
            raise ValueError(f"--allow-writes takes a folder, and {name!r} is none")
    return [folder.resolve() for folder in folders]


def _steps_made(result: Result) -> int:
    return result.finished_steps


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def _supervisors_failure(folder: JobFolder) -> str:
    return (
        "memkit itself failed before it started the command; please report "
        f"this\n{folder.last_output()}"
    )


def _run_nothing(backend: Backend) -> tuple[Execution, Result]:
    execution = Execution(Job(Script(Command(["/bin/sh", "-c", ":"])), backend), os.environ)
    return execution, execution.run()


def runs_share_files(command: Command, backend: Backend) -> bool:
    """Then two of them must not run at once."""
    return bool(command.allow_writes) or _run_nothing(backend)[0].protection is Protection.GUARD


def describe_protection(backend: Backend) -> str:
    """What keeps a command from changing anything here, as found by running one."""
    execution, result = _run_nothing(backend)
    if execution.protection is None or result.status == "error":
        return headline(result.message)
    return f"a command's requests are guarded, and {execution.protection.value}"
