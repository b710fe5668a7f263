"""Plays the allocator's history of one step back, block by block.

Time is counted in allocations and frees, which the allocator's statistics count too.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memkit.common.sizes import MIB
from memkit.probes.attribution.origins import origin_of
from memkit.probes.attribution.owners import Claim
from memkit.probes.callers import Site, authorship, recorded_sites

Segments = Sequence[Mapping[str, Any]]
Changes = list[tuple["Block", bool]]
LARGEST_SMALL = MIB  # larger blocks come from a pool of their own
_ROUNDING = 512


class BrokenHistoryError(Exception):
    """The history does not add up to the allocator's statistics."""


@dataclass(eq=False, slots=True)
class Block:
    requested: int
    size: int
    record: Mapping[str, Any]  # the allocator's own, with the stack
    address: int
    kind: str = "other"
    module: str = ""
    call: Site | None = None
    note: str = ""  # see `OriginLabeller.noting`
    release_note: str = ""
    stream: int = 0
    born: int = -1  # for one from a step that was not replayed
    died: int | None = None
    phase: str = ""  # that made it
    is_from_a_forward: bool = False
    is_claimed: bool = False
    is_loose_gradient: bool = False
    freed_in_backward: bool = False
    has_made_up_size: bool = False
    _sites: tuple[Site | None, Site | None] | None = None  # until they are first asked for

    @property
    def freed(self) -> bool:
        return self.died is not None

    @property
    def has_stack(self) -> bool:
        return bool(self.record["frames"] or self.record.get("forward_frames"))

    @property
    def site(self) -> Site | None:
        self._sites = self._sites or sites_of(self.record)
        return self._sites[0]

    @property
    def library_site(self) -> Site | None:
        self._sites = self._sites or sites_of(self.record)
        return self._sites[1]


class ModelCall(NamedTuple):
    """A call of a module that no other module has made."""

    model: int  # its id
    start: int
    end: int
    builds_graph: bool
    is_training: bool = True  # the module's mode


class Segment(NamedTuple):
    address: int
    size: int
    stream: int
    is_expandable: bool


class Boundary(NamedTuple):
    """A time at which claims were made, and at which a phase that ran on `stream` may end."""

    time: int
    claims: list[Claim]
    phase: str | None = None
    stream: int = 0


@dataclass
class StepHistory:
    """Set-up, or one step. `changes` has each block as it came (True) or went (False)."""

    step: int
    before: list[Block]
    changes: list[tuple[Block, bool]]
    phases: list[tuple[int, str]]  # the index in `changes` at which each one ends
    peak: int
    start: int  # the time of its first change
    calls: list[ModelCall]
    segments: list[Segment]  # at its end
    sizes: BlockSizes
    is_whole: bool = True  # or else what a script does after its last step

    def made(self) -> list[Block]:
        return [block for block, came in self.changes if came]


def sites_of(record: Mapping[str, Any]) -> tuple[Site | None, Site | None]:
    """The user's line, and the library's. Backward and other threads have theirs from a tag."""
    site, library_site = recorded_sites(record.get("frames", ()))
    for tags in (record.get("forward_frames"), [record.get("user_metadata") or ""]):
        told = origin_of(tags)
        if told.site and (site is None or authorship(told.site.file) > authorship(site.file)):
            site, library_site = told.site, library_site or told.library_site
    return site, library_site


def allocated_blocks(segments: Segments) -> Iterator[Mapping[str, Any]]:
    for segment in segments:
        yield from (block for block in segment["blocks"] if block["state"] == "active_allocated")


def live_blocks(segments: Segments, known: Mapping[int, Block]) -> dict[int, Block]:
    """The live blocks by address, keeping what is known of those that were seen before."""
    live = {}
    for record in allocated_blocks(segments):
        block = known.get(record["address"])
        same = block is not None and block.requested == record["requested_size"]
        if block is None or not same or block.site != sites_of(record)[0]:
            block = _new_block(record, record["address"], record["requested_size"], record["size"])
        block.size = record["size"]
        live[record["address"]] = block
    return live


def _new_block(record: Mapping[str, Any], address: int, requested: int, size: int) -> Block:
    label = record.get("user_metadata")
    origin = origin_of([label] if label else record.get("forward_frames"))
    block = Block(
        requested, size, record, address, "other", origin.module, origin.call, origin.note
    )
    block.is_from_a_forward = bool(label and origin.module)
    return block


