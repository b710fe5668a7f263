"""What the rules look at."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from memkit.common.sizes import MIB
from memkit.probes.attribution.garbage import Collection
from memkit.probes.attribution.replay import Block, StepHistory
from memkit.probes.attribution.settings import Settings
from memkit.probes.attribution.shapes import Shapes
from memkit.probes.attribution.surveys import Surveys
from memkit.probes.callers import Site
from memkit.records.attribution import Line
from memkit.records.measurement import PhasePeaks

# Below both, a cure is not worth a reader's time.
_LEAST_BYTES, _LEAST_SHARE = 16 * MIB, 0.1


class Typical(NamedTuple):
    """A command's median step, beside that of its peak."""

    peak: int
    inputs: str | None
    inputs_at_peak: str | None
    input_ratio: float  # of their elements


@dataclass(frozen=True, kw_only=True)
class Evidence:
    history: StepHistory  # of the step with the peak
    time: int  # of the peak
    phase: str
    alive: Sequence[Block]  # then, but for those whose size is made up
    made_up_bytes: int  # the most of those at once, in that step
    steps: int  # that ran
    phase_peaks: PhasePeaks
    peak_reserved: int
    leaks: tuple[Line, ...]
    leaking_steps: int
    shapes: Shapes
    collections: Sequence[Collection]
    sharded_over: int  # ranks, under FSDP; otherwise 1
    surveys: Surveys
    settings: Settings
    has_recomputed: bool  # a module, during a backward
    training_lines: Set[Site | None]  # that have called a model just before a backward
    fallbacks: Mapping[Site | None, str]  # why the compiled function that a line calls is not
    first_step: StepHistory | None
    typical: Typical | None

    def matters(self, size: int, share: float = _LEAST_SHARE) -> bool:
        return size >= max(_LEAST_BYTES, share * self.history.peak)


def total(blocks: Iterable[Block]) -> int:
    return sum(block.requested for block in blocks)


def main_source(blocks: Iterable[Block]) -> str | None:
    """The user's line with the most bytes among these."""
    sizes: Counter[str] = Counter()
    for block in blocks:
        if block.site is not None:
            sizes[str(block.site)] += block.requested
    return max(sizes, key=sizes.__getitem__, default=None)


def within_library(blocks: Sequence[Block]) -> str:
    """As in " (in transformers/loss/loss_utils.py:38)", or nothing."""
    largest = max(blocks, key=lambda block: block.requested)
    inner = largest.library_site
    return f" (in {inner})" if inner is not None and inner != largest.site else ""
