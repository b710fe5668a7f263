"""The result of measuring one workload. docs/files.md describes every field."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from memkit.common.sizes import format_bytes
from memkit.records.advice import Advice
from memkit.records.attribution import AtOom, Attribution, Finding
from memkit.records.case import Case
from memkit.records.work import Work

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

SCHEMA = 1
WORKSPACE = "workspace"  # the kind of caveat that makes a peak a lower bound
SPILLED = "spilled"  # the kind that says that a loader left layers off the card
OOM_CAUGHT = "oom-caught"  # the workload's own code went on after an OOM
ENGINE_FALLBACK = "engine-fallback"  # torch took a cuDNN engine with a smaller workspace
INFERENCE_PHASES = ("evaluation", "generation")

Status = Literal["ok", "oom", "error", "timeout", "crashed", "unsupported"]


@dataclass(frozen=True, kw_only=True)
class Environment:
    """How a figure was obtained."""

    backend: str
    backend_reason: str
    gpu: str | None
    gpu_memory: int | None
    context_allowance: int | None
    nccl_allowance: tuple[int, ...] | None = None  # the least and the most, with several ranks
    memkit: str
    python: str
    torch: str
    cuda: str | None
    cudnn: str | None = None
    libraries: Mapping[str, str]
    allocator_settings: Mapping[str, str]
    warmup: int
    steps: int
    world_size: int = 1
    start_method: str | None

    @property
    def label(self) -> str:
        return f"{self.backend} backend" + (f", {self.gpu}" if self.gpu else "")


@dataclass(frozen=True)
class PhasePeaks:
    """Peak allocated bytes within each phase; None for a phase that the workload does not have."""

    setup: int | None = None
    forward: int | None = None
    backward: int | None = None
    optimizer: int | None = None
    evaluation: int | None = None
    generation: int | None = None

    def __post_init__(self) -> None:
        # Programs take `vars()` of it, and files their keys, for the four phases of training.
        for phase in INFERENCE_PHASES:
            if getattr(self, phase) is None:
                vars(self).pop(phase, None)  # the class's default remains


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What a command's steps were."""

    inputs: tuple[str, ...] = ()  # of the model, the largest first, as in "int64[8, 512]"
    shapes_varied: bool = False  # between steps
    autocast: str | None = None
    parallelism: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()
    backward_passes: int = 0  # the most in one step; above 1 with gradient accumulation
    evaluation: bool = False
    generation: bool = False


@dataclass(frozen=True)
class Caveat:
    """One reason why a figure may differ from a GPU's. `source` is "file:line" where one exists.

    It is the user's line, and `through` the line of a library that it led to.
    """

    kind: str
    message: str
    source: str | None = None
    count: int = 1
    through: str | None = None

    @property
    def place(self) -> str | None:
        return f"{self.source} (in {self.through})" if self.through else self.source

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.source else self.message


@dataclass(frozen=True, kw_only=True, repr=False)
class Measurement:
    """Sizes are bytes. What was not measured is None, and so is every peak unless status is ok."""

    schema: int = SCHEMA
    status: Status
    message: str | None = None
    case: Case | None = None
    environment: Environment
    peak_allocated: int | None = None
    peak_reserved: int | None = None
    steady_peak_allocated: int | None = None
    phase_peaks: PhasePeaks | None = None
    peak_rss: int | None = None
    peak_pinned: int | None = None
    peak_managed: int | None = None
    peak_host_tensors: int | None = None
    step_seconds: tuple[float, ...] | None = None
    estimated_step_seconds: float | None = None
    work: Work | None = None
    worker_seconds: float
    workspace_allowance: int | None = None
    largest_workspace: int | None = None
    needed_allocated: int | None = None
    smallest_gpu: str | None = None
    at_oom: AtOom | None = None
    rank_peaks: tuple[int, ...] | None = None
    observed: Observed | None = None
    breakdown: Mapping[str, int] | None = None
    attribution: Attribution | None = None
    findings: tuple[Finding, ...] = ()
    advice: Advice | None = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    caveats: tuple[Caveat, ...] = ()

    @property
    def is_lower_bound(self) -> bool:
        """True if a library's workspace is missing; `workspace_allowance` is then set."""
        return has_caveat(self.caveats, WORKSPACE)

    @property
    def headroom(self) -> int | None:
        """The card's memory, less peak reserved, the context and the most of each allowance."""
        card = self.environment
        if self.peak_reserved is None or card.gpu_memory is None:
            return None
        allowances = (card.context_allowance or 0) + (self.workspace_allowance or 0)
        allowances += max(card.nccl_allowance or [0])
        return card.gpu_memory - allowances - self.peak_reserved

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON holds it."""
        record: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        for phase in INFERENCE_PHASES:
            if record["phase_peaks"] and record["phase_peaks"][phase] is None:
                del record["phase_peaks"][phase]
        return record

    def plot(self, kind: Literal["timeline", "breakdown"] = "timeline") -> Figure:
        from memkit.report.plots import plot_measurement

        return plot_measurement(self, kind)

    def _repr_html_(self) -> str:
        from memkit.report.notebook import measurement_html

        return measurement_html(self)

    def __repr__(self) -> str:
        if self.peak_allocated is None:
            outcome = f"{self.status}: {headline(self.message)}"
        else:
            mark = ">=" if self.is_lower_bound else ""
            outcome = f"ok, peak {mark}{format_bytes(self.peak_allocated)} allocated"
        caveats = f"; caveats: {len(self.caveats)}" if self.caveats else ""
        return f"<Measurement {outcome} ({self.environment.label}{caveats})>"


def has_caveat(caveats: Iterable[Caveat], kind: str) -> bool:
    return any(caveat.kind == kind for caveat in caveats)


def headline(message: str | None) -> str:
    """The first line of a status message, which always stands on its own."""
    return (message or "").partition("\n")[0]


def short_message(message: str | None) -> str:
    """torch's out-of-memory message goes on for a paragraph after it has said what it asked for."""
    return headline(message).partition(" GPU 0 has")[0]


class Sweep(tuple[Measurement, ...]):
    """Measurements, in the order of their workloads."""

    def to_pandas(self) -> pandas.DataFrame:
        """One row a measurement: its case's axes, backend and GPU, status and peaks."""
        from memkit.report.frames import measurements_frame

        return measurements_frame(self)

    def plot(self, kind: Literal["bars", "time"] = "bars") -> Figure:
        """A bar for each peak; or peak memory against step time, which may be an estimate."""
        from memkit.report.plots import plot_sweep

        return plot_sweep(self, kind)

    def _repr_html_(self) -> str:
        from memkit.report.notebook import sweep_html

        return sweep_html(self)
