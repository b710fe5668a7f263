"""Chooses the batch to try next, so that few runs find the largest that fits."""

import math
import operator
from enum import Enum, auto
from typing import NamedTuple

from memkit.plan.growth import Growth, grew_freely, phase_peaks
from memkit.records.measurement import Measurement, Verdict

LARGEST_BATCH = 2**24
MOST_RUNS = 8
_WIDEST_GAP = 1.05  # if the answer may be further off than this, more runs are made after all
_LONGEST_LEAP = 256  # times the largest batch so far; rounding hides the slope of tiny ones
_MOST_FRAGMENTS = 0.2  # of a card, as a first assumption


class Scouts(Enum):
    """Quicker runs, which give the first estimate, and are no answer."""

    NONE = auto()
    FIRST_STEPS = auto()  # of the same job, so that their failures count
    LIKE_CASE = auto()  # in a script's place


class Trial(NamedTuple):
    batch: int
    is_scout: bool = False


class BatchSearch:
    """Two small runs give the batch that would fill the card. The rest bisect what lies below it.

    It goes in rounds of one or two runs, so that its answer does not depend on which ends first.
    From `must_grow_from` on, it ends at a batch that is twice an earlier one and takes no more.
    """

    def __init__(
        self,
        least: int,
        most: int = LARGEST_BATCH,
        must_grow_from: int | None = None,
        scouts: Scouts = Scouts.NONE,
    ) -> None:
        self._least, self._most, self._must_grow_from = least, most, must_grow_from
        self._scouts = scouts
        self.results: dict[int, Measurement] = {}
        self._scouted: dict[int, Measurement] = {}
        self._ended: dict[Trial, int] = {}  # with the runs that each took
        self._runs_left, self._rounds_with_a_failure = MOST_RUNS, 0
        self._round = [Trial(least, scouts is not Scouts.NONE)]

    @property
    def best(self) -> int:
        """The largest batch that has fitted, below all that have not. 0 if there is none."""
        return self._largest_fit(self.results)

    @property
    def ceiling(self) -> int:
        """The smallest batch that has not fitted, or else the first that may not be tried."""
        return min([self.most + 1, *(b for b, r in self.results.items() if not self._fits(r))])

    @property
    def most(self) -> int:
        """No larger batch is tried, or counts."""
        return stall[0] if (stall := self.stall) else self._most

    @property
    def stall(self) -> tuple[int, int] | None:
        """The last batch at which memory grew, and the one at which it should have."""
        if self._must_grow_from is None:
            return None
        grown = 0
        before: list[int] = []
        # A whole job can peak higher than its first steps, which is no growth with the batch.
        for batch, result in sorted((self.results | self._scouted).items()):
            if grew_freely(result):
                peaks = [peak or 0 for peak in phase_peaks(result)]
                if not grown or any(map(operator.gt, peaks, before)):
                    grown, before = batch, peaks
                elif batch >= max(2 * grown, self._must_grow_from):
                    return grown, batch
        return None

    def allowances_at(self, batch: int) -> int:
        """What a run at that batch will have to leave room for, as far as is known."""
        return growth.allowances_at(batch) if (growth := self._growth()) else 0

    def wanted(self) -> list[Trial]:
        """The next run, then one for an idle core. Empty at the end."""
        return [t for t in self._round if t not in self._ended and not self.rules_out(t.batch)]

    def rules_out(self, batch: int) -> bool:
        return batch > self.ceiling

    def note(self, trial: Trial, result: Measurement, runs: int = 1) -> None:
        ends_the_job = self._scouts is Scouts.FIRST_STEPS and not result.has_fitted
        is_a_hint = trial.is_scout and not ends_the_job
        (self._scouted if is_a_hint else self.results)[trial.batch] = result
        self._ended[trial] = runs
        if self.wanted():
            return
        for each in self._round:  # a moot one counts alike, whether or not it had the time to end
            self._runs_left -= 1 if self.rules_out(each.batch) else self._ended[each]
        self._rounds_with_a_failure += any(each.batch == self.ceiling for each in self._round)
        self._round = self._next_round()

    def _fits(self, result: Measurement) -> bool:
        """A job may have no end. Then a note says how much of it ran."""
        may_be_endless = self._scouts is Scouts.FIRST_STEPS
        return result.has_fitted or (may_be_endless and result.verdict is Verdict.FITS_SO_FAR)

    def _largest_fit(self, results: dict[int, Measurement]) -> int:
        ceiling = self.ceiling
        return max((b for b, r in results.items() if self._fits(r) and b < ceiling), default=0)

    def _scouts_first(self) -> bool:
        """Each whole run of a job without an end takes all of the timeout."""
        is_endless = any(self._fits(r) and not r.has_fitted for r in self.results.values())
        have_misled = any(b in self._scouted and not self._fits(r) for b, r in self.results.items())
        return is_endless and not have_misled

    def _growth(self) -> Growth | None:
        ceiling = self.ceiling
        ran, scouted = (
            {b: r for b, r in each.items() if grew_freely(r) and b <= ceiling}
            for each in (self.results, self._scouted)
        )
        if ran and scouted and not self._scouts_first():  # their slope may differ from the job's
            scouted = {min(scouted): scouted[min(scouted)]}
        return Growth(scouted | ran) if ran or scouted else None

    def _next_round(self) -> list[Trial]:
        if self.ceiling <= self._least:
            return []
        scouts_first = self._scouts_first()
        low = max(self.best, self._largest_fit(self._scouted) if scouts_first else 0)
        is_close = self._runs_left <= scouts_first and self.ceiling <= _WIDEST_GAP * low
        if self.ceiling == low + 1 or is_close:
            return [] if low == self.best else [Trial(low)]
        if (growth := self._growth()) is None:
            return [Trial(min(2 * low, (low + self.ceiling) // 2) or self._least)]
        low, failed = max(low, self._least - 1), self.results.get(self.ceiling)
        reach = growth.reach()
        if not all(map(self._fits, self._scouted.values())):
            reach = min(reach, max(self._scouted))  # a script fails about where its Case does
        if math.isinf(reach) and (trial := self._for_a_slope(growth, low, failed)):
            return [trial]
        if failed is None or low <= reach < self.ceiling:
            batches = self._below_reach(growth, low, reach, has_failed=failed is not None)
        else:
            floor = self._floor_after(failed, growth) if math.isfinite(reach) else low
            batches = self._split(max(low, min(floor, self.ceiling - 2)), self.ceiling)
        allowed = dict.fromkeys(min(batch, self.ceiling - 1) for batch in batches)
        return [Trial(batch, scouts_first) for batch in allowed]

    def _for_a_slope(self, growth: Growth, low: int, failed: Measurement | None) -> Trial | None:
        """Far enough for activations to outweigh the rest in each phase, or else one that fits."""
        if failed is None:
            last = max(self._scouted | self.results)
            leap = min(max(2 * growth.reach_in_proportion(), 2 * last), last * _LONGEST_LEAP)
            batch = int(min(leap, self.most))
            return Trial(batch, self._scouts is not Scouts.NONE) if batch > last else None
        safe = int((1 - _MOST_FRAGMENTS) * growth.reach_in_proportion())
        return Trial(safe) if low < safe < self.ceiling else None

    def _below_reach(self, growth: Growth, low: int, reach: float, has_failed: bool) -> list[int]:
        """While no failure says more than the lines do."""
        if reach < low:  # it has taken less than they say, as with a leaner engine
            return [2 * low]
        if reach > (farthest := max(low, self._least) * _LONGEST_LEAP):
            return [farthest]
        high = int(reach) + 1
        floor = int(high * (1 - min(2 * growth.unused, _MOST_FRAGMENTS)))
        if not has_failed and self._runs_left == 1:
            return [high]  # to have one that does not fit
        is_too_wide = high - low > 2**self._runs_left
        if is_too_wide and not has_failed and sum(batch >= floor for batch in self.results) >= 2:
            floor = high  # it seems to lose nothing to fragments
        return self._split(max(low, min(floor, high - 2)), high)

    def _floor_after(self, failed: Measurement, growth: Growth) -> int:
        """A batch that is likely to fit, below one that the lines said would."""
        if growth.explains(self.ceiling, failed):
            times = max(self._rounds_with_a_failure - 1, 1)
            return int(self.ceiling * (1 - _MOST_FRAGMENTS) ** times)
        # A job's longest batch can be many times its first ones.
        return 0 if self._scouts is Scouts.FIRST_STEPS else self.ceiling // 2

    def _split(self, low: int, high: int) -> list[int]:
        """In three, for two cores, if the runs suffice for that. `high` may not have run yet."""
        if high - low <= 2:
            return list(range(low + 1, high + 1))
        if high - low <= 3 ** ((self._runs_left - 1) // 2):
            return [low + round((high - low) * part / 3) for part in (1, 2)]
        return [(low + high) // 2]
