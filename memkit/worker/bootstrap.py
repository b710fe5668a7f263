"""What each Python under a command does before the program's first line.

It may be any Python, without memkit's dependencies, so this imports next to nothing. torch is left
for the program to import, so that variables which it sets first take effect.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import shlex
import sys
from contextlib import suppress

from memkit.common.job_folder import (
    JOB_VARIABLE,
    KEPT_PREFIX,
    OWN_SEED,
    JobFolder,
    read_pickle,
)
from memkit.compat.imports import after_import
from memkit.distributed import ranks

_OLDEST_PYTHON = 3, 11
_NEEDED = ("filelock", "numpy", "psutil")  # by a Session, beside torch


def join_job() -> None:
    if not ranks.is_this_one_chosen():
        os._exit(0)  # to its launcher, this is a rank that has finished
    _restart_if_the_preload_was_lost()
    folder, rank = JobFolder(os.environ[JOB_VARIABLE]), ranks.own_rank()
    if rank is not None:
        folder.note_rank(rank)
        folder.note_world_size(ranks.announced_world_size())
    if ranks.wants_seeds():
        _seed()
    if folder.offer.exists() and sys.version_info >= _OLDEST_PYTHON:
        from memkit.worker.extensions import provide_extensions

        provide_extensions(folder, read_pickle(folder.offer))
    atexit.register(_report_an_early_error, folder)
    after_import("torch", lambda: _open_session(folder))


def _seed() -> None:
    """So that a script without seeds of its own gives one answer. WholeJob seeds torch."""
    after_import("random", lambda: sys.modules["random"].seed(OWN_SEED))
    after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(OWN_SEED))


def _restart_if_the_preload_was_lost() -> None:
    """As after `export LD_LIBRARY_PATH=...` in a shell script. The loader reads these only once."""
    is_lost = False
    for name in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
        kept, present = os.environ.get(KEPT_PREFIX + name, ""), os.environ.get(name, "")
        if not present.startswith(kept):
            os.environ[name], is_lost = ":".join(filter(None, [kept, present])), True
    if is_lost:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _report_an_early_error(folder: JobFolder) -> None:
    """For a process that has no Session to do that."""
    if "memkit.worker.command" not in sys.modules and hasattr(sys, "last_value"):
        with suppress(ImportError, OSError):
            from memkit.common.processes import uncaught_exception
            from memkit.worker.protocol import Result

            if (error := uncaught_exception()) is not None:
                folder.write_result(Result("error", f"{type(error).__name__}: {error}"))


def _open_session(folder: JobFolder) -> None:
    if sys.version_info < _OLDEST_PYTHON:
        _give_up(
            folder,
            f"{sys.executable} is older than Python 3.11; make an environment with a newer one",
        )
    from memkit.common.errors import UnsupportedError, own_failure

    try:
        from memkit.integrations import launcher_in

        # A Session would cost a launcher seconds, and a few hundred MiB.
        if (launcher := launcher_in(sys.orig_argv)) and not launcher.may_train:
            from memkit.distributed.launchers import prepare_launcher

            return prepare_launcher(read_pickle(folder.job).backend.profile)
        from memkit.worker.command import CommandProcess

        CommandProcess(folder).open()
    except ModuleNotFoundError as error:
        lacking = [name for name in _NEEDED if not importlib.util.find_spec(name)]
        install = shlex.join(
            [sys.executable, "-m", "pip", "install", *(lacking or [str(error.name)])]
        )
        _give_up(
            folder, f"{sys.executable} lacks what memkit needs in it; mend that with: {install}"
        )
    except UnsupportedError as error:
        _give_up(folder, str(error))
    except Exception as error:
        _give_up(folder, own_failure(error))


def _give_up(folder: JobFolder, reason: str) -> None:
    """The program gets no exception, since it would be taken for its own."""
    folder.refuse(reason)
    os._exit(1)
