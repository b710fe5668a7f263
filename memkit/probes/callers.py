"""Finds the line that is responsible for what is running: the user's own, where there is one."""

import importlib.metadata
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

# Whose code a file is. The higher, the more its frames say about who is responsible.
MACHINERY, LIBRARY, TRAINER, USER = range(4)  # a trainer is the library that is run as a program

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


_sites: dict[tuple[int, int], tuple[Site, CodeType]] = {}  # the code keeps its id taken


def _program() -> tuple[str | None, str | None]:
    """The console script that this process runs, and the package that is its program."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    words = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]  # up to the program's own
    if words[-2:-1] == ["-m"]:
        return None, words[-1].partition(".")[0]
    if _INSTALLED in script:
        return None, script.rpartition(_INSTALLED)[2].partition(os.sep)[0]
    if os.path.basename(os.path.dirname(script)) in ("bin", "Scripts"):
        name = os.path.basename(script)
        for entry in importlib.metadata.entry_points(group="console_scripts", name=name):
            return script, entry.module.partition(".")[0]
    return None, None


_SCRIPT, _TRAINER = _program()  # now, since a trainer may put its recipe in `__main__`'s place


class _Authorships(dict[str, int]):
    """Asked for every frame of every autograd node, where a cached function is too slow."""

    def __missing__(self, file: str) -> int:
        self[file] = _find_authorship(file)
        return self[file]


_authorships = _Authorships()
authorship = _authorships.__getitem__


def _find_authorship(file: str) -> int:
    if file == _SCRIPT:
        return MACHINERY
    if file.startswith((_PACKAGE, _TORCH)):
        return LIBRARY if file.startswith((*_OWN_WORKLOADS, *_TORCH_CALLERS)) else MACHINERY
    if f"{_INSTALLED}{_TRAINER}{os.sep}" in file:
        return TRAINER
    if _INSTALLED in file or file == "<string>":
        return LIBRARY
    generated = any(mark in file for mark in _GENERATED)
    return MACHINERY if generated or file.startswith(_STANDARD_LIBRARY) else USER


def is_memkit_machinery(file: str) -> bool:
    return file.startswith(_PACKAGE) and authorship(file) == MACHINERY


def running_site() -> Site | None:
    """This thread's innermost line of the user's, or else the trainer's, or else a library's."""
    return running_sites()[0]


def running_sites() -> tuple[Site | None, Site | None]:
    """That line, and the library's line that it has led to, if any."""
    frame: FrameType | None = sys._getframe(1)
    inner = trainers = None
    while frame is not None:  # runs for every autograd node, so it builds little on the way
        if rank := _authorships[frame.f_code.co_filename]:
            if rank == USER:
                break
            inner = inner or frame
            trainers = trainers or (frame if rank == TRAINER else None)
        frame = frame.f_back
    library = _site_of(inner)
    outer = frame or trainers
    return _site_of(outer) if outer else library, library


def _site_of(frame: FrameType | None) -> Site | None:
    if frame is None:
        return None
    key = id(code := frame.f_code), frame.f_lasti
    if key not in _sites:  # Python finds a line by reading the function's table from its start
        _sites[key] = Site(code.co_filename, frame.f_lineno or 0, code.co_name), code
    return _sites[key][0]


def recorded_sites(frames: Iterable[Mapping[str, Any]]) -> tuple[Site | None, Site | None]:
    """`running_sites` for a stack that the allocator has recorded."""
    innermost: dict[int, Site] = {}
    for frame in frames:
        if (rank := authorship(frame["filename"])) and rank not in innermost:
            innermost[rank] = Site(frame["filename"], frame["line"], frame["name"])
            if rank == USER:
                break
    library = next((site for rank, site in innermost.items() if rank != USER), None)
    return innermost[max(innermost)] if innermost else None, library


def short_path(file: str) -> str:
    """Without the part that differs between machines."""
    _, installed, rest = file.rpartition(_INSTALLED)
    if installed:
        return rest
    if file.startswith(_PACKAGE):
        return os.path.join("memkit", file.removeprefix(_PACKAGE))
    return file.removeprefix(os.path.join(os.getcwd(), ""))
