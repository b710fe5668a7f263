"""Adds up the time of a whole job, from those of its calls that have run.

A part is a call of a model, or those that share a backward, with all that follows until the next
call or the step's end. What a step does before its first call is one too. A part's time is
estimated for a few sizes of each kind, and the others lie between those.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from memkit.catalog.gpus import GpuProfile
from memkit.common.curves import Curves
from memkit.probes.events import BackwardEnded, Events, ModelCalled, UpdateEnded, WorkSkipped
from memkit.probes.work.counter import WorkCounter
from memkit.timing.step_time import estimate_seconds

_MOST_CALLS_IN_A_PART = 16


@dataclass
class _Part:
    first: ModelCalled  # without its module and arguments
    kinds: list[object] = field(default_factory=list)  # of its calls
    size: int = 0
    endings: set[type] = field(default_factory=set)  # a backward, an update, or both
    is_logged: bool = False

    @property
    def kind(self) -> Hashable:
        return tuple(self.kinds), frozenset(self.endings)


class JobClock:
    def __init__(self, events: Events, work: WorkCounter, gpu: GpuProfile) -> None:
        self._work, self._gpu = work, gpu
        self._seconds = Curves()
        self._logged = Curves()  # by the size of a part's first call, which is known in time
        self._kinds: dict[object, set[Hashable]] = defaultdict(set)  # by that of the first call
        self._part: _Part | None = None
        self._counted: list[tuple[Hashable, int]] = []  # the parts of the step whose work is
        self._is_counted = False
        events.subscribe({WorkSkipped: self._spoil})
        events.subscribe(dict.fromkeys((BackwardEnded, UpdateEnded), self._note_ending))

    @property
    def job_seconds(self) -> float:
        return self._seconds.total()

    @property
    def counted_step_seconds(self) -> float:
        return sum(self._seconds.estimate(*part) or 0 for part in self._counted)

    def start_step(self) -> None:
        self._part = _Part(ModelCalled(None, with_gradients=False))
        self.log_part()

    def start_counted_step(self) -> None:
        """Before the counter is started for all of it."""
        self._spoil(WorkSkipped())
        self._counted, self._is_counted = [], True

    def end_step(self) -> None:
        self._end_part()
        self._is_counted = False

    def note_call(self, call: ModelCalled) -> None:
        part = self._part
        goes_on = part and part.first.with_gradients and not part.endings
        if not (part and goes_on and len(part.kinds) < _MOST_CALLS_IN_A_PART):
            self._end_part()
            part = self._part = _Part(call._replace(module=None, args=(), kwargs={}))
        part.kinds.append(call.kind)
        part.size += call.elements

    def log_part(self) -> None:
        """Once it is plain that a call runs."""
        part = self._part
        if part is None or len(part.kinds) > 1 or self._work.is_counting_a_step:
            return
        kinds = self._kinds[part.first.kind]
        if not kinds or any(self._logged.wants(kind, part.first.elements) for kind in kinds):
            part.is_logged = True
            self._work.start(is_a_part=True)

    def _end_part(self) -> None:
        part, self._part = self._part, None
        if part is None:
            return
        self._kinds[part.first.kind].add(part.kind)
        self._seconds.count(part.kind, part.size)
        if self._is_counted:
            self._counted.append((part.kind, part.size))
        if part.is_logged:
            seconds = estimate_seconds(self._work.end_part(), self._gpu) or 0
            self._seconds.measure(part.kind, part.size, seconds)
            self._logged.measure(part.kind, part.first.elements, seconds)

    def _spoil(self, _: WorkSkipped) -> None:
        if self._work.is_counting_a_step or (self._part and self._part.is_logged):
            self._work.drop()
        if self._part:
            self._part.is_logged = False

    def _note_ending(self, event: BackwardEnded | UpdateEnded) -> None:
        if self._part:
            self._part.endings.add(type(event))
