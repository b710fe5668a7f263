"""Why a figure may differ from a GPU's, and what each reason does to the verdict and the gate.

docs/caveats.md is made from CaveatKind: a member's text says what happened, and then what to do.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from typing import Self


class Effect(IntEnum):
    """The weightiest first. The first four decide `Measurement.verdict`."""

    DOES_NOT_FIT = auto()
    UNCERTAIN = auto()
    UNCERTAIN_ELSEWHERE = auto()  # what ran has fitted; another branch, rank or card may not
    FITS_SO_FAR = auto()
    MAY_CHANGE_A_FIGURE = auto()
    SELDOM_MATTERS = auto()
    NONE = auto()


class CaveatKind(StrEnum):
    effect: Effect
    left_out: str  # if a part of the job was; the gate refuses runs of which only one had that

    def __new__(
        cls, name: str, effect: Effect = Effect.MAY_CHANGE_A_FIGURE, left_out: str = ""
    ) -> Self:
        kind = str.__new__(cls, name)
        kind._value_, kind.effect, kind.left_out = name, effect, left_out
        return kind

    OOM_CAUGHT = "oom-caught", Effect.UNCERTAIN, "a caught out-of-memory error"
    """The card ran out of memory, and your code went on. Check what it left out after that."""
    SPILLED = "spilled", Effect.DOES_NOT_FIT, "layers left off the card"
    """A loader with `device_map="auto"` put layers on the CPU or the disk. Take a larger card."""
    CROWDED_CARD = "crowded-card", Effect.DOES_NOT_FIT
    """Processes that run at once need more than their card has. Run them in turn, or apart."""
    TIGHT_CARD = "tight-card", Effect.UNCERTAIN
    """Processes on one card fit only if their caches or peaks do not meet. Run them in turn."""
    TIGHT_FIT = "tight-fit", Effect.UNCERTAIN
    """A fast-forwarded job only just fits. Set `expandable_segments`, or pass `--every-step`."""
    MADE_UP_CHOICE = "guessed-choice", Effect.UNCERTAIN_ELSEWHERE
    """A made-up value chose a branch or a size. Force the costlier choice, and measure that."""
    ENDED_EARLY = "ended-early", Effect.UNCERTAIN_ELSEWHERE
    """A trainer stopped before its last step, maybe for a made-up value. Turn that callback off."""
    UNLIKE_RANKS = "unlike-ranks", Effect.UNCERTAIN_ELSEWHERE
    """Ranks differ, and not all of them ran. Pass `--ranks all`."""
    SKIPPED_PEAK = "skipped-peak", Effect.UNCERTAIN_ELSEWHERE
    """A skipped call may hold the peak, and the job could not run again. Pass `--every-step`."""
    SMALLER_CARD = "smaller-card", Effect.UNCERTAIN_ELSEWHERE
    """The card's name has a smaller size too, on which the job may not fit. Name your size."""
    OTHER_GPU = "other-gpu", Effect.MAY_CHANGE_A_FIGURE, "memory on another GPU"
    """One process used several cards. The figures are the fullest's; `card_peaks` has each."""
    NO_EVALUATION = "no-evaluation", Effect.FITS_SO_FAR
    """The run was ended before any evaluation. Let the whole job run."""
    VARIED_SHAPES = "varied-shapes"
    """Inputs changed shape, and the run was ended early. Let the whole job run."""
    ONE_STEP = "one-step"
    """Only one step ran, so the optimizer's state was not there for a forward. Run three."""
    FEW_STEPS = "few-steps"
    """The script ended before it had made the steps that were asked for. Give it more data."""
    PARTIAL = "partial"
    """The script failed, and this is its peak until then. Mend the error, and measure again."""
    FRAGMENTS = "fragments"
    """A fast-forwarded job failed for fragments. Set `expandable_segments`, and run it again."""
    NO_NEED = "no-need"
    """After an OOM, the run without a limit failed or was cut short. See the message for why."""
    NO_SMALLEST_CARD = "no-smallest-card"
    """After an OOM, the search for a card was cut short or failed. Run it again, for longer."""
    SEVERAL_PROCESSES = "several-processes"
    """Those that ran at once on one card are added up. The tables are the highest one's."""
    WORKSPACE = "workspace"
    """A library's workspace is not known, so the peak is a lower bound. Add the allowance."""
    ENGINE_FALLBACK = "engine-fallback"
    """cuDNN's workspace did not fit, so torch took a leaner engine. A larger card takes more."""
    CUDNN_BENCHMARK = "cudnn-benchmark"
    """With `cudnn.benchmark`, timing picks the engine. Leave room for the message's range."""
    CUDNN_TRIAL = "cudnn-trial"
    """This cuDNN cannot size workspaces for this card without a GPU. Try another release."""
    MADE_UP_SHAPE = "guessed-shape"
    """A tensor's size depends on made-up values. Measure with the largest size that can occur."""
    UNCHECKED_ASSERTION = "unchecked-assertion"
    """A made-up value decided an `assert`. Run it on a GPU or the CPU to have it checked."""
    ZEROS_ON_HOST = "zeros-on-host"
    """A module ran on the CPU with weights that were left out. Pass `--real-weights`."""
    UNKNOWN_CALL = "unknown-call"
    """The null device lacks a CUDA call. If the run failed for it, measure on a GPU."""
    TIMING = "timing"
    """torch.compile chooses by timing kernels, and the likely outcome was taken. Leave room."""
    COLD_COMPILE = "cold-compile"
    """torch.compile compiled during the run, which raises its first step. Run it again."""
    CUDA_GRAPH = "cuda-graph"
    """A CUDA graph's memory is allocated only while it is recorded. Go by reserved memory."""
    COLLECTOR = "collector"
    """The peak depends on when Python's garbage collector runs. Break the reference cycle."""
    PIPELINE = "pipeline"
    """This rank is a pipeline's stage, and others may peak higher. Pass `--ranks all`."""
    ABSENT_RANK = "absent-rank"
    """A rank that would have sent objects did not run. Add it to `--ranks`."""
    EXTENSION = "extension"
    """The script failed for want of a compiled extension. The message says what to do."""
    WITHOUT_EXTENSION = "without-extension"
    """The job would use a package that is not installed here. If it will have it, pass `--with`."""
    HUB_KERNELS = "hub-kernels"
    """transformers could not fetch its kernels, so torch's ran. Measure with the hub in reach."""
    SET_ASIDE = "set-aside"
    """The run had the allowances taken off the card, to show that it fits. Nothing needs doing."""
    CPU = "cpu"
    """These are the CPU's figures, and CUDA's kernels keep other tensors. Name a card."""
    CHECKPOINTED_REGION = "checkpointed-region"
    """`SavedTensorTracker` sees only the region's inputs. Use `measure` for backward's peak."""
    MADE_UP_VALUE = "guessed-value", Effect.SELDOM_MATTERS
    """A made-up value was read. That is harmless for logging; check the line if it is a branch."""
    EVENT_TIMING = "event-timing", Effect.SELDOM_MATTERS
    """Reserved memory depends on how far the host runs ahead. The figure is the high end."""
    DISTRIBUTED = "distributed", Effect.SELDOM_MATTERS
    """One rank ran, on a fake process group. Go by the headroom, which allows for NCCL."""
    OTHER_SIZE = "other-size", Effect.NONE
    """The card's name has a smaller size too, and the message has the verdict for that."""
    STAND_IN = "stand-in", Effect.NONE
    """memkit stood in for an extension. The GPU machine needs what the message names."""
    MISSED_PATCH = "missed-patch", Effect.NONE
    """A library lacks a function that memkit patches. Install a release that memkit has tested."""
    OPAQUE_WORK = "opaque-work", Effect.NONE
    """Some FLOPs were not counted. Memory is not affected; take the step's time as too low."""
    NO_WORK = "no-work", Effect.NONE
    """Work and time are missing, since their counter could not be compiled. Install g++."""
    NO_ATTRIBUTION = "no-attribution", Effect.NONE
    """The peak is right, but has no breakdown. Remove the cause that the message names."""
    UNREAD_WEIGHTS = "unread-weights", Effect.NONE
    """Large weights were not downloaded or read. Pass `--real-weights` if you need them."""
    CHECKPOINT = "checkpoint", Effect.NONE
    """Made-up weights were not saved. Nothing needs doing."""
    HELD_BACK = "held-back", Effect.NONE
    """What the command wrote was held back. `--allow-writes DIR` makes changes beneath DIR real."""
    REFUSED_REQUEST = "refused-request", Effect.NONE
    """A request could have changed something, and was not sent. `--allow-network HOST` sends it."""


@dataclass(frozen=True)
class Caveat:
    """One reason why a figure may differ from a GPU's. `source` is "file:line" where one exists.

    It is the user's line, and `through` the line of a library that it led to.
    """

    kind: CaveatKind
    message: str
    source: str | None = None
    count: int = 1
    through: str | None = None

    @property
    def place(self) -> str | None:
        return f"{self.source} (in {self.through})" if self.through else self.source

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.source else self.message
