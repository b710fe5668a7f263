"""The calls that have run in one situation, and whether a new one can take more than they did.

Levels are bytes that were asked for, since the allocator's padding depends on chance.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from memkit.worker.skipping.dimensions import Sizes

_MOST_RECORDS = 64
_MOST_CATEGORIES = 8  # a trait with more values than this is data, and no switch
_TOLERANCE = 0.001  # of the peak
_NEAR_THE_LIMIT = 0.9  # of the card
_WARM_CALLS_WITH_CHANCE = 32
_FIRST_AUDIT, _LONGEST_UNAUDITED = 8, 1000

Categories = defaultdict[int, set[Hashable]]  # the values that each trait has had


class Inputs(NamedTuple):
    sizes: Sizes  # of all their dimensions
    # What is known of their values. That counts only for a model that reads values on the host.
    traits: tuple[Hashable, ...] = ()  # may choose a branch, as a mask without a zero does
    amounts: Sizes = ()  # may choose a size, as the count of labels does


@dataclass(eq=False)
class Record:
    """A call that ran. Rises are above the level at its start."""

    inputs: Inputs
    level: int
    forward_rise: int = 0
    rise: int = 0  # until its backward has ended, if it has one
    backward_rise: int = 0  # above the level at the start of that
    held: int = 0  # by its graph, apart from its inputs and outputs
    cached: int = 0  # by autocast
    left: int = 0  # by its backward, in an engine's buffers
    used_outputs: frozenset[int] = frozenset()  # those that its backward came through


class History:
    def __init__(
        self, warm_calls: int, capacity: int, categories: Categories | None = None
    ) -> None:
        """`capacity` is what the card has for tensors. Others may share the `categories`."""
        self._warm_calls, self._capacity = warm_calls, capacity
        self.reads_flags = self.reads_counts = False
        self._records: list[Record] = []
        self._recorded = self._calls = 0
        self._next_audit = _FIRST_AUDIT
        self._categories = defaultdict(set) if categories is None else categories
        self._highest = 0
        self.slack = 0  # the most by which a call has risen above one that covered it
        self.highest_skipped = 0  # that a skipped call can have reached, but for the slack
        self.growth = Growth()

    @property
    def tolerance(self) -> int:
        room = max(0, self._capacity - self._highest)
        return int(min(_TOLERANCE * self._highest, room / 8))

    def note_chance(self) -> None:
        """The call draws random numbers on the host, as for dropping layers."""
        self._warm_calls = max(self._warm_calls, _WARM_CALLS_WITH_CHANCE)

    def add(self, record: Record) -> None:
        for place, trait in enumerate(record.inputs.traits):
            if len(self._categories[place]) <= _MOST_CATEGORIES:
                self._categories[place].add(trait)
        if cover := self.tightest_cover(record.inputs):
            self.slack = max(self.slack, record.forward_rise - cover.forward_rise)
        self._recorded += 1
        self._highest = max(self._highest, record.level + record.rise)
        self._records = [
            each
            for each in self._records
            if (each.inputs, each.used_outputs) != (record.inputs, record.used_outputs)
        ]
        self._records.append(record)
        if len(self._records) > _MOST_RECORDS:
            self._records.remove(min(self._records, key=lambda each: each.rise))

    def is_new(self, used_outputs: frozenset[int]) -> bool:
        return not any(used_outputs <= each.used_outputs for each in self._records)

    def forget_records(self) -> None:
        self._records, self._highest = [], 0

    def reason_to_skip(self, inputs: Inputs, level: int) -> Record | None:
        """A call that had inputs at least as large, if that shows this one to set no new peak."""
        self._calls += 1
        if self._calls >= self._next_audit:  # it shows whatever has changed unseen
            self._next_audit += min(self._next_audit, _LONGEST_UNAUDITED)
            return None
        if self._recorded < self._warm_calls or self.growth.forbids_skipping(self.tolerance):
            return None
        if (cover := self.tightest_cover(inputs)) is None:
            return None
        reach = level + cover.rise + self.slack
        # There, a smaller batch can fail where a larger one has not, for its blocks' sizes.
        is_tight = reach > _NEAR_THE_LIMIT * self._capacity and cover.inputs.sizes != inputs.sizes
        if is_tight or reach > self._highest + self.tolerance:
            return None
        return cover

    def tightest_cover(self, inputs: Inputs, used: frozenset[int] | None = None) -> Record | None:
        """With `used`, of those whose backward came through these outputs at least."""
        alike = (each for each in self._records if not used or used <= each.used_outputs)
        covers = (each for each in alike if self._covers(each.inputs, inputs))
        return min(
            covers, key=lambda each: (each.inputs.sizes != inputs.sizes, each.rise), default=None
        )

    def _covers(self, earlier: Inputs, now: Inputs) -> bool:
        if not all(map(operator.ge, earlier.sizes, now.sizes)):
            return False
        if self.reads_counts and not all(map(operator.ge, earlier.amounts, now.amounts)):
            return False
        return not (self.reads_flags or self.reads_counts) or all(
            first == second or len(self._categories[place]) > _MOST_CATEGORIES
            for place, (first, second) in enumerate(zip(earlier.traits, now.traits, strict=False))
        )


class Growth:
    """What stays allocated from one call to the next. Blocks show that even if shapes vary.

    A script that keeps each output keeps a stand-in too. What a model keeps, skipping would hide.
    """

    def __init__(self) -> None:
        self._last: tuple[int, int] | None = None
        self._after_running: deque[tuple[int, int]] = deque(maxlen=2)  # blocks and bytes
        self._after_skipping: deque[int] = deque(maxlen=2)
        self.was_skipped = False  # the last call

    def note_call(self, blocks: int, level: int) -> int:
        """Gives the bytes that skipping the last call has hidden."""
        last, self._last = self._last, (blocks, level)
        was_skipped, self.was_skipped = self.was_skipped, False
        if last is None:
            return 0
        if not was_skipped:
            self._after_running.append((blocks - last[0], level - last[1]))
            return 0
        self._after_skipping.append(blocks - last[0])
        return max(0, *(size for _, size in self._after_running)) if self._is_hidden else 0

    def forbids_skipping(self, tolerance: int) -> bool:
        is_fast = self._blocks > 0 and min(size for _, size in self._after_running) > tolerance
        return is_fast or self._is_hidden

    @property
    def _blocks(self) -> int:
        return min(count for count, _ in self._after_running) if len(self._after_running) > 1 else 0

    @property
    def _is_hidden(self) -> bool:
        return self._blocks > max(0, max(self._after_skipping, default=self._blocks))
