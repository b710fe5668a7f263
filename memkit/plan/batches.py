"""Chooses the batch to try next, so that few runs find the largest that fits."""

import math
import operator
from dataclasses import astuple, fields

from memkit.records.caveats import CaveatKind
from memkit.records.measurement import Measurement, PhasePeaks, Verdict

LARGEST_BATCH = 2**24
_LONGEST_LEAP = 64  # times the largest batch so far; rounding hides the slope of tiny ones


def _grew_freely(result: Measurement) -> bool:
    """Once memory has run out, peaks can fall as the batch grows, and so give no slope."""
    is_whole = result.status == "ok" and result.objection is None
    return is_whole and not result.has_caveat(CaveatKind.ENGINE_FALLBACK)


class BatchSearch:
    """Two small runs give each phase's bytes per sample, and so an estimate.

    From the estimate it steps outwards, ever further, until one run fits and one does not. Then it
    halves what lies between them. From `must_grow_from` on, it ends at a batch that is twice an
    earlier one and takes no more memory.
    """

    wants_whole_jobs = False

    def __init__(
        self, least: int, most: int = LARGEST_BATCH, must_grow_from: int | None = None
    ) -> None:
        self._least, self._most, self._must_grow_from = least, most, must_grow_from
        self.results: dict[int, Measurement] = {}

    @property
    def stall(self) -> tuple[int, int] | None:
        """The last batch at which memory grew, and the one at which it should have."""
        if self._must_grow_from is None:
            return None
        grown, before = 0, [0] * len(fields(PhasePeaks))
        for batch in sorted(b for b, result in self.results.items() if _grew_freely(result)):
            peaks = [peak or 0 for peak in astuple(self.results[batch].phase_peaks or PhasePeaks())]
            if not grown or any(map(operator.gt, peaks, before)):
                grown, before = batch, peaks
            elif batch >= max(2 * grown, self._must_grow_from):
                return grown, batch
        return None

    @property
    def most(self) -> int:
        """No larger batch is tried, or counts."""
        return stall[0] if (stall := self.stall) else self._most

    @property
    def best(self) -> int:
        """The largest batch that has fitted, below all that have not. 0 if there is none."""
        ceiling = self._ceiling
        return max((b for b, r in self.results.items() if self._fits(r) and b < ceiling), default=0)

    @property
    def _ceiling(self) -> int:
        return min([self.most + 1, *(b for b, r in self.results.items() if not self._fits(r))])

    def _fits(self, result: Measurement) -> bool:
        return result.has_fitted

    def note(self, batch: int, result: Measurement) -> None:
        self.results[batch] = result

    def rules_out(self, batch: int) -> bool:
        return batch > self._ceiling

    def wanted(self) -> list[int]:
        """The next batch, then one for an idle core. Empty at the end."""
        best, ceiling = self.best, self._ceiling
        if ceiling <= self._least or ceiling == best + 1:
            return []
        first_two = dict.fromkeys((self._least, min(2 * self._least, self.most)))
        if small := [b for b in first_two if b not in self.results]:
            return small
        guess = min(max(self._guess(best, ceiling), best + 1), ceiling - 1)
        # The estimate's neighbour is needed if the estimate is right.
        if len(self.results) == 2 and guess + 1 < ceiling:
            return [guess, guess + 1]
        return [guess]

    def _guess(self, best: int, ceiling: int) -> int:
        estimate, middle = self._estimate(), (best + ceiling) // 2
        near = [b for b in self.results if b > max(2 * self._least, min(estimate, ceiling) / 2)]
        if not near:
            if estimate < ceiling or (ceiling > self.most and math.isfinite(estimate)):
                return int(min(estimate, best * _LONGEST_LEAP))
            return min(middle, 8 * best)
        # Fragmentation moves the end by a few percent, which for a small batch is a step of 1.
        stride = max(1 << max(len(near) - 3, 0), (best * 2 ** len(near)) // 256)
        if ceiling > self.most:
            return int(min(max(estimate, best + stride), best * _LONGEST_LEAP))
        if best not in near:
            return max(ceiling - max(stride, (ceiling * 2 ** len(near)) // 256), middle)
        return middle

    def _estimate(self) -> float:
        """Between where allocated memory reaches the card's end, and where reserved memory does.

        Short of memory, the allocator gives back what it can, but fragments stay.
        """
        ran = sorted((b, r) for b, r in self.results.items() if _grew_freely(r))[-2:]
        if len(ran) < 2:
            return math.inf
        (low, first), (high, last) = ran
        room = (last.headroom or 0) + (last.peak_reserved or 0)
        reach = math.inf
        for before, after in zip(
            *(astuple(r.phase_peaks) for r in (first, last) if r.phase_peaks), strict=True
        ):
            if before is not None and after is not None and after > before:
                reach = min(reach, high + (room - after) * (high - low) / (after - before))
        unused = 1 - (last.peak_allocated or 0) / (last.peak_reserved or 1)
        return reach * (1 - min(unused, 0.2) / 2)


class WholeJobSearch(BatchSearch):
    """For a command: a few steps give a batch. The whole job confirms it, or bisects below."""

    _stall: tuple[int, int] | None = None
    _to_confirm = 0

    @property
    def stall(self) -> tuple[int, int] | None:
        return self._stall if self.wants_whole_jobs else super().stall

    def note(self, batch: int, result: Measurement) -> None:
        super().note(batch, result)
        if not self.wants_whole_jobs and self.best and not self.wanted():
            self._stall, self._to_confirm, self.wants_whole_jobs = self.stall, self.best, True
            self.results = {b: each for b, each in self.results.items() if not each.has_fitted}

    def wanted(self) -> list[int]:
        if not self.wants_whole_jobs:
            return super().wanted()
        if self._to_confirm not in self.results:
            return [self._to_confirm]
        low, high = max(self.best, self._least - 1), min(self._ceiling, self._to_confirm + 1)
        return [(low + high) // 2] if high - low > 1 else []

    def _fits(self, result: Measurement) -> bool:
        """A job may have no end. Then a note says how much of it ran."""
        return result.has_fitted or (
            self.wants_whole_jobs and result.verdict is Verdict.FITS_SO_FAR
        )
