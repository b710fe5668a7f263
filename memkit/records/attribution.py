"""Where a run's bytes were, by kind, module and source line and over time, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

KINDS = (
    "parameters",
    "buffers",
    "gradients",
    "optimizer_state",
    "activations",
    "temporaries",
    "second_order_graph",
    "evaluation_buffers",
    "saved_state",
    "autocast_cache",
    "transfer_buffers",
    "library_workspace",
    "allocator_padding",
    "other",
)


@dataclass(frozen=True)
class Line:
    """The bytes that one source line allocated. What backward allocates counts to its forward."""

    file: str
    number: int
    function: str
    code: str
    bytes: int

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}" if self.number else self.file


@dataclass(frozen=True)
class LargeTensors:
    """Like tensors of one line. `shape` and `dtype` are None where they could not be learned."""

    source: str | None
    through: str | None  # the line of a library that `source` led to
    kind: str
    count: int
    bytes: int  # of all of them
    shape: tuple[int, ...] | None
    dtype: str | None


@dataclass(frozen=True)
class Alive:
    """What was allocated at one moment. Step 0 is set-up. `kinds` sum to the total exactly.

    `calls` are the lines that called a model, with what was allocated further down.
    `library_lines` are the innermost lines of libraries that `lines` led to.
    """

    step: int
    phase: str
    kinds: Mapping[str, int]
    modules: Mapping[str, int]
    lines: tuple[Line, ...]
    calls: tuple[Line, ...] = ()
    library_lines: tuple[Line, ...] = ()
    tensors: tuple[LargeTensors, ...] = ()
    made_up: int = 0  # of all these bytes, those whose size rests on a made-up value


@dataclass(frozen=True)
class Moment:
    """One point of a timeline. Kinds with no bytes are left out."""

    step: int
    phase: str
    kinds: Mapping[str, int]


@dataclass(frozen=True)
class Attribution:
    """`steady` is at steady_peak_allocated, and None where that equals the peak.

    `training` is at the highest point of a command's training, if the peak lies outside that.

    The bytes of a leak are those that it adds with each step.
    """

    peak: Alive
    steady: Alive | None = None
    timeline: tuple[Moment, ...] = ()
    leaks: tuple[Line, ...] = ()
    training: Alive | None = None


def kind_name(kind: str) -> str:
    return kind.replace("_", " ")


@dataclass(frozen=True)
class Finding:
    """`bytes` is about what the cure would save. `message` has the cause, and any cure."""

    kind: str
    bytes: int
    source: str | None  # "file:line"
    message: str


@dataclass(frozen=True, kw_only=True)
class AtOom:
    """The moment at which an allocation failed. What a library's own error hides is None."""

    requested: int | None = None
    source: str | None = None
    through: str | None = None  # the line of a library that `source` led to
    code: str | None = None
    allocated: int | None = None
    reserved: int | None = None
    alive: Alive | None = None
    step: int | None = None  # these three are a command's, and as in a PeakStep
    phase: str | None = None
    inputs: str | None = None

    @property
    def wanted(self) -> int:
        """What was allocated, and what could not be."""
        return (self.allocated or 0) + (self.requested or 0)


def package_of(file: str) -> str:
    """The name that a library's file is imported under. Its path starts below site-packages."""
    parts = PurePath(file).parts
    return parts[0].removesuffix(".py") if parts else ""