class _FreeRanges:
    """Where free ranges end, which decides the size of a large block."""

    def __init__(self, segments: Segments) -> None:
        self._ends: list[int] = []
        for segment in segments:
            if segment["segment_type"] == "large" and not segment["is_expandable"]:
                self._ends += [b["address"] for b in segment["blocks"] if b["state"] != "inactive"]
                self._ends.append(segment["address"] + segment["total_size"])
        self._ends.sort()

    def add(self, address: int) -> None:
        insort(self._ends, address)

    def remove(self, address: int) -> None:
        index = bisect_left(self._ends, address)
        if self._ends[index : index + 1] == [address]:
            del self._ends[index]

    def take(self, address: int) -> int:
        """The size of the free block that a request gets at this address."""
        index = bisect_right(self._ends, address)
        room = self._ends[index] - address if index < len(self._ends) else 0
        self.add(address)
        return room


def replay(
    live: dict[int, Block],
    segments: Segments,
    trace: Sequence[Mapping[str, Any]],
    boundaries: Sequence[Boundary],
    start: int,
    sizes: BlockSizes,
    classify: Callable[[Changes, str, int], None],
) -> tuple[Changes, list[tuple[int, str]]]:
    """Advances `live` from `segments`. `classify` gets each phase's changes, name and stream."""
    free, entries = _FreeRanges(segments), iter(trace)
    expandable = any(segment["is_expandable"] for segment in segments)
    changes: Changes = []
    phases: list[tuple[int, str]] = []
    for time, claims, phase, stream in boundaries:
        while len(changes) < time:
            if (entry := next(entries, None)) is None:
                raise BrokenHistoryError
            action, size, address = entry["action"], entry["size"], entry.get("addr", 0)
            if action == "alloc":
                block = live[address] = _new_block(entry, address, size, sizes.rounded(size))
                block.stream, block.born = entry["stream"], start + len(changes)
                if block.size > LARGEST_SMALL and not expandable:
                    block.size = sizes.taken(block.size, free.take(address))
                changes.append((block, True))
            elif action == "free_requested":  # the statistics count a block as freed from here
                if (gone := live.pop(address, None)) is None:
                    raise BrokenHistoryError
                gone.died = start + len(changes)
                if label := entry.get("user_metadata"):
                    gone.release_note = origin_of([label]).note
                changes.append((gone, False))
            elif action == "free_completed":
                if size > LARGEST_SMALL:  # rounding takes no smaller one past that
                    free.remove(address)  # it can be used again
            elif action == "segment_alloc":
                free.add(address + size)
            elif action == "segment_free":
                free.remove(address + size)
            elif action == "segment_map":
                expandable = True
        if phase is not None:
            own = changes[phases[-1][0] if phases else 0 :]
            for block in (block for block, came in own if came):
                block.phase = phase
            classify(own, phase, stream)
            phases.append((time, phase))
        apply_claims(live, claims)
    if any(entry["action"] == "alloc" for entry in entries):
        raise BrokenHistoryError
    return changes, phases


def apply_claims(live: Mapping[int, Block], claims: list[Claim]) -> None:
    starts = sorted(live) if claims else []
    for address, kind, module in claims:
        index = bisect_right(starts, address) - 1
        if index >= 0 and address < starts[index] + (block := live[starts[index]]).size:
            block.kind, block.module = kind, module or block.module
            block.is_claimed = kind != "activations"


class BlockSizes:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` are a snapshot's."""
        limit = settings.get("max_split_size", -1)
        self.max_split_size: int | None = limit if 0 < limit < 2**62 else None
        # By the size in MiB from which each holds.
        by_size = settings.get("roundup_power2_divisions", {})
        self._divisions = [by_size[size] for size in sorted(by_size, key=int)]
        self._has_divisions = any(count > 1 for count in self._divisions)

    def rounded(self, requested: int) -> int:
        step = _ROUNDING
        if self._has_divisions:
            power = requested.bit_length() - 1
            divisions = self._divisions[min(max(0, power - 20), len(self._divisions) - 1)]
            if divisions > 1 and requested > _ROUNDING * divisions:
                step = 2**power >> (divisions.bit_length() - 1)
        return -(-requested // step) * step

    def taken(self, rounded: int, room: int) -> int:
        """A large request takes a whole free block if little would be left, or it is not split."""
        is_whole = self.max_split_size is not None and rounded >= self.max_split_size
        return (
            room if room >= rounded and (is_whole or room - rounded <= LARGEST_SMALL) else rounded
        )
