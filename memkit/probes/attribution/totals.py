"""Sums replayed blocks into the records that a Measurement holds."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from memkit.common.sizes import MIB
from memkit.probes.attribution.replay import (
    Block,
    BrokenHistoryError,
    Segments,
    StepHistory,
    allocated_blocks,
    sites_of,
)
from memkit.probes.attribution.shapes import Shapes
from memkit.probes.callers import Site, short_path
from memkit.records.attribution import KINDS, Alive, LargeTensors, Line, Moment

_MOST_LISTED, _MOST_TENSORS = 50, 10
Sites = tuple[Site | None, Site | None]
_LEAST_LEAK = 64  # bytes a step; more than a few scalars
_POINTS_IN_A_PHASE = 10
_LONGEST_CODE = 160
_FEWEST_STEPS_OF_A_LEAK = 2


def blocks_at_peak(history: StepHistory, only: Sequence[str] = ()) -> tuple[int, str, list[Block]]:
    """The time of the peak, its phase, and what was alive. `only` limits it to those phases."""
    totals = _totals(history)
    starts = [0, *(end for end, _ in history.phases)]
    moments = [
        index
        for start, (end, name) in zip(starts, history.phases, strict=False)
        if name in only
        for index in range(start + 1, end + 1)
    ]
    index = max(moments or range(len(totals)), key=totals.__getitem__)
    alive = dict.fromkeys(history.before)
    for block, came in history.changes[:index]:
        if came:
            alive[block] = None
        else:
            del alive[block]
    phase = next(name for end, name in history.phases if end >= index)
    return history.start + index, phase, list(alive)


def sum_up(alive: Sequence[Block], allocated: int, step: int, phase: str, shapes: Shapes) -> Alive:
    kinds = dict.fromkeys(KINDS, 0)
    modules: Counter[str] = Counter()
    sites: Counter[Site | None] = Counter()
    calls: Counter[Site | None] = Counter()
    library_sites: Counter[Site | None] = Counter()
    for block in alive:
        kinds[block.kind] += block.requested
        if block.kind != "library_workspace":  # whichever line multiplied first is not its cause
            modules[block.module] += block.requested
            sites[block.site] += block.requested
            calls[None if block.call == block.site else block.call] += block.requested
            library_sites[block.library_site] += block.requested
    # The history has the sizes that were asked for, and the peak those of the blocks.
    kinds["allocator_padding"] = allocated - sum(kinds.values())
    if kinds["allocator_padding"] < 0:
        raise BrokenHistoryError
    del modules[""]
    largest = dict(sorted(modules.items(), key=lambda item: (-item[1], item[0]))[:_MOST_LISTED])
    lines = _lines(sites), _lines(calls), _lines(library_sites)
    made_up = sum(block.requested for block in alive if block.has_made_up_size)
    return Alive(step, phase, kinds, largest, *lines, _large_tensors(alive, shapes), made_up)


def _large_tensors(alive: Sequence[Block], shapes: Shapes) -> tuple[LargeTensors, ...]:
    """Without weights and their state, which the modules show."""
    alike: dict[Hashable, list[Block]] = defaultdict(list)
    for block in alive:
        if not block.is_claimed and block.kind != "library_workspace" and block.requested >= MIB:
            alike[block.site, block.library_site, block.requested, block.kind].append(block)
    ranked = sorted(alike.values(), key=lambda blocks: -len(blocks) * blocks[0].requested)
    found = []
    for first, *others in ranked[:_MOST_TENSORS]:
        shape, count = shapes.of(first), 1 + len(others)
        through = first.library_site if first.library_site != first.site else None
        places = (str(site) if site else None for site in (first.site, through))
        described = (
            (shape.sizes, str(shape.dtype).removeprefix("torch.")) if shape else (None, None)
        )
        source, library = places
        found.append(
            LargeTensors(source, library, first.kind, count, count * first.requested, *described)
        )
    return tuple(found)


def timeline(history: StepHistory) -> Iterator[Moment]:
    """A few moments of each phase: the highest of each part, and the last."""
    totals = _totals(history)
    wanted: dict[int, str] = {}
    start = 0
    for end, phase in history.phases:
        width = max(1, -(-(end - start) // _POINTS_IN_A_PHASE))
        for first in range(start, end, width):
            part = range(first + 1, min(first + width, end) + 1)
            wanted[max(part, key=totals.__getitem__)] = phase
        wanted.setdefault(end, phase)
        start = end
    kinds = dict.fromkeys(KINDS, 0)
    events = [*((block, True) for block in history.before), *history.changes]
    for time, (block, came) in enumerate(events, start=1 - len(history.before)):
        sign = 1 if came else -1
        kinds[block.kind] += sign * block.requested
        kinds["allocator_padding"] += sign * (block.size - block.requested)
        if time in wanted:
            yield Moment(history.step, wanted[time], {k: size for k, size in kinds.items() if size})


def _held_by_site(segments: Segments) -> tuple[Counter[Sites], Counter[Sites]]:
    """Bytes and blocks. With the library's line, since one line of a trainer makes nearly all."""
    sizes: Counter[Sites] = Counter()
    blocks: Counter[Sites] = Counter()
    for record in allocated_blocks(segments):
        sizes[sites := sites_of(record)] += record["requested_size"]
        blocks[sites] += 1
    return sizes, blocks


