"""What memkit knows of other libraries: one module for each, with a `LIBRARY`.

These import neither torch nor their libraries. docs/libraries.md shows how to add one.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from memkit.common.extensions import Extension, Offer
from memkit.common.job_folder import JobFolder
from memkit.compat.patching import Patch
from memkit.records.advice import Change
from memkit.records.caveats import Caveat


class Launcher(NamedTuple):
    programs: tuple[str, ...]  # and modules, as after `python -m`
    # Whether it chooses between one process and many by the cards that it finds.
    counts_cards: bool = True
    may_train: bool = False  # in its own process


class Hint(NamedTuple):
    patterns: tuple[str, ...]  # an error and its traceback must match them all
    advice: str


class Holds(Enum):
    DOWNLOADS = auto()  # it keeps what a job has downloaded whole
    KERNELS = auto()  # compiled ones, which no value goes into
    ANYTHING = auto()  # so it keeps nothing


class Cache(NamedTuple):
    variable: str  # that moves it
    default: str  # may name other variables, as in "{HF_HOME}/hub"
    holds: Holds
    notes: str = ""  # a pattern of the files in which it only says what it has


class Request(NamedTuple):
    method: str
    target: str
    origin: str  # as in "https://huggingface.co"
    body: Callable[[], bytes]

    @property
    def path(self) -> str:
        return urlsplit(self.target).path


class Reply(NamedTuple):
    """The sandbox gives it as JSON, in the server's place."""

    content: object = None
    status: int = 200
    headers: Mapping[str, str] = {}
    is_for_a_read: bool = False  # so the server is asked, and this stands for its "not found"


PASS_ON = Reply(status=0, is_for_a_read=True)  # it only reads, although its method says otherwise
Service = Callable[[Request], Reply | None]
Allows = Callable[[str, int | None], bool]  # whether requests to this host and port are real


class Flops(Enum):
    """The rules by which probes/work/products.py counts a library's operators."""

    PACKED_LINEAR = auto()  # the first input times a weight whose shape says nothing
    ATTENTION = auto()  # on [batch, tokens, heads, width], as flash-attn takes them
    NONE = auto()  # memory bounds it


@dataclass(frozen=True, kw_only=True)
class Library:
    name: str  # as pip knows it
    package: str = ""  # as Python does, if that differs
    tested: str  # the releases that its tests have run with
    patches: tuple[Patch, ...] = ()
    install: Callable[[Process], None] = lambda process: None  # applies them, on import
    launcher: Launcher | None = None
    hints: tuple[Hint, ...] = ()
    caches: tuple[Cache, ...] = ()
    # Makes what answers a run's requests to its server, so that the job goes on. It gets a folder.
    service: Callable[[Path], Service] | None = None
    # The variables with which it does without its server, given the job's own.
    offline: Callable[[Mapping[str, str], Allows], Mapping[str, str]] = lambda *_: {}
    flops: Mapping[str, Flops] = field(default_factory=dict)  # by a pattern of operators' names
    attention: Mapping[str, str] = field(default_factory=dict)  # likewise: what to call a kernel
    extensions: tuple[Extension, ...] = ()
    # It looks for every extension, uses one only when asked to, and fails if that is missing.
    only_glances: bool = False
    dialect: Any = None  # see settings.py; for a trainer whose settings transformers parses
    # The methods that turn a model's checkpointing on, the newest first, with the flag each sets.
    checkpointing: Mapping[str, str] = field(default_factory=dict)
    parallelism: Mapping[str, str] = field(default_factory=dict)  # by the name of a module's class
    # Classes of modules that do more than compute. They are never skipped; what they call may be.
    wrappers: tuple[str, ...] = ()
    bookkeeping: tuple[str, ...] = ()  # its attributes of modules, which backward sets back
    steady_optimizers: tuple[str, ...] = ()  # modules of those that do the same in every step
    scratch_files: tuple[str, ...] = ()  # names of those that it writes when it is imported
    storing_files: tuple[str, ...] = ()  # their code saves and loads tensors
    loading_files: tuple[str, ...] = ()  # what their code puts on the card are weights
    attached_tensors: tuple[str, ...] = ()  # the attributes that it hangs on a parameter
    preloads: tuple[str, ...] = ()  # see `Loop.preloads`


@functools.cache
def libraries() -> tuple[Library, ...]:
    names = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    return tuple(m.LIBRARY for m in map(importlib.import_module, names) if hasattr(m, "LIBRARY"))


def extensions() -> dict[str, Extension]:
    return {each.name: each for library in libraries() for each in library.extensions}


def offer_of(chosen: Sequence[str]) -> Offer:
    glancing = tuple(library.name for library in libraries() if library.only_glances)
    return Offer(tuple(extensions().values()), tuple(chosen), glancing)


def launcher_in(words: Sequence[str]) -> Launcher | None:
    """The one that a command line runs. Any that is not known works too, only at a higher cost."""
    names = (Path(word).name for word in words if not word.startswith("-"))
    program = next((name for name in names if not name.startswith("python")), "")
    launchers = (library.launcher for library in libraries() if library.launcher)
    return next((each for each in launchers if program in each.programs), None)


class NullCommand(Protocol):
    stand_ins: Path | None  # the folder for files in the place of weights; None for real weights

    def note_unread_file(self) -> None: ...
    def count_mapped_weights(self, model: Any, is_spilled: bool) -> None: ...
    def provide_cards(self, count: int) -> None: ...


class Training(Protocol):
    has_skipped_last_call: bool  # of a model

    @property
    def has_skipped_the_step(self) -> bool: ...
    @property
    def has_left_no_gradients(self) -> bool: ...
    def note_plan(self, steps: int) -> None: ...
    def note_early_stop(self) -> None: ...
    def plain_step(self) -> AbstractContextManager[None]: ...
    def probing(self) -> AbstractContextManager[None]: ...


class Checkpoints(Protocol):
    def place_to_save(self, tensors: Any, file: Any) -> Any | None: ...
    def place_to_load(self, file: Any) -> Any: ...


class Trial(Protocol):
    length_cap: int

    def take_over(self, change: Change) -> bool: ...
    def applied(self, change: Change, edit: str) -> None: ...
    def refused(self, change: Change, reason: str = ...) -> None: ...


class Loading(Enum):
    PIPELINE = auto()
    MODEL = auto()


@dataclass(kw_only=True)
class Process:
    """What a library's patches may ask of the measured process. None where it has no such part."""

    caveats: list[Caveat] = field(default_factory=list)
    sandbox: JobFolder | None = None  # its folder, if its requests are guarded
    guards_files: bool = False
    null_command: NullCommand | None = None
    training: Training | None = None  # of a command
    checkpoints: Checkpoints | None = None  # the guard of a function on the null device
    trial: Trial | None = None  # the changes that advice is trying
    trainer: str | None = None  # whose settings have been read
    has_yaml: bool = False  # among its command's words
    loading: Loading | None = None

    @contextmanager
    def loading_a(self, what: Loading) -> Iterator[None]:
        before, self.loading = self.loading, what
        try:
            yield
        finally:
            self.loading = before
