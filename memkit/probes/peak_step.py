"""Notes in which step, phase and input a job peaks, and what a typical step takes."""

from collections import Counter
from dataclasses import replace

from memkit.common.curves import Curves
from memkit.probes.events import Events, ModelCalled, WorkSkipped
from memkit.records.measurement import INFERENCE_PHASES, PeakStep

_STEPS_OF_AN_OPENING, _MOST_INPUTS = 2, 4096


class PeakWatch:
    def __init__(self, events: Events) -> None:
        self.step = 0
        self.highest, self.elements_at_peak = -1, 0
        self.opening: list[tuple[int, str | None]] = []  # the first steps' peaks and inputs
        self._at_peak = PeakStep(number=0, phase="setup")
        self._latest: ModelCalled | None = None  # the largest since the last phase that had any
        self._has_called = False  # in this phase
        self._trained: ModelCalled | None = None  # the largest in this step
        self._step_peak, self._size, self._is_whole = 0, 0, True
        self._steps = Curves()
        self._inputs: Counter[tuple[int, str | None]] = Counter()  # of steps, with their sizes
        events.subscribe({ModelCalled: self._note_call, WorkSkipped: self._note_skipping})

    @property
    def inputs(self) -> str | None:
        return self._latest.text if self._latest else None

    @property
    def peak_step(self) -> PeakStep:
        typical = self._steps.median()
        return replace(self._at_peak, typical_peak=None if typical is None else round(typical))

    @property
    def typical_inputs(self) -> tuple[int, str | None]:
        """The elements of the median step's largest input, and its description."""
        to_go = self._inputs.total() / 2
        ranked = sorted(self._inputs.items(), key=lambda item: item[0][0])
        return next((each for each, count in ranked if (to_go := to_go - count) <= 0), (0, None))

    def end_phase(self, phase: str, peak: int) -> None:
        if peak > self.highest:
            self.highest = peak
            self._at_peak = PeakStep(number=self.step, phase=phase, inputs=self.inputs)
            self.elements_at_peak = self._latest.elements if self._latest else 0
        if phase not in (*INFERENCE_PHASES, "saving"):
            self._step_peak = max(self._step_peak, peak)
        self._has_called = False

    def end_step(self, steady: bool, whole: bool) -> None:
        """Ends set-up, the first time."""
        trained = self._trained or ModelCalled(None)
        if steady and whole:
            if len(self._inputs) < _MOST_INPUTS or (trained.elements, trained.text) in self._inputs:
                self._inputs[trained.elements, trained.text] += 1
            self._steps.count(trained.kind, self._size)
            if self._is_whole and self._steps.wants(trained.kind, self._size):
                self._steps.measure(trained.kind, self._size, self._step_peak)
        if self.step and len(self.opening) < _STEPS_OF_AN_OPENING:
            self.opening.append((self._step_peak, trained.text))
        self.step += 1
        self._trained, self._step_peak, self._size, self._is_whole = None, 0, 0, True

    def restart(self) -> None:
        """All so far was set-up."""
        self.step, self.opening, self._steps = 1, [], Curves()
        self._at_peak = replace(self._at_peak, number=0, phase="setup")

    def _note_call(self, call: ModelCalled) -> None:
        call = call._replace(module=id(call.module), args=(), kwargs={})  # it must hold no memory
        self._latest = _larger(self._latest if self._has_called else None, call)
        self._has_called = True
        if call.with_gradients:
            self._trained, self._size = _larger(self._trained, call), max(self._size, call.elements)

    def _note_skipping(self, event: WorkSkipped) -> None:
        self._is_whole = self._is_whole and event.is_a_call  # an evaluation may be skipped


def _larger(first: ModelCalled | None, call: ModelCalled) -> ModelCalled:
    """Of the first model's calls. Later models get activations."""
    is_larger = first is None or (first.module == call.module and call.elements > first.elements)
    return call if first is None or is_larger else first
