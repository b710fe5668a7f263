"""Finds the line that is responsible for what is running: the user's own, where there is one."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch

# Whose code a file is. The higher, the more its frames say about who is responsible.
MACHINERY, LIBRARY, USER = 0, 1, 2

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_OWN_WORKLOADS = tuple(_PACKAGE + name for name in ("models", "techniques", "optim", "workloads"))
# These parts of torch make decisions of their own, so they count as callers.
_TORCH_CALLERS = tuple(_TORCH + name for name in ("optim", os.path.join("amp", "grad_scaler")))
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = f"-packages{os.sep}"
_GENERATED = ("null-inductor", "torchinductor_", "<frozen ", "<eval_with_key>")


class Site(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.number}"


@functools.cache
def authorship(file: str) -> int:
    if file.startswith((_PACKAGE, _TORCH)):
        return LIBRARY if file.startswith((*_OWN_WORKLOADS, *_TORCH_CALLERS)) else MACHINERY
    if _INSTALLED in file or file == "<string>":
        return LIBRARY
    generated = any(mark in file for mark in _GENERATED)
    return MACHINERY if generated or file.startswith(_STANDARD_LIBRARY) else USER


def is_memkit_machinery(file: str) -> bool:
    return file.startswith(_PACKAGE) and authorship(file) == MACHINERY


def running_site() -> Site | None:
    """This thread's innermost line of the user's, or else a library's."""
    return running_sites()[0]


def running_sites() -> tuple[Site | None, Site | None]:
    """That line, and the library's line that it has led to, if any."""
    frame: FrameType | None = sys._getframe(1)
    inner = None
    while frame is not None:  # runs for every autograd node, so it builds little on the way
        if rank := authorship(frame.f_code.co_filename):
            if rank == USER:
                break
            inner = inner or frame
        frame = frame.f_back
    library = _site_of(inner)
    return _site_of(frame) or library, library


def _site_of(frame: FrameType | None) -> Site | None:
    return frame and Site(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def recorded_sites(frames: Iterable[Mapping[str, Any]]) -> tuple[Site | None, Site | None]:
    """`running_sites` for a stack that the allocator has recorded."""
    library = None
    for frame in frames:
        if rank := authorship(frame["filename"]):
            if rank == USER:
                return Site(frame["filename"], frame["line"], frame["name"]), library
            library = library or Site(frame["filename"], frame["line"], frame["name"])
    return library, library


def short_path(file: str) -> str:
    """Without the part that differs between machines."""
    _, installed, rest = file.rpartition(_INSTALLED)
    if installed:
        return rest
    if file.startswith(_PACKAGE):
        return os.path.join("memkit", file.removeprefix(_PACKAGE))
    return file.removeprefix(os.path.join(os.getcwd(), ""))
