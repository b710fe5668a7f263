"""What the planner found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from memkit.records.case import Case
from memkit.records.measurement import Measurement

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

ORDER = ("checkpointing", "dtype", "optimizer", "lora_rank", "weights", "offload")
Largest = Literal["batch", "seq"]
LARGEST: tuple[Largest, ...] = ("batch", "seq")
SEQ_STEP = 128  # tokens between the sequences that are tried


def describe_cards(gpu: str, count: int) -> str:
    return f"{count} x {gpu}" if count > 1 else gpu


@dataclass(frozen=True)
class Fit:
    """`measurement` is the run at `max_batch`, and `beyond` the nearest that did not fit.

    `beyond` is None only if none was too large to try. `max_seq` is set if the sequence was
    searched instead. `case` has both, and is None for a workload of the user's own. `code` applies
    it to a `model` on the CPU, or is the whole script. The speeds are those of all ranks together.
    """

    case: Case | None
    max_batch: int
    headroom: int
    runs: int
    measurement: Measurement
    beyond: Measurement | None = field(repr=False)
    code: str = field(repr=False)
    max_seq: int | None = None
    estimated_samples_per_second: float | None = None
    estimated_tokens_per_second: float | None = None

    @property
    def gpu(self) -> str:
        return self.measurement.environment.gpu or ""


@dataclass(frozen=True, repr=False)
class Plan(Sequence[Fit]):
    """The configurations that fit: the least invasive, the smallest hardware or the fastest first.

    `gpu` is the first one's card, and `script` the file that was written for it.

    If there is none, `nearest_miss` is the most frugal one on a card without a limit, and
    `smallest_gpu` the smallest listed card on which that ran.
    """

    gpu: str
    fits: tuple[Fit, ...]
    nearest_miss: Measurement | None = None
    smallest_gpu: str | None = None
    notes: tuple[str, ...] = ()
    largest: Largest = "batch"
    is_by_speed: bool = False
    compares_hardware: bool = False
    script: str | None = None

    def __len__(self) -> int:
        return len(self.fits)

    def __iter__(self) -> Iterator[Fit]:
        return iter(self.fits)

    def __getitem__(self, index: Any) -> Any:
        if not self.fits and not isinstance(index, slice):
            raise IndexError(repr(self))
        return self.fits[index]

    def to_pandas(self) -> pandas.DataFrame:
        from memkit.report.frames import measurements_frame

        table = measurements_frame(fit.measurement for fit in self)
        names = "max_batch", "runs", "code", "max_seq", "estimated_tokens_per_second"
        return table.assign(**{name: [getattr(fit, name) for fit in self] for name in names})

    def plot(self) -> Figure:
        from memkit.report.plots import plot_plan

        return plot_plan(self)

    def _repr_html_(self) -> str:
        from memkit.report.notebook import plan_html

        return plan_html(self)

    def __repr__(self) -> str:
        from memkit.report.plan import render_plan

        return render_plan(self)
