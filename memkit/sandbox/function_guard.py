"""For a function under `measure`, whose writes are real: refuses those to an earlier checkpoint.

null/checkpoints.py diverts the usual ways of saving. This stops any other, native code's too.
"""

import ctypes
import errno
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from memkit.sandbox.calls import Action, Call, Listener
from memkit.sandbox.contents import is_checkpoint

_MAY_READ_MEMORY = 0x59616D61  # an option of prctl(2), which Ubuntu's kernels ask for


def guard_earlier_checkpoints(since: float) -> None:
    """For this thread and all that it starts. The watcher ends with the process group."""
    with suppress(OSError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of other threads, which only wait
        listener = Listener(lets_unreadable_calls_pass=True)
        ctypes.CDLL(None).prctl(_MAY_READ_MEMORY, ctypes.c_long(-1), 0, 0, 0)
        # A process, since a caller may hold the GIL; and a grandchild, which no `os.wait` finds.
        if (child := os.fork()) == 0:
            try:
                if os.fork() == 0:
                    _Watcher(since).serve(listener)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        listener.close()


class _Watcher:
    """It is under the filter itself, so it must open nothing for writing."""

    def __init__(self, since: float) -> None:
        self._since, self._worker = since, os.getpgrp()
        self._known: set[tuple[int, int]] = set()  # a chmod would make a file look new

    def serve(self, listener: Listener) -> NoReturn:
        while os.path.exists(f"/proc/{self._worker}"):
            if listener.has_a_call(within=1) and (call := listener.receive()):
                listener.answer(call.number, errno.EPERM if self._would_harm(call) else 0)
        os._exit(0)

    def _would_harm(self, call: Call) -> bool:
        earlier = [path for path in call.paths if self._is_earlier_checkpoint(path)]
        if not earlier or call.action not in (Action.WRITE, Action.REMOVE, Action.RENAME):
            return False
        print(
            f"memkit: {earlier[0]} is a checkpoint from before this run, whose values are made up, "
            "so it may not be changed; save under a new name",
            file=sys.stderr,
            flush=True,
        )
        return True

    def _is_earlier_checkpoint(self, path: Path) -> bool:
        with suppress(OSError):
            status = path.lstat()
            if status.st_ctime < self._since and not path.is_symlink() and is_checkpoint(path):
                self._known.add((status.st_dev, status.st_ino))
            return (status.st_dev, status.st_ino) in self._known
        return False
