"""Making sure that a worker, and all that it started, ends."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1


def kill_tree(pid: int) -> None:
    """Kills a running worker, its descendants, and the rest of its process group."""
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in [*worker.children(recursive=True), worker]:
            with suppress(psutil.Error):
                process.kill()
    kill_group(pid)


def kill_group(leader: int) -> None:
    """Kills what a worker left behind."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def end_process(status: int, last: Callable[[], object] | None = None) -> NoReturn:
    """Ends this process and its descendants now. No exit handler runs."""
    flush_output()
    with suppress(psutil.Error, OSError):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    if last:
        with suppress(OSError):
            last()
    os._exit(status)


def detach_from_siblings() -> None:
    """Gives a worker a process group of its own, and on Linux ties its life to the server's."""
    if sys.platform != "win32":
        os.setpgid(0, 0)
    end_with_parent()


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGKILL":
        return (
            f"was killed by {name}, which is how the system ends a process when host RAM runs out"
        )
    return f"was killed by {name}"


def uncaught_exception() -> BaseException | None:
    """Python leaves it in `sys.last_value`. pytest leaves caught ones there, from deeper frames."""
    trace = getattr(sys, "last_traceback", None)
    if trace is not None and trace.tb_frame.f_back is not None:
        return None
    return getattr(sys, "last_value", None)
