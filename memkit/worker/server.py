"""Starts workers, and ends them. It imports torch once, so that a forked worker need not.

    python -m memkit.worker.server BACKEND METHOD FOLDER PARENT

Its input has a line for each request, "run NAME" or "kill NAME", where NAME is a job's folder
within FOLDER. Its output has a line for each Report. When its input closes or its parent goes, it
kills every worker.
"""

from __future__ import annotations

import gc
import inspect
import math
import os
import pkgutil
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from memkit.common.collector import collector_paused
from memkit.common.job_folder import JobFolder, read_pickle
from memkit.common.processes import detach_from_siblings, kill_group, kill_tree
from memkit.compat import patches
from memkit.worker.protocol import GRACE_SECONDS, Job
from memkit.worker.reports import Ended, Report, Started, encode_report

if TYPE_CHECKING:
    from memkit.backends.devices import Device

_PARENT_CHECK_SECONDS = 0.5
_LONGEST_NAME = 64


@dataclass
class Worker:
    pid: int
    started: float
    deadline: float
    timed_out: bool = False


@dataclass
class Fork:
    """On its line it is told its job, and says that it is done."""

    pid: int
    line: socket.socket

    def wait(self) -> int:
        """The kernel takes as long to take a fork apart as a small job does to run."""
        endings: queue.SimpleQueue[int] = queue.SimpleQueue()

        def listen() -> None:
            with self.line, suppress(OSError):
                if self.line.recv(1):
                    endings.put(0)

        for watch in (listen, lambda: endings.put(_wait(self.pid))):
            threading.Thread(target=watch, daemon=True).start()
        return endings.get()


class Server:
    def __init__(self, backend: str, may_fork: bool, root: Path, parent: int) -> None:
        self._root, self._parent = root, psutil.Process(parent)
        self._duties: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._workers: dict[str, Worker] = {}
        self._preloaded: set[str] = set()
        self._spare: Fork | None = None  # made while nothing runs, so that no job waits for a fork
        # The pipes move out of the way, so that an import that prints cannot write into them.
        self._requests, self._reports = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._device: Device | None = None  # None if workers are spawned
        if may_fork:
            with _preparing_to_fork():
                from memkit.worker.main import prepare

                self._device = prepare(backend)
            self._spawn_if_cuda_has_started()

    def serve(self) -> None:
        threading.Thread(target=self._read_requests, daemon=True).start()
        try:
            while self._parent.is_running() and self._parent.status() != psutil.STATUS_ZOMBIE:
                self._kill_overdue_workers()
                with suppress(queue.Empty):
                    if (duty := self._duties.get(timeout=_PARENT_CHECK_SECONDS)) is None:
                        return
                    duty()
                if self._device and not (self._spare or self._workers) and self._duties.empty():
                    self._spare = self._new_fork(is_ahead=True)
        finally:
            for worker in self._workers.values():
                kill_tree(worker.pid)

    def _read_requests(self) -> None:
        for line in open(self._requests, "rb", closefd=False):  # noqa: SIM115
            verb, name = line.decode().split()
            self._duties.put(partial(self._run if verb == "run" else self._kill, name))
        self._duties.put(None)

    def _run(self, name: str) -> None:
        folder = JobFolder(self._root / name)
        job: Job = read_pickle(folder.job)
        self._preload(job)
        started = time.monotonic()
        pid, wait = self._fork_worker(name) if self._device else _spawn_worker(folder)
        deadline = started + (job.timeout or math.inf) + GRACE_SECONDS
        self._workers[name] = Worker(pid, started, deadline)
        self._report(Started(name, pid, "fork" if self._device else "spawn"))
        threading.Thread(
            target=lambda: self._duties.put(partial(self._note_end, name, wait())), daemon=True
        ).start()

    def _kill(self, name: str) -> None:
        if name in self._workers:
            kill_tree(self._workers[name].pid)

    def _note_end(self, name: str, exit_code: int) -> None:
        worker = self._workers.pop(name)
        kill_group(worker.pid)
        self._report(Ended(name, exit_code, time.monotonic() - worker.started, worker.timed_out))

    def _kill_overdue_workers(self) -> None:
        for worker in self._workers.values():
            if time.monotonic() >= worker.deadline and not worker.timed_out:
                worker.timed_out = True
                kill_tree(worker.pid)

    def _report(self, report: Report) -> None:
        os.write(self._reports, encode_report(report))

    def _preload(self, job: Job) -> None:
        missing = [each for each in job.loop.preloads if each not in self._preloaded]
        if missing and self._device:
            self._drop_spare()
            sys.path[:] = job.import_path
            try:
                with _preparing_to_fork(), _without_starting_cuda():
                    for each in missing:
                        with suppress(Exception):  # this only saves time
                            if callable(prepare := pkgutil.resolve_name(each)):
                                prepare()
                    # Registering an operator asks this, and the first answer lists all modules.
                    inspect.getmodule(sys._getframe())
            except _CudaWasWanted:  # half of a package is imported now
                self._device = None
            self._preloaded.update(missing)
            self._spawn_if_cuda_has_started()

    def _spawn_if_cuda_has_started(self) -> None:
        """A sitecustomize may have started it, for instance. Only a fork can tell."""
        from memkit.compat.cuda import was_started_before_fork

        if not (pid := _fork()):
            os._exit(was_started_before_fork())
        if _wait(pid):
            self._device = None

    def _fork_worker(self, name: str) -> tuple[int, Callable[[], int]]:
        """The worker's pid, and a function that waits for its exit code."""
        if self._spare and psutil.Process(self._spare.pid).status() == psutil.STATUS_ZOMBIE:
            self._drop_spare()
        fork, self._spare = self._spare or self._new_fork(), None
        with suppress(OSError):  # if it has been killed, waiting says so
            fork.line.send(name.encode())
        return fork.pid, fork.wait

    def _new_fork(self, is_ahead: bool = False) -> Fork:
        from memkit.sandbox.function_guard import Watcher
        from memkit.worker.main import work

        ours, theirs = socket.socketpair()
        if pid := _fork():
            theirs.close()
            return Fork(pid, ours)
        try:
            assert self._device is not None
            self._workers.clear()  # they are not this process's to end
            os.close(self._requests)
            os.close(self._reports)
            ours.close()
            detach_from_siblings()
            watcher = Watcher() if is_ahead else None
            if name := theirs.recv(_LONGEST_NAME).decode():
                folder, say_done = JobFolder(self._root / name), partial(theirs.send, b".")
                raise _BecomeWorker(partial(work, self._device, folder, say_done, watcher))
        except Exception:
            traceback.print_exc()
        os._exit(1)

    def _drop_spare(self) -> None:
        if spare := self._spare:
            os.kill(spare.pid, signal.SIGKILL)
            self._spare = None
            spare.wait()


