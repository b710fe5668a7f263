"""Decides when to look for what holds memory: only while that grows, since looking takes time."""

from collections import deque

from memkit.common.sizes import MIB
from memkit.compat import allocator
from memkit.probes.attribution.holders import Survey, survey
from memkit.probes.attribution.replay import Block, live_blocks

_MOST_SURVEYS, _MOST_KEPT = 24, 8
_FIRST_ROUND, _LEAST_GROWTH = 3, 8 * MIB


class Surveys:
    def __init__(self, device_index: int) -> None:
        self._index, self._taken = device_index, 0
        self.every: deque[Survey] = deque(maxlen=_MOST_KEPT)
        self.latest: Survey | None = None  # of those between steps
        self.blocks: list[Block] = []  # that were alive then
        self._rounds: dict[int, tuple[int, int, int]] = {}  # by model: count, first and last level

    def take(self) -> Survey | None:
        self._taken += 1
        if self._taken > _MOST_SURVEYS:
            return None
        self.every.append(survey(allocator.read_totals(self._index)[1], "cuda"))
        return self.every[-1]

    def take_between_steps(self) -> None:
        if found := self.take():
            self.latest = found
            self.blocks = list(live_blocks(allocator.take_segments(self._index), {}).values())

    def note_call(self, model: int, allocated: int) -> None:
        """Looks at the third call in a row that finds more memory, and at a few later ones."""
        count, first, last = self._rounds.get(model, (0, allocated, allocated))
        count, first = (count + 1, first) if allocated > last else (0, allocated)
        self._rounds[model] = count, first, allocated
        is_due = count in (_FIRST_ROUND, 4 * _FIRST_ROUND, 16 * _FIRST_ROUND, 256 * _FIRST_ROUND)
        if is_due and allocated - first >= _LEAST_GROWTH:
            self.take()

    def end_step(self) -> None:
        self._rounds.clear()
