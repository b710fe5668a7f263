"""The result of measuring one workload. docs/files.md describes every field."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

from memkit.common.sizes import format_bytes
from memkit.records.advice import Advice
from memkit.records.attribution import AtOom, Attribution, Finding
from memkit.records.case import Built, Case
from memkit.records.caveats import Caveat, CaveatKind, Effect
from memkit.records.work import Bound, Work

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

SCHEMA = 1
INFERENCE_PHASES = ("evaluation", "generation")
TRAINING_PHASES = ("forward", "second_order", "backward", "optimizer")
RARE_PHASES = (*INFERENCE_PHASES, "second_order", "saving")  # the format has them only if they ran

Status = Literal["ok", "oom", "error", "timeout", "crashed", "unsupported"]


class Verdict(StrEnum):
    FITS = "fits"
    FITS_SO_FAR = "fits-so-far"  # what ran does, but the job was ended early
    UNCERTAIN = "uncertain"  # it ran, but something that memkit cannot know could change that
    DOES_NOT_FIT = "does-not-fit"


class Ending(StrEnum):
    """What ended a command's run."""

    ITSELF = "itself"
    STEPS = "steps"  # those that were asked for
    TIMEOUT = "timeout"
    SIGNAL = "signal"  # Ctrl-C or SIGTERM


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """How much of a command's job ran."""

    steps: int
    skipped_calls: int = 0  # of modules that no other module has called
    run_calls: int = 0
    total_steps: int | None = None  # if the job has ended by itself, or its trainer has said so
    ended_by: Ending

    @property
    def was_cut_short(self) -> bool:
        """Before the steps that were asked for."""
        return self.ended_by in (Ending.TIMEOUT, Ending.SIGNAL)


@dataclass(frozen=True, kw_only=True)
class PeakStep:
    """Where a command's job peaks."""

    number: int  # set-up is 0, and what follows a step counts towards the next
    phase: str
    rank: int = 0  # that has the peak, or whose batch it was
    inputs: str | None = None  # of the model, as in "input_ids int64[8, 512]"
    typical_peak: int | None = None  # of the median step


@dataclass(frozen=True)
class RefusedRequest:
    host: str  # as --allow-network takes it
    request: str
    count: int = 1


@dataclass(frozen=True, kw_only=True)
class HeldBack:
    """What the sandbox kept from the world."""

    folder: str | None = None  # it has what the command wrote, each file under its whole path
    files: tuple[str, ...] = ()  # the first few that the command made, changed or removed
    file_count: int = 0
    requests: tuple[RefusedRequest, ...] = ()


@dataclass(frozen=True)
class TensorShape:
    dtype: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.sizes)}"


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
    second_order: int | None = None  # a backward that builds a graph
    saving: int | None = None


