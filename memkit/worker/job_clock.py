"""Adds up the time of a whole job, from those of its calls that have run.

A part is a model's call with all that follows it, until the next call or the step's end. Its time
is estimated for a few sizes of each kind, and the others lie between those.
"""

from collections.abc import Callable, Hashable

from memkit.catalog.gpus import GpuProfile
from memkit.common.curves import Curves
from memkit.probes.events import BackwardEnded, Events, ModelCalled, UpdateEnded, WorkSkipped
from memkit.probes.work.counter import WorkCounter
from memkit.timing.step_time import estimate_seconds

_ENDINGS = [(backward, update) for backward in (False, True) for update in (False, True)]


class JobClock:
    def __init__(
        self, events: Events, work: WorkCounter, gpu: GpuProfile, world_size: Callable[[], int]
    ) -> None:
        self._work, self._gpu, self._world_size = work, gpu, world_size
        self._curves = Curves()
        self._endings: dict[Hashable, set[tuple[bool, bool]]] = {}  # that each kind has had
        self._part: tuple[Hashable, int] | None = None  # its call's kind and size
        self._has_backward = self._has_update = self._is_logged = False
        self._counted: list[tuple[Hashable, int]] = []  # the parts of the step whose work is
        self._is_counted = False
        events.subscribe(
            {
                WorkSkipped: self._spoil,
                BackwardEnded: self._note_ending,
                UpdateEnded: self._note_ending,
            }
        )

    def start_part(self, call: ModelCalled) -> None:
        self.end_part()
        self._part = call.kind, call.elements
        self._has_backward = self._has_update = False

    def log_part(self) -> None:
        """Once it is plain that its call runs."""
        assert self._part is not None
        kind, size = self._part
        endings = self._endings.get(kind, _ENDINGS)
        is_wanted = any(self._curves.wants((kind, *ending), size) for ending in endings)
        if is_wanted and not self._work.is_counting_a_step:
            self._is_logged = True
            self._work.start(is_a_part=True)

    def end_part(self) -> None:
        if self._part is None:
            return
        (kind, size), self._part = self._part, None
        self._endings.setdefault(kind, set()).add(ending := (self._has_backward, self._has_update))
        self._curves.count(kind := (kind, *ending), size)
        if self._is_counted:
            self._counted.append((kind, size))
        if self._is_logged:
            self._is_logged = False
            seconds = estimate_seconds(self._work.end_part(self._world_size()), self._gpu)
            self._curves.measure(kind, size, seconds or 0)

    def start_counted_step(self) -> None:
        self.end_part()
        self._counted, self._is_counted = [], True

    def end_step(self) -> None:
        self.end_part()
        self._is_counted = False

    def counted_step_seconds(self) -> float:
        """By its parts."""
        return sum(self._curves.estimate(*part) or 0 for part in self._counted)

    def job_seconds(self, steps: int, counted_step: float | None) -> float:
        """The counted step shows what a step does before its first call, such as averaging."""
        rest = 0 if counted_step is None else counted_step - self.counted_step_seconds()
        return max(0, self._curves.total() + steps * rest)

    def _spoil(self, _: WorkSkipped) -> None:
        if self._is_logged or self._work.is_counting_a_step:
            self._is_logged = False
            self._work.drop()

    def _note_ending(self, event: BackwardEnded | UpdateEnded) -> None:
        self._has_backward |= isinstance(event, BackwardEnded)
        self._has_update |= isinstance(event, UpdateEnded)
