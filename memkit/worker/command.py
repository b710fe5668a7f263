"""Drives a Session for a process under a command, from its import of torch to its end."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from memkit.backends.installed import installed_torch
from memkit.common.collector import age_all_objects, instances_of
from memkit.common.errors import UnsupportedError
from memkit.common.job_folder import JobFolder, read_pickle
from memkit.common.processes import end_with_parent, uncaught_exception
from memkit.compat import patches
from memkit.compat.compiler import import_compiler
from memkit.distributed import ranks
from memkit.distributed.launchers import adapt_spawn
from memkit.probes.observer import Observer
from memkit.records.measurement import Ending
from memkit.worker.protocol import Job
from memkit.worker.session import Session, process_device
from memkit.worker.whole_job import WholeJob

_opened: list[Session] = []


def made_up_reads() -> int:
    """How often this process has been given a value that a real run would not have."""
    return sum(session.made_up_reads() for session in _opened)


class CommandProcess:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._job: Job = read_pickle(folder.job)
        self._why_not_counting: UnsupportedError | None = None
        self._pid = os.getpid()

    def open(self) -> None:
        script = self._job.script
        if script.torch_version != installed_torch().version:
            raise UnsupportedError(
                f"{sys.executable} has torch {torch.__version__}, but memkit was started with "
                f"{script.torch_version}; "
                f"install memkit there, and run `{sys.executable} -m memkit run ...`"
            )
        if sys.platform == "linux" and os.getsid(0) == self._pid:
            end_with_parent()  # a kill of the caller's process group would miss it
        import_compiler()
        self._session = Session(self._job, self._folder, process_device(self._job.backend.name))
        self._whole = WholeJob(self._session, self._folder, self._stop)
        self._session.complete = self._whole.complete
        self._session.open(self._whole)
        self._whole.open()
        _opened.append(self._session)
        if self._job.backend.capabilities.runs_kernels:
            self._session.start_sampling_rss()
        self._session.device.when_first_used(ranks.local_rank, self._start_counting)
        adapt_spawn(has_rank=lambda: bool(self._folder.processes_with_a_device()))
        # Exit handlers run last to first, so the program's own, and its threads, are measured too.
        atexit.register(self._finish)
        patches.EXIT.apply(self._exit)
        patches.EXIT_AT_ONCE.apply(self._exit_at_once)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._after_fork)
        age_all_objects()

    def _start_counting(self) -> None:
        session, finding_steps = self._session, self._whole.steps.start()
        session.observer = Observer(session.events, session.enter_inference)
        try:
            session.start_counting()
            self._whole.start()
        except UnsupportedError as refusal:  # raised here, it would be the script's own failure
            self._why_not_counting = refusal
            finding_steps.close()
        except Exception as error:
            session.blame_memkit(error)

    def _stop(self, ending: Ending) -> None:
        self._whole.ending, self._session.is_stopping = ending, True
        self._report(None, was_stopped=True)
        self._session.wait_to_be_ended()  # an exception would run handlers, which may save

    def _report(self, error: BaseException | None, was_stopped: bool = False) -> None:
        """`error` is what ended the script, if anything did."""
        session, whole = self._session, self._whole
        if isinstance(error, KeyboardInterrupt) and whole.has_begun:
            error, whole.ending = None, Ending.SIGNAL
        if error := error or self._why_not_counting:
            return session.fail(error)
        if not session.is_counting:
            return session.fail(UnsupportedError("the script never used the GPU"), was_idle=True)
        try:
            whole.steps.finish(was_stopped=whole.ending is Ending.STEPS)
            observed = session.stop_counting()
        except UnsupportedError as refusal:
            return session.fail(refusal)
        except Exception as failure:
            return session.blame_memkit(failure, waits=was_stopped)
        session.finish(whole.caveats(observed), was_stopped)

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
        self._report(uncaught_exception())
        if self._is_the_end_of_a_trial():
            _skip_freeing_everything()

    def _is_the_end_of_a_trial(self) -> bool:
        """Nothing runs after this process, and all that it writes is held back."""
        writes_for_real = not self._job.is_sandboxed or self._job.script.command.allow_writes
        return not writes_for_real and self._folder.supervisor_pid() == os.getppid()


def _skip_freeing_everything() -> None:
    """Python's last collections take torch apart, which takes half as long as importing it.

    They would also close the files that the program has left open, such as its log.
    """
    for file in instances_of(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
        with suppress(Exception):
            if file.writable():
                file.flush()
    gc.freeze()
