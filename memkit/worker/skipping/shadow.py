"""The memory that skipped calls would hold now, and the times at which that may hide a peak."""

import heapq
from typing import NamedTuple

from memkit.probes.ledger import Ledger, Reading
from memkit.worker.protocol import Suspect

_MOST_SUSPECTS = 256
_TOLERANCE = 0.002  # of the peak; more than that with which calls are skipped


class Debt(NamedTuple):
    call: int  # its number
    size: int


class Shadow:
    """A level here is what is allocated, and the debts. That is at least what a real run has."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._window = ledger, ledger.open()
        self.call = 0  # the number of the latest
        self._debts: dict[object, Debt] = {}
        self._owed = 0
        self._true_peak = 0
        self._peak = 0  # since it was last taken
        self._suspects: list[Suspect] = []

    @property
    def reading(self) -> Reading:
        """The last one."""
        return self._window.first

    @property
    def level(self) -> int:
        return self.reading.requested + self._owed

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        """The likeliest first."""
        above = (each for each in self._suspects if self._is_above_the_peak(each.reach))
        return tuple(sorted(above, reverse=True))

    def take_peak(self) -> int:
        """The highest level since the last time."""
        self.update()
        peak, self._peak = self._peak, 0
        return peak

    def update(self) -> None:
        past, self._window = self._window, self._ledger.reopen(self._window)
        self._true_peak = max(self._true_peak, past.peak_requested)
        self._peak = max(self._peak, past.peak_requested + self._owed)
        if self._owed:
            self.suspect(past.peak_requested + self._owed)

    def borrow(self, size: int, call: int | None = None) -> object:
        """For that call, or the latest. Gives what `repay` takes."""
        self.update()
        self._debts[key := object()] = Debt(call or self.call, size)
        self._owed += size
        return key

    def repay(self, key: object) -> None:
        if key in self._debts:
            self.update()
            self._owed -= self._debts.pop(key, Debt(0, 0)).size

    def suspect(self, reach: float, calls: tuple[int, int] | None = None) -> None:
        """A real run may reach that level. To find out, the calls that have debts must run."""
        if self._is_above_the_peak(reach):
            first = next((debt.call for debt in list(self._debts.values())), self.call)
            new = Suspect(reach, *(calls or (first, self.call)))
            keep = heapq.heappush if len(self._suspects) < _MOST_SUSPECTS else heapq.heappushpop
            keep(self._suspects, new)

    def _is_above_the_peak(self, reach: float) -> bool:
        return reach > self._true_peak * (1 + _TOLERANCE)
