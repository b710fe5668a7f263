"""Why the allocator has reserved more than was ever allocated."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator

from memkit.common.sizes import MIB, format_bytes
from memkit.compat.allocator import settings_variable
from memkit.probes.attribution.replay import LARGEST_SMALL, Block, StepHistory
from memkit.probes.findings.evidence import Evidence, main_source
from memkit.records.attribution import Finding

# The allocator's own segments and pages leave less than this free in any run.
_LEAST_GAP, _LEAST_SHARE = 512 * MIB, 0.2
_LARGE_PAGE, _SMALL_PAGE = 20 * MIB, 2 * MIB


def fragmentation(seen: Evidence) -> Iterator[Finding]:
    history = seen.history
    least = max(_LEAST_GAP, _LEAST_SHARE * seen.peak_reserved)
    if seen.peak_reserved - history.peak < least or seen.matters(seen.made_up_bytes):
        return
    expandable = _reserved_with_expandable_segments(history)
    is_expandable = any(segment.is_expandable for segment in history.segments)
    limit = history.sizes.max_split_size
    if seen.peak_reserved - expandable < least or (is_expandable and limit is None):
        return
    cause, pinning = _main_cause(seen)
    setting = f"{settings_variable()}=expandable_segments:True" + (" alone" if limit else "")
    message = (
        f"fragmentation: {format_bytes(seen.peak_reserved)} is reserved for a peak of "
        f"{format_bytes(history.peak)}, mostly since {cause}. With {setting} about "
        f"{format_bytes(expandable)} would be, by a simulation of this step"
    )
    source = main_source(pinning or seen.alive)
    yield Finding("fragmentation", seen.peak_reserved - expandable, source, message)


def _main_cause(seen: Evidence) -> tuple[str, list[Block]]:
    """Of the memory that is free at the peak; and the blocks that stand in its way."""
    segments = sorted(seen.history.segments)
    starts, inside = [segment.address for segment in segments], defaultdict(list)
    for block in seen.alive:
        inside[bisect_right(starts, block.address) - 1].append(block)
    streams: Counter[int] = Counter()
    for index, segment in enumerate(segments):
        streams[segment.stream] += sum(block.size for block in inside[index])
    limit = seen.history.sizes.max_split_size
    free: Counter[str] = Counter()
    pinning: dict[str, list[Block]] = defaultdict(list)
    for index, segment in enumerate(segments):
        room = segment.size - sum(block.size for block in inside[index])
        if segment.stream != streams.most_common(1)[0][0]:
            cause = "free memory belongs to other streams, and is used again only by those"
        elif limit is not None and room >= limit:
            cause = (
                f"free blocks above max_split_size_mb ({limit // MIB}) are not split for smaller "
                "tensors, and so are not used again"
            )
        elif inside[index]:
            cause = "tensors that stay alive hold the free parts of their segments apart"
        else:
            cause = "whole segments are cached for sizes that were asked for at other times"
        free[cause] += room
        pinning[cause] += inside[index]
    cause = free.most_common(1)[0][0]
    # Those that were kept from earlier rounds, and not the ones in use.
    return cause, [block for block in pinning[cause] if block.died is None]


def _reserved_with_expandable_segments(history: StepHistory) -> int:
    """Each stream has a range for small blocks and one for large ones, which grows by pages."""
    ranges: dict[tuple[int, bool], _Range] = defaultdict(_Range)
    for block, came in [*((block, True) for block in history.before), *history.changes]:
        own = ranges[block.stream, block.size > LARGEST_SMALL]
        if came:
            own.take(block, history.sizes.rounded(block.requested))
        else:
            own.give_back(block)
    reserved = 0
    for (_, is_large), own in ranges.items():
        page = _LARGE_PAGE if is_large else _SMALL_PAGE
        reserved += -(-own.highest // page) * page
    return reserved


class _Range:
    """A request gets the smallest gap that it fits, or else goes on top."""

    def __init__(self) -> None:
        self.highest = self._top = 0
        self._gaps: dict[int, int] = {}  # each one's end, by its start
        self._starts: dict[int, int] = {}  # and the reverse
        self._places: dict[Block, tuple[int, int]] = {}

    def take(self, block: Block, size: int) -> None:
        fitting = [(end - start, start) for start, end in self._gaps.items() if end - start >= size]
        if fitting:
            end = self._close_gap(start := min(fitting)[1])
            if start + size < end:
                self._gaps[start + size], self._starts[end] = end, start + size
        else:
            start, self._top = self._top, self._top + size
            self.highest = max(self.highest, self._top)
        self._places[block] = start, start + size

    def give_back(self, block: Block) -> None:
        start, end = self._places.pop(block)
        if start in self._starts:
            self._close_gap(start := self._starts[start])
        if end in self._gaps:
            end = self._close_gap(end)
        if end == self._top:
            self._top = start
        else:
            self._gaps[start], self._starts[end] = end, start

    def _close_gap(self, start: int) -> int:
        del self._starts[end := self._gaps.pop(start)]
        return end