@dataclass
class _BecomeWorker(BaseException):
    """Takes a fork out of the server's calls. Attribution reads the stack at each allocation."""

    work: Callable[[], NoReturn]


class _CudaWasWanted(BaseException):
    """No library catches this."""


@contextmanager
def _without_starting_cuda() -> Iterator[None]:
    """Only the null device has preloads. It has no card to play yet, and would abort."""

    def refuse(*_: object) -> None:
        raise _CudaWasWanted

    with patches.START_CUDA.apply(refuse), patches.HAS_CUDA.apply(lambda _: True):
        yield


@contextmanager
def _preparing_to_fork() -> Iterator[None]:
    with collector_paused():  # collections take a quarter of the time of importing torch
        yield
        gc.freeze()  # keeps the workers' collections quick, and their pages shared


def _spawn_worker(folder: JobFolder) -> tuple[int, Callable[[], int]]:
    command = [sys.executable, "-P", "-u", "-m", "memkit.worker.main", str(folder.path)]
    with folder.output.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    return process.pid, process.wait


def _fork() -> int:
    with warnings.catch_warnings():
        # Python warns of other threads. Ours only wait, and hold nothing that a worker uses.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return pid


def _wait(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(backend: str, method: str, root: str, parent: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    server = Server(backend, method == "fork", Path(root), int(parent))
    try:
        with suppress(BrokenPipeError, psutil.NoSuchProcess):
            server.serve()
    except _BecomeWorker as fork:
        work = fork.work
    else:
        shutil.rmtree(root, ignore_errors=True)
        os._exit(0)
    work()  # outside the handler, or each of its errors would be chained to that one


if __name__ == "__main__":
    main(*sys.argv[1:])
