"""Gives a Session to a process under a command, once it has imported torch, and ends it."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from memkit.backends.factory import process_device
from memkit.backends.installed import installed_torch
from memkit.common.collector import collector_paused
from memkit.common.processes import end_with_parent
from memkit.compat.compiler import import_compiler
from memkit.compat.patches import Patch
from memkit.distributed import ranks
from memkit.distributed.launchers import adapt_spawn
from memkit.worker.bootstrap import uncaught_exception
from memkit.worker.names import JOB_VARIABLE
from memkit.worker.protocol import STARTED_PREFIX, Script, read_job
from memkit.worker.session import Session
from memkit.worker.steps import StepHooks

_opened: list[Session] = []


def made_up_reads() -> int:
    """How often this process has been given a value that a real run would not have."""
    return sum(session.device.made_up_reads() for session in _opened)


class JoinedProcess:
    def __init__(self) -> None:
        self._folder = Path(os.environ[JOB_VARIABLE])
        self._job = read_job(self._folder)
        self._pid = os.getpid()

    @collector_paused()  # collections take a quarter of the time of these imports
    def open(self) -> None:
        script = self._job.workload
        assert isinstance(script, Script)
        if script.torch_version != installed_torch().version:
            sys.exit(
                f"memkit: {sys.executable} has torch {torch.__version__}, but memkit was started "
                f"with {script.torch_version}; install memkit there, and run it from there"
            )
        if sys.platform == "linux" and os.getsid(0) == self._pid:
            end_with_parent()  # a kill of the caller's process group would miss it
        import_compiler()
        self._session = Session(self._job, self._folder, process_device(self._job.backend.name))
        self._session.open()
        _opened.append(self._session)
        self._hooks = StepHooks(self._session, script)
        adapt_spawn(has_rank=lambda: any(self._folder.glob(f"{STARTED_PREFIX}*")))
        # Exit handlers run last to first, so the program's own, and its threads, are measured too.
        atexit.register(self._finish)
        Patch.EXIT.apply(self._exit)
        Patch.EXIT_AT_ONCE.apply(self._exit_at_once)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A fork can use CUDA only if its parent has not. Then it is measured by itself."""
        if not self._session.is_counting:
            self._pid = os.getpid()
            self._session.continue_in_fork()

    def _exit(self, leave: Callable[..., Any], status: Any = None, /) -> Any:
        """A framework that prints an exception and exits does so while it handles it."""
        if (handled := sys.exception()) is not None and not isinstance(handled, SystemExit):
            self._session.note_handled(handled)
        return leave(status)

    def _exit_at_once(self, leave: Callable[[int], Any], status: int) -> Any:
        """No exit handler runs then, as at the end of every fork that `multiprocessing` makes."""
        try:
            if self._session.is_counting and ranks.is_this_one_chosen():
                self._finish()
        finally:
            leave(status)

    def _finish(self) -> None:
        if os.getpid() != self._pid or self._session.has_ended:  # a fork inherits exit handlers
            return
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._hooks.finish(uncaught_exception())
