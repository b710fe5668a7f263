"""Notes each run of Python's garbage collector that frees much memory on the device."""

import gc
import linecache
import sys
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

from memkit.common.sizes import MIB
from memkit.compat import allocator, cuda
from memkit.probes.attribution.replay import allocated_blocks

_LEAST_FREED = 4 * MIB
_MOST_KEPT = 200


class Collection(NamedTuple):
    start: int  # in allocations and frees
    time: int  # of its end
    freed: int
    survivors: frozenset[tuple[int, int]]  # each block's address and requested size


class CollectionWatch:
    """It starts no collection while figures are taken, which that would change."""

    def __init__(self, device_index: int) -> None:
        self._index, self._before, self._start = device_index, 0, 0
        self.most_freed_unasked = 0
        self.collections: deque[Collection] = deque(maxlen=_MOST_KEPT)

    def install(self) -> ExitStack:
        undo = ExitStack()
        gc.callbacks.append(self._note)
        undo.callback(gc.callbacks.remove, self._note)
        return undo

    def collect_the_rest(self) -> None:
        """At the end. Only if cycles were seen before: any finished program leaves some."""
        if len(self.collections) > 1:
            gc.collect()

    def _note(self, stage: str, details: dict[str, int]) -> None:
        if (stage == "stop" and not details["collected"]) or cuda.was_started_before_fork():
            return
        allocated, time = allocator.read_totals(self._index)
        if stage == "start":
            self._before, self._start = allocated, time
        elif self._before - allocated >= _LEAST_FREED:
            blocks = allocated_blocks(allocator.take_segments(self._index))
            survivors = frozenset((block["address"], block["requested_size"]) for block in blocks)
            freed = self._before - allocated
            caller = sys._getframe(1)
            if "collect(" not in linecache.getline(caller.f_code.co_filename, caller.f_lineno):
                self.most_freed_unasked = max(self.most_freed_unasked, freed)
            self.collections.append(Collection(self._start, time, freed, survivors))