@dataclass(frozen=True, kw_only=True)
class OtherMemory:
    """A Measurement's figures that a device knows, and torch's allocator does not."""

    peak_pinned: int | None = None
    peak_managed: int | None = None
    peak_host_tensors: int | None = None
    workspace_allowance: int | None = None  # for those of libraries that were not counted
    largest_workspace: int | None = None  # of those that were; cuBLAS's is left out


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What a workload's steps were. A Case says that itself, but for `attention`."""

    attention: tuple[str, ...] | None = None  # the kernels that ran; None if work was not counted
    inputs: tuple[str, ...] = ()  # of the model, the largest first, as in "int64[8, 512]"
    largest_input: tuple[TensorShape, ...] = ()  # the tensors of the first of those
    shapes_varied: bool = False  # between steps
    autocast: str | None = None
    parallelism: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()
    backward_passes: int = 0  # the most in one step; above 1 with gradient accumulation
    evaluation: bool = False
    generation: bool = False
    savings: tuple[str, ...] = ()  # the ways to save memory that were at work, as advice names them
    # Of a loader's sequences of tokens: each power of two, and how many are above half of it.
    lengths: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class Measurement:
    """Sizes are bytes. What was not measured is None, and so is every peak unless status is ok."""

    schema: int = SCHEMA
    status: Status
    message: str | None = None
    case: Case | None = None
    built: Built | None = None
    coverage: Coverage | None = None
    peak_step: PeakStep | None = None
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
    estimated_range: tuple[float, float] | None = None  # the true times, over any estimated one
    step_bound: Bound | None = None
    kernels_measured_on: str | None = None  # the relative that a card without a table borrows from
    estimated_job_seconds: float | None = None
    estimated_job_dollars: float | None = None
    work: Work | None = None
    worker_seconds: float
    workspace_allowance: int | None = None
    largest_workspace: int | None = None
    needed_allocated: int | None = None
    smallest_gpu: str | None = None
    at_oom: AtOom | None = None
    rank_peaks: tuple[int, ...] | None = None
    card_peaks: Mapping[str, int] | None = None  # if one process used several cards
    observed: Observed | None = None
    breakdown: Mapping[str, int] | None = None
    attribution: Attribution | None = None
    findings: tuple[Finding, ...] = ()
    advice: Advice | None = None
    held_back: HeldBack | None = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    caveats: tuple[Caveat, ...] = ()

    @property
    def verdict(self) -> Verdict | None:
        """Nothing else decides whether a job fits. None without a card, or without a figure."""
        if self.environment.gpu_memory is None or self.status not in ("ok", "oom"):
            return None
        effects = {caveat.kind.effect for caveat in self.caveats}
        if self.status == "oom" or Effect.DOES_NOT_FIT in effects or self.step_without_room:
            return Verdict.DOES_NOT_FIT
        # What was counted has fitted, since the allocator gave it. Allowances were never asked for.
        lacks_room = self.allowances and (self.headroom or 0) < 0
        if lacks_room or effects & {Effect.UNCERTAIN, Effect.UNCERTAIN_ELSEWHERE}:
            return Verdict.UNCERTAIN
        was_ended = self.coverage is not None and self.coverage.ended_by is not Ending.ITSELF
        return Verdict.FITS_SO_FAR if was_ended or Effect.FITS_SO_FAR in effects else Verdict.FITS

    @property
    def has_fitted(self) -> bool:
        """All that ran did, beyond doubt. A search or a trial can ask for no more."""
        if self.coverage and self.coverage.was_cut_short:
            return False
        what_ran = tuple(c for c in self.caveats if c.kind.effect is not Effect.UNCERTAIN_ELSEWHERE)
        return replace(self, caveats=what_ran).verdict in (Verdict.FITS, Verdict.FITS_SO_FAR)

    @property
    def step_without_room(self) -> int | None:
        """Of a job that was ended early: the one at which its leak fills the card, if it has it."""
        done, card = self.coverage, self.environment
        leak = sum(line.bytes for line in self.attribution.leaks) if self.attribution else 0
        if not (leak and done and done.total_steps and self.peak_allocated and card.gpu_memory):
            return None
        room = card.gpu_memory - (card.context_allowance or 0) - self.peak_allocated
        step = done.steps + max(room, 0) // leak + 1
        return step if step <= done.total_steps else None

    @property
    def why_out_of_memory(self) -> str | None:
        """The need beside the card. One that is below the card's size takes some explaining."""
        need, card = self.needed_allocated, self.environment.gpu_memory
        if need is None or card is None:
            return None
        context = self.environment.context_allowance or 0
        text = f"it needs {format_bytes(need)}, and the card has {format_bytes(card)}"
        if need > card:
            return text
        text += f", of which the CUDA context takes {format_bytes(context)}"
        if need + context <= card:
            spare = format_bytes(card - context - need)
            text += f"; the other {spare} were lost to the allocator's fragments and rounding"
        return text

    @property
    def paged_out(self) -> int:
        """How much of a paged optimizer's state the card has no room for at the peak."""
        if self.headroom is None or not self.peak_managed:
            return 0
        return max(0, self.peak_managed - max(0, self.headroom))

    @property
    def objection(self) -> Caveat | None:
        """The caveat that says that it does not fit, or else one that casts doubt on that."""
        against = (each for each in self.caveats if each.kind.effect < Effect.FITS_SO_FAR)
        return min(against, key=lambda caveat: caveat.kind.effect, default=None)

    def has_caveat(self, *kinds: CaveatKind) -> bool:
        return any(caveat.kind in kinds for caveat in self.caveats)

    @property
    def allowances(self) -> int:
        """The most that is allowed for workspaces that were not counted, and for NCCL."""
        return (self.workspace_allowance or 0) + max(self.environment.nccl_allowance or [0])

    @property
    def is_lower_bound(self) -> bool:
        """True if a library's workspace is missing; `workspace_allowance` is then set."""
        return self.has_caveat(CaveatKind.WORKSPACE) and not self.rests_on_a_made_up_size

    @property
    def rests_on_a_made_up_size(self) -> bool:
        """Then the peak on a card can be lower too."""
        if self.attribution:
            return self.attribution.peak.made_up > 0
        return self.has_caveat(CaveatKind.MADE_UP_SHAPE)

    @property
    def headroom(self) -> int | None:
        """The card's memory, less peak reserved, the context and the most of each allowance."""
        card = self.environment
        if self.peak_reserved is None or card.gpu_memory is None:
            return None
        return (
            card.gpu_memory - (card.context_allowance or 0) - self.allowances - self.peak_reserved
        )

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON holds it."""
        record: dict[str, Any] = json.loads(json.dumps({"verdict": self.verdict, **asdict(self)}))
        for phase in RARE_PHASES:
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
