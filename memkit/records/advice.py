"""Changes that memkit can make to a workload from outside, and what running each has shown."""

from dataclasses import dataclass
from enum import Enum


class Change(Enum):
    """From the least invasive to the most: its name, and what it does to training's numbers."""

    EXPANDABLE_SEGMENTS = "expandable segments", "same"
    FUSED_OPTIMIZER = "fused optimizer", "rounding"
    FUSED_LOSS = "fused loss", "rounding"
    CHECKPOINTING = "gradient checkpointing", "same"
    HALF_BATCH = "half the micro-batch", "rounding"
    BATCH_OF_ONE = "a micro-batch of one", "rounding"
    SHARDING = "more sharding", "rounding"
    OFFLOAD = "offload", "rounding"
    BF16_AUTOCAST = "bf16 autocast", "changed"
    EIGHT_BIT_OPTIMIZER = "8-bit optimizer", "changed"
    LENGTH_CAP = "a cap on the length", "changed"
    LORA = "LoRA", "changed"
    QLORA = "QLoRA", "changed"

    def __init__(self, title: str, numbers: str) -> None:
        self.title, self.numbers = title, numbers


# These can be made to any loop. The others are settings of a trainer.
FOR_ANY_LOOP = (
    *(Change.EXPANDABLE_SEGMENTS, Change.FUSED_OPTIMIZER, Change.CHECKPOINTING),
    *(Change.BF16_AUTOCAST, Change.EIGHT_BIT_OPTIMIZER),
)


@dataclass(frozen=True)
class Application:
    """What a worker has done about a change: the edit that does the same, or why it could not."""

    change: Change
    was_applied: bool
    text: str  # a line for each key


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One run with these changes. Without figures, `problem` says why."""

    changes: tuple[str, ...]
    edits: tuple[str, ...] = ()  # the line or flag for each
    numbers: str = "same"  # that training gives: "same", "rounding" or "changed"
    peak_allocated: int | None = None
    peak_reserved: int | None = None
    saves_allocated: int | None = None  # negative if it costs
    saves_reserved: int | None = None
    time_ratio: float | None = None  # of the whole job's estimate, or else of a step's
    cut_share: float | None = None  # of the samples, by a cap on the length
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Advice:
    """If the job did not fit, `trials` ran on a card without a limit, and `fitting` on its own."""

    trials: tuple[Trial, ...] = ()  # one change each
    fitting: Trial | None = None  # the least invasive set that was found to fit
    problem: str | None = None  # why there are no trials, or why no set fits
