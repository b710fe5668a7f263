"""NumPy."""

import mmap
import os
import time
from functools import partial
from typing import Any

from memkit.common.sizes import MIB
from memkit.compat.patching import Call, Patch
from memkit.integrations import Library, Process

MAP = Patch(
    "keeps the sandbox from copying a data set that is only read",
    "numpy:memmap.__new__",
    is_required=False,
)
_LEAST_SPARED = 16 * MIB


def _map(
    started: float,
    new: Call,
    kind: Any,
    filename: Any,
    dtype: Any = "uint8",
    mode: str = "r+",
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Its default mode opens the file for writing, for which the sandbox would copy all of it.

    So the pages that are written stay in memory instead, and `flush` writes them to the file.
    """
    is_named = isinstance(filename, str | os.PathLike) and os.path.isfile(filename)
    is_large = is_named and os.path.getsize(filename) >= _LEAST_SPARED
    if not (mode in ("r+", "readwrite") and is_large and os.path.getmtime(filename) < started):
        return new(kind, filename, dtype, mode, *args, **kwargs)
    array = new(kind, filename, dtype, "c", *args, **kwargs)
    array.mode, array.flush = (
        "r+",
        partial(_write, array.base, os.path.abspath(filename), array.offset),
    )
    return array


def _write(mapping: Any, filename: str, offset: int) -> None:
    with open(filename, "r+b") as file:
        file.seek(offset - offset % mmap.ALLOCATIONGRANULARITY)
        file.write(mapping)


def _install(process: Process) -> None:
    if process.guards_files:
        MAP.apply_on_import(partial(_map, time.time()))


LIBRARY = Library(name="numpy", tested="2", patches=(MAP,), install=_install)