def _leaks(readings: Sequence[Segments], steps: int, by_blocks: bool) -> tuple[Line, ...]:
    """The lines that grew from each of three readings to the next, with their growth a step.

    What grew only once is no leak: an optimizer may make a part of its state late.
    """
    first, between, last = map(_held_by_site, readings)
    each: Counter[Site | None] = Counter()
    for sites, size in last[0].items():
        early, middle, late = (held[by_blocks][sites] for held in (first, between, last))
        has_gone_on = late > middle and (middle > early or readings[1] is readings[0])
        if has_gone_on and (late - early >= steps or not by_blocks):
            each[sites[0]] += (size - first[0][sites]) // steps
    return _lines({site: size for site, size in each.items() if size >= _LEAST_LEAK})


def peak_without(history: StepHistory, gone_from: Mapping[Block, int]) -> int:
    """The step's peak if each of these blocks had been freed at that time."""
    totals = _totals(history)
    changes = [0] * (len(totals) + 1)
    for block, time in gone_from.items():
        start = max(time, block.born + 1, history.start) - history.start
        end = (
            len(totals) if block.died is None else min(block.died + 1 - history.start, len(totals))
        )
        if start < end:
            changes[start] += block.size
            changes[end] -= block.size
    return max(size - gone for size, gone in zip(totals, accumulate(changes), strict=False))


def _totals(history: StepHistory) -> list[int]:
    steps: Iterable[int] = (b.size if came else -b.size for b, came in history.changes)
    return list(accumulate(steps, initial=_size(history.before)))


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


def _lines(sizes: Mapping[Site | None, int]) -> tuple[Line, ...]:
    ranked = sorted((-size, site) for site, size in sizes.items() if site is not None)
    return tuple(
        Line(
            short_path(site.file),
            site.number,
            site.function,
            linecache.getline(site.file, site.number).strip()[:_LONGEST_CODE],
            -size,
        )
        for size, site in ranked[:_MOST_LISTED]
    )


class LeakWatch:
    """A leak is growth in every steady step. If shapes vary, only more blocks show growth."""

    def __init__(self) -> None:
        self._first: Segments | None = None
        self._between: Segments | None = None
        self._last: Segments = ()
        self.steps = self._steps_noted = 0
        self._blocks = self._bytes = 0
        self._blocks_grow = self._bytes_grow = True

    def note_step(self, blocks: int, size: int, segments_before: Segments) -> None:
        if self._first is None:
            self._first = segments_before
        self._blocks_grow &= blocks > self._blocks
        self._bytes_grow &= size > self._bytes
        self._steps_noted += 1
        self.note_other(blocks, size)

    def note_other(self, blocks: int, size: int) -> None:
        self._blocks, self._bytes = blocks, size

    def note_segments(self, segments: Segments) -> None:
        """After a step, if they were read."""
        self._between = self._last if self.steps else None
        self._last, self.steps = segments, self._steps_noted

    @property
    def is_worth_a_look(self) -> bool:
        """Once, when a leak is first plain."""
        return self._steps_noted == _FEWEST_STEPS_OF_A_LEAK and (
            self._bytes_grow or self._blocks_grow
        )

    def rule_out(self) -> None:
        self._blocks_grow = self._bytes_grow = False

    def leaks(self, shapes_varied: bool) -> tuple[Line, ...]:
        has_grown = self._blocks_grow if shapes_varied else self._bytes_grow
        if not has_grown or self._first is None or self.steps < _FEWEST_STEPS_OF_A_LEAK:
            return ()
        readings = self._first, self._between or self._first, self._last
        return _leaks(readings, self.steps, by_blocks=shapes_varied)
