"""How memory grows with the batch, as far as the runs so far show it."""

import math
from collections.abc import Mapping
from dataclasses import astuple

from memkit.records.caveats import CaveatKind
from memkit.records.measurement import Measurement, PhasePeaks

_ROUNDING = 1.05  # by which a need may exceed its line


def grew_freely(result: Measurement) -> bool:
    """Once memory has run out, peaks can fall as the batch grows, and so give no slope."""
    is_whole = result.status == "ok" and result.objection is None
    return is_whole and not result.has_caveat(CaveatKind.ENGINE_FALLBACK)


def phase_peaks(result: Measurement) -> tuple[int | None, ...]:
    return astuple(result.phase_peaks or PhasePeaks())


class Growth:
    """A line for each phase: through the largest run, and one that is well below it."""

    def __init__(self, results: Mapping[int, Measurement]) -> None:
        """`results` is not empty."""
        self._high = max(results)
        self._low = max((b for b in results if b <= 0.75 * self._high), default=min(results))
        self._first, self._last = results[self._low], results[self._high]

    @property
    def unused(self) -> float:
        """The share of reserved memory that the largest run had not allocated at its peak."""
        return 1 - (self._last.peak_allocated or 0) / (self._last.peak_reserved or 1)

    def allowances_at(self, batch: int) -> int:
        before, after = self._first.allowances, self._last.allowances
        slope = max(after - before, 0) / max(self._high - self._low, 1)
        return round(after + slope * (batch - self._high))

    def reach(self) -> float:
        """The batch at which allocated memory fills the card. Fragments end a search before it."""
        return self._batch_that_takes(self._room)

    def reach_in_proportion(self) -> float:
        """The least that `reach` can be, since memory grows no faster than the batch."""
        return self._high * self._room / (self._last.peak_allocated or 1)

    def explains(self, batch: int, failed: Measurement) -> bool:
        """False if it wanted more at its OOM than the lines allow, or in a step that they lack."""
        moment, done = failed.at_oom, self._last.coverage
        if moment and done and (moment.step or 0) > done.steps:
            return False
        wanted = moment.wanted if moment else self._room
        return self._batch_that_takes(wanted / _ROUNDING) <= batch

    @property
    def _room(self) -> int:
        return (self._last.headroom or 0) + (self._last.peak_reserved or 0)

    def _batch_that_takes(self, size: float) -> float:
        first, last, batch = self._first, self._last, math.inf
        for before, after in zip(phase_peaks(first), phase_peaks(last), strict=True):
            if before is not None and after is not None and after > before:
                added = after - before + max(last.allowances - first.allowances, 0)
                batch = min(batch, self._high + (size - after) * (self._high - self._low) / added)
        return batch
