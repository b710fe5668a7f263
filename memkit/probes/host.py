"""The host's memory: batches that wait in a loader's queue, and tensors that pile up."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from memkit.common.sizes import MIB, format_bytes
from memkit.compat.loaders import prefetching_of
from memkit.compat.tensors import nested_leaves
from memkit.probes.attribution.holders import survey
from memkit.probes.callers import running_site
from memkit.probes.events import BatchLoaded, Events
from memkit.probes.findings.holding import UNKNOWN_HOLDER, by_name
from memkit.records.attribution import Finding
from memkit.records.measurement import OtherMemory

_USUAL_PREFETCH = 2
_LEAST_SAVED, _LEAST_GROWTH = 256 * MIB, MIB  # the latter in each step
_FEWEST_STEPS = 3


class _Queue(NamedTuple):
    """A loader's, once it is full."""

    batches: int = 0
    batch_bytes: int = 0  # with the rounding of pinned memory
    workers: int = 0
    depth: int = 0
    is_pinned: bool = False
    source: str | None = None

    @property
    def bytes(self) -> int:
        return self.batches * self.batch_bytes


class HostWatch:
    """A step takes no time here, so a loader's queue never fills. Behind a card's steps it does."""

    def __init__(self, events: Events, held: Callable[[], int]) -> None:
        self._held, self._queue = held, _Queue()
        self._sizes: WeakKeyDictionary[Any, deque[int]] = WeakKeyDictionary()
        self._level: int | None = None
        self._start = self._steps = 0  # of the growth
        self._holder: str | None = None
        self._subscription = events.subscribe({BatchLoaded: self._note_batch})

    def _note_batch(self, event: BatchLoaded) -> None:
        workers, depth, is_pinned = prefetching_of(event.batches)
        if not workers:
            return
        count = workers * depth + 1  # and the one in use
        with suppress(TypeError):  # a stream has no length
            count = min(count, len(event.batches))
        batch = dict(event.batch) if isinstance(event.batch, Mapping) else event.batch
        sizes = [
            leaf.nbytes
            for leaf in nested_leaves(batch)
            if isinstance(leaf, Tensor) and not leaf.is_sparse
        ]
        recent = self._sizes.setdefault(event.batches, deque(maxlen=count))
        recent.append(
            sum(1 << (size - 1).bit_length() if is_pinned else size for size in sizes if size)
        )
        if count * (each := sum(recent) // len(recent)) > self._queue.bytes:
            site = running_site()
            self._queue = _Queue(count, each, workers, depth, is_pinned, site and str(site))

    def end_step(self) -> None:
        """A steady one."""
        level = self._held()
        if self._level is not None and level - self._level >= _LEAST_GROWTH:
            self._steps += 1
        else:
            self._start, self._steps = level, 0
        self._level = level
        if self._steps == _FEWEST_STEPS and self._holder is None:
            groups = by_name([each for each in survey(0, "cpu").holders if each.container])
            many = (name for name, holders in groups.items() if len(holders) > _FEWEST_STEPS)
            self._holder = next(many, "")

    def with_full_queues(self, measured: OtherMemory) -> OtherMemory:
        queue, pinned = self._queue, measured.peak_pinned or 0
        more = max(0, queue.bytes - pinned) if queue.is_pinned else queue.bytes
        host = (measured.peak_host_tensors or 0) + more
        pinned_then = pinned + more if queue.is_pinned else measured.peak_pinned
        return replace(measured, peak_pinned=pinned_then, peak_host_tensors=host)

    def finish(self) -> Iterator[Finding]:
        self._subscription.close()
        queue = self._queue
        saved = (queue.batches - 1 - queue.workers * _USUAL_PREFETCH) * queue.batch_bytes
        if saved >= _LEAST_SAVED:
            pinned = ", each pinned and so rounded up to a power of two" if queue.is_pinned else ""
            message = (
                f"on the host, num_workers x prefetch_factor = {queue.workers} x {queue.depth} "
                f"batches wait for the card{pinned}: {format_bytes(queue.bytes)} with the one in "
                f"use. Pass prefetch_factor={_USUAL_PREFETCH}"
            )
            yield Finding("prefetched-batches", saved, queue.source, message)
        # A queue that is filling grows too, but no name holds that.
        if self._steps >= _FEWEST_STEPS and (self._holder or self._steps > queue.batches):
            grown = (self._level or 0) - self._start
            holder = f"`{self._holder}` holds them. Keep less, or write it to disk"
            message = (
                f"on the host, tensors grow by {format_bytes(grown // self._steps)} in each step, "
                f"so a longer run will run out of RAM. {holder if self._holder else UNKNOWN_HOLDER}"
            )
            yield Finding("host-leak", grown, None, message)
