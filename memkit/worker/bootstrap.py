"""What each Python under a command does before the program's first line.

It may be any Python, without memkit's dependencies, so this imports next to nothing. torch is left
for the program to import, so that variables which it sets first take effect.
"""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress

from memkit.compat.imports import after_import
from memkit.distributed import ranks
from memkit.worker.names import JOB_VARIABLE, KEPT_PREFIX, RANK_PREFIX


def join_job() -> None:
    if not ranks.is_this_one_chosen():
        os._exit(0)  # to its launcher, this is a rank that has finished
    _restart_if_the_preload_was_lost()
    folder, rank = os.environ[JOB_VARIABLE], ranks.own_rank()
    if rank is not None:
        with open(os.path.join(folder, f"{RANK_PREFIX}{rank}-{os.getpid()}"), "w"):
            pass
    atexit.register(_report_an_early_error, folder)
    after_import("torch", _open_session)


def uncaught_exception() -> BaseException | None:
    """Python leaves it in `sys.last_value`. pytest leaves caught ones there, from deeper frames."""
    trace = getattr(sys, "last_traceback", None)
    if trace is not None and trace.tb_frame.f_back is not None:
        return None
    return getattr(sys, "last_value", None)


def _restart_if_the_preload_was_lost() -> None:
    """As after `export LD_LIBRARY_PATH=...` in a shell script. The loader reads these only once."""
    is_lost = False
    for name in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
        kept, present = os.environ.get(KEPT_PREFIX + name, ""), os.environ.get(name, "")
        if not present.startswith(kept):
            os.environ[name], is_lost = ":".join(filter(None, [kept, present])), True
    if is_lost:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _report_an_early_error(folder: str) -> None:
    """For a process that has no Session to do that."""
    if "memkit.worker.command" in sys.modules or (error := uncaught_exception()) is None:
        return
    with suppress(ImportError):
        from pathlib import Path

        from memkit.worker.protocol import Result, write_result

        write_result(Path(folder), Result("error", f"{type(error).__name__}: {error}"))


def _open_session() -> None:
    from memkit.backends.launcher_names import NEVER_TRAINING, launcher_in

    try:
        if launcher_in(sys.orig_argv) in NEVER_TRAINING:
            from memkit.worker.launching import prepare_launcher

            return prepare_launcher(os.environ[JOB_VARIABLE])
        from memkit.worker.command import JoinedProcess
    except ImportError as error:
        sys.exit(
            f"memkit: {sys.executable} cannot run memkit ({error}); install memkit in that "
            "environment, and run it from there"
        )
    JoinedProcess().open()
