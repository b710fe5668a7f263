"""Estimates how long a traced step would take on a card. docs/cost.md has the method.

The host and each stream have a clock, and follow the waits that the step made. Streams share the
card's multiprocessors, each direction of the bus, and the link to other cards.
"""

from collections import defaultdict
from typing import NamedTuple

from memkit.catalog.gpus import GpuProfile
from memkit.records.work import KERNELS, Bound, Kind, Operation, StepTrace
from memkit.timing.curves import measured_relative
from memkit.timing.durations import FITTED, Efficiencies, duration

# The true time over the estimate, for the middle 90% of the times that were left out of a fit.
RANGE = (0.69, 1.27)
_SCALARS = 4096  # bytes; such work, as counting an optimizer's steps, waits for no download
_TIMED = KERNELS | {Kind.HOST, Kind.UPLOAD, Kind.DOWNLOAD, Kind.COLLECTIVE}
_BOUNDS = list(Bound)


# A moment is one integer, which is quick to add to and to compare. Its top digits are nanoseconds,
# and those below say how many of them each bound has taken on the way there.
Clock = int
_BITS = 56
_TOP = _BITS * len(_BOUNDS)


def _taking(seconds: float, bound: Bound) -> Clock:
    ticks = round(seconds * 1e9)
    return (ticks << _TOP) + (ticks << _BITS * _BOUNDS.index(bound))


def _seconds(clock: Clock) -> float:
    return (clock >> _TOP) / 1e9


def _spent_on(clock: Clock, bound: Bound) -> int:
    return clock >> _BITS * _BOUNDS.index(bound) & (1 << _BITS) - 1


class Estimate(NamedTuple):
    seconds: float
    bound: Bound  # what takes most of the longest chain of work


class _Schedule:
    def __init__(self) -> None:
        self.host = Clock()
        self.streams: defaultdict[int, Clock] = defaultdict(Clock)
        self.events: defaultdict[int, Clock] = defaultdict(Clock)
        self.shared: defaultdict[object, Clock] = defaultdict(Clock)
        self.messages: list[tuple[Operation, float]] = []  # of a pipeline, and when they were due

    def end(self) -> Clock:
        return max([self.host, *self.streams.values()])

    def run(self, op: Operation, taken: Clock) -> None:
        if op.kind is Kind.HOST:
            needed = self.shared[Kind.DOWNLOAD] if op.bytes > _SCALARS else self.host
            self.host = max(self.host, needed) + taken
            return
        shared = None if op.kind in KERNELS else op.group or op.kind
        start = max(self.host, self.streams[op.stream], self.shared[shared])
        self.streams[op.stream] = self.shared[shared] = end = start + taken
        if op.blocks_host:
            self.host = end
        if op.group and op.group.neighbours:
            self.messages.append((op, _seconds(self.end())))

    def wait(self, op: Operation) -> None:
        if op.kind is Kind.RECORD:
            self.events[op.event] = self.streams[op.stream]
        elif op.kind is Kind.STREAM_WAITS:
            self.streams[op.stream] = max(self.streams[op.stream], self.events[op.event])
        elif op.kind is Kind.HOST_WAITS_FOR_EVENT:
            self.host = max(self.host, self.events[op.event])
        elif op.kind is Kind.HOST_WAITS_FOR_STREAM:
            self.host = max(self.host, self.streams[op.stream])
        else:
            self.host = self.end()

    def bubble(self) -> float:
        """A stage is idle for one micro-batch's work of every other stage."""
        if not self.messages:
            return 0.0
        (first, start), (_, end) = self.messages[0], self.messages[-1]
        assert first.group is not None
        # For each micro-batch, a stage at either end sends once, and any other twice.
        sends = sum(op.name == "send" for op, _ in self.messages)
        micro_batches = max(sends / first.group.neighbours, 1)
        return (end - start) / micro_batches * (first.group.size - 1)


def estimate(trace: StepTrace, gpu: GpuProfile, fitted: Efficiencies = FITTED) -> Estimate | None:
    """From an idle card until the card is idle again. None for a card without rates."""
    if gpu.rates is None:
        return None

    def taken(op: Operation) -> Clock | None:
        return _taking(*duration(op, gpu, fitted)) if op.kind in _TIMED else None

    def launching(call: tuple[Operation, ...]) -> Clock:
        kernels = sum(op.kind in KERNELS for op in call)
        return _taking(fitted.seconds_per_call + kernels * fitted.seconds_per_kernel, Bound.HOST)

    calls = [(launching(call), [(op, taken(op)) for op in call]) for call in trace.calls]
    schedule = _Schedule()
    for on_host, operations in map(calls.__getitem__, trace.order):
        schedule.host += on_host
        for op, its_time in operations:
            if its_time is None:
                schedule.wait(op)
            else:
                schedule.run(op, its_time)
    end = schedule.end() + _taking(schedule.bubble(), Bound.BUBBLE)
    return Estimate(_seconds(end), max(Bound, key=lambda bound: _spent_on(end, bound)))


def estimate_seconds(
    trace: StepTrace, gpu: GpuProfile, fitted: Efficiencies = FITTED
) -> float | None:
    found = estimate(trace, gpu, fitted)
    return found.seconds if found else None


def borrowed_from(gpu: GpuProfile) -> str | None:
    """The card whose measured products stand in for this one's."""
    relative = measured_relative("product", gpu)
    return None if relative.name == gpu.name else relative.key
