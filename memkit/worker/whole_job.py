"""Follows a command's job in one process: how far it has come, where it peaks, and its time."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from memkit.backends.null.values import made_up
from memkit.common.job_folder import UNSEEDED, JobFolder
from memkit.compat.autograd import in_place_changes
from memkit.distributed import ranks
from memkit.distributed.batches import LargestBatches
from memkit.probes.allocator import ledger_for
from memkit.probes.events import ModelCalled, WorkSkipped
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Coverage, Ending, Observed
from memkit.worker.cards import cards_used
from memkit.worker.choices.numbers import MadeUp
from memkit.worker.choices.watch import ChoiceWatch
from memkit.worker.job_clock import JobClock
from memkit.worker.protocol import RerunReason, Result
from memkit.worker.session import Session
from memkit.worker.skipping.forwarder import Forwarder
from memkit.worker.steps import StepFinder

_MOST_CALLS_COUNTED = 64  # a longer step is not run whole only to have its work counted
_STEPS_ALWAYS_PUBLISHED = 8
_PAUSE_IN_PUBLISHING = 100  # times as long as that took
_ENDED_EARLY = Caveat(
    CaveatKind.ENDED_EARLY,
    "the trainer stopped before its last step, and a made-up value may be why",
)


class WholeJob:
    """It stands between the StepFinder and the Session. `stop` ends the run, with that reason."""

    def __init__(self, session: Session, folder: JobFolder, stop: Callable[[Ending], None]) -> None:
        self._session, self._folder, self._stop = session, folder, stop
        self._script = script = session.job.script
        self.steps = StepFinder(
            session.events, script, self, lambda: stop(Ending.STEPS), self._changes_weights
        )
        self.ending = Ending.ITSELF
        self._calls = self._skipped_calls = self._calls_before_step = 0
        self._allocations = self._allocations_of_calls = 0  # the latter of those that ran
        self._total_steps: int | None = None
        self._has_stopped_early = self.has_skipped_last_call = False
        self._forwarder: Forwarder | None = None
        self._clock: JobClock | None = None
        self._choices: ChoiceWatch | None = None
        self._batches: LargestBatches | None = None
        self._first_changes: tuple[weakref.ref[Any], int] | None = None  # of the first model
        self._rank_at_peak: int | None = None
        self._highest = self._published_peak = 0
        self._started = self._next_publishing = 0.0

    @property
    def has_begun(self) -> bool:
        return self._calls > 1 or self.steps.steps_made > 0

    def open(self) -> None:
        """After the Session."""
        if ranks.wants_seeds():
            torch.default_generator.manual_seed(UNSEEDED)
        if self._session.null:
            log, events = self._session.null.log, self._session.events
            self._choices = ChoiceWatch(log, not self._script.is_plain, lambda: events.is_in_a_call)
            if self._script.command.ranks is None or self._script.stands_for_all_ranks:
                self._batches = LargestBatches()

    def start(self) -> None:
        """Once the Session counts."""
        session, card = self._session, self._session.job.backend.card
        self._started = time.time()
        session.events.needs_the_card = card is not None
        session.events.subscribe({ModelCalled: self._note_call, WorkSkipped: self._note_skipping})
        if session.work:  # for the kernels of a script that makes no step, or calls no module
            session.work.start(is_a_part=True)
        if not (session.null and card):
            return
        session.events.forward = self._forward
        if session.work and card.rates:
            self._clock = JobClock(session.events, session.work, card)
        if not (self._script.command.every_step or self._script.is_plain):
            ledger, capacity = ledger_for(session.device.torch_device), card.memory - card.context
            self._forwarder = Forwarder(
                session.events,
                session.null,
                ledger,
                self._script,
                capacity,
                self._wants_a_real_call,
            )

    # What a trainer tells and asks, by its integration.

    @property
    def has_skipped_the_step(self) -> bool:
        return self._forwarder is not None and self._forwarder.has_skipped_the_step

    @property
    def has_left_no_gradients(self) -> bool:
        return self._forwarder is not None and self._forwarder.has_left_no_gradients

    def note_plan(self, steps: int) -> None:
        self._total_steps = self.steps.steps_made + steps

    def note_early_stop(self) -> None:
        self._has_stopped_early |= bool(self._session.made_up_reads())

    @contextmanager
    def plain_step(self) -> Iterator[None]:
        """Around a forward and a backward of a loop that is known to leave its model as it is,
        and to give the gradients to its optimizer alone, at once."""
        if self._forwarder:
            self._forwarder.is_in_a_plain_step = True
        try:
            yield
        finally:
            if self._forwarder:
                self._forwarder.is_in_a_plain_step = False

    @contextmanager
    def probing(self) -> Iterator[None]:
        with self.steps.probing():
            yield
        self._has_stopped_early, self._total_steps = False, None

    # What the StepFinder tells.

    def end_set_up(self, has_a_forward: bool) -> None:
        self._session.end_set_up(has_a_forward)
        if (work := self._session.work) and not work.is_counting_a_step:
            work.start(is_a_part=True)
        if self._clock:
            self._clock.start_step()

    def count_work_from_here(self) -> None:
        if self._clock:
            self._clock.start_counted_step()
        self._session.count_work_from_here()

    def end_step(self, steady: bool) -> None:
        if self._clock:
            self._clock.end_step()
        self._session.end_step(steady)
        self._note_whose_batch()
        if self._forwarder:
            self._forwarder.end_step()
        if self._clock:
            self._clock.start_step()
        self._calls_before_step = self._calls
        made_up.let_scalars_fall(self._session.finished_steps)
        self._publish(self._session.finished_steps <= _STEPS_ALWAYS_PUBLISHED)

    def end_tail(self, steady: bool) -> None:
        if self._clock:
            self._clock.end_step()
        self._session.end_tail(steady)
        self._note_whose_batch()

    def restart(self) -> None:
        self._session.restart()

    def caveats(self, observed: Observed) -> list[Caveat]:
        observer = self._session.observer
        has_evaluated = observer is not None and observer.has_evaluated_in_training
        has_evaluated |= observed.evaluation and not self.steps.steps_made
        caveats = self.steps.caveats(observed, self.ending, has_evaluated)
        caveats += self._choices.caveats() if self._choices else []
        return [*caveats, _ENDED_EARLY] if self._has_stopped_early else caveats

    def complete(self, result: Result) -> Result:
        """Adds all that a command's result has, and a function's has not."""
        session, steps = self._session, result.finished_steps
        result = replace(
            result,
            rank=ranks.own_rank(),
            coverage=Coverage(
                steps=steps,
                skipped_calls=self._skipped_calls,
                run_calls=self._calls - self._skipped_calls,
                total_steps=self._total_steps,
                ended_by=self.ending,
            ),
            lifetime=(self._started, time.time()),
        )
        if self._skipped_calls:
            each = self._allocations_of_calls // (self._calls - self._skipped_calls)
            result = replace(result, allocations_skipped=each * self._skipped_calls)
        if self._skipped_calls or (
            result.status == "error" and MadeUp.__name__ in str(result.message)
        ):
            reasons = (*result.rerun_reasons, RerunReason.SKIPPING_MAY_HAVE_FAILED)
            result = replace(result, rerun_reasons=reasons)
        if (watch := session.peak_watch) is None:
            return result
        result = replace(result, opening=tuple(watch.opening))
        if result.memory is None:
            return result
        rank = result.rank if self._rank_at_peak is None else self._rank_at_peak
        peak_step = replace(watch.peak_step, rank=rank or 0)
        if any(caveat.kind is CaveatKind.CUDA_GRAPH for caveat in result.caveats):
            peak_step = replace(peak_step, typical_peak=None)  # a replay allocates nothing
        result = replace(
            result,
            peak_step=peak_step,
            cards=cards_used(session.device, result) if session.job.backend.card else (),
            suspects=self._forwarder.suspects if self._forwarder else (),
        )
        if self._clock is None or session.work is None or session.work.has_replayed:
            return result
        return replace(
            result,
            job_seconds=self._clock.job_seconds,
            step_seconds_by_parts=self._clock.counted_step_seconds or None,
        )

    def _note_call(self, call: ModelCalled) -> None:
        if self._session.is_out_of_time and self.has_begun:
            self._stop(Ending.TIMEOUT)
        if self._calls:
            self._publish()
        if self._forwarder:
            before, self._allocations = self._allocations, self._forwarder.shadow.reading.events
            if self._calls and not self.has_skipped_last_call:
                self._allocations_of_calls += self._allocations - before
        self._calls, self.has_skipped_last_call = self._calls + 1, False
        if self._clock:
            self._clock.note_call(call)
        if self._first_changes is None and call.with_gradients:
            self._first_changes = weakref.ref(call.module), _changes_of(call.module)

    def _note_skipping(self, event: WorkSkipped) -> None:
        self._skipped_calls += event.is_a_call
        self.has_skipped_last_call |= event.is_a_call

    def _forward(self, call: ModelCalled, run: Callable[[], Any]) -> Any:
        def really_run() -> Any:
            self._session.before_a_real_call()
            if self._clock:
                self._clock.log_part()
            return run()

        if self._forwarder is None:
            return really_run()
        return self._forwarder.call(call, really_run)

    def _wants_a_real_call(self) -> bool:
        work = self._session.work
        is_counted = work is not None and work.is_counting_a_step
        return is_counted and self._calls - self._calls_before_step <= _MOST_CALLS_COUNTED

    def _changes_weights(self) -> bool:
        model = self._first_changes[0]() if self._first_changes else None
        return model is None or _changes_of(model) != (self._first_changes or (None, 0))[1]

    def _note_whose_batch(self) -> None:
        watch = self._session.peak_watch
        if self._batches and watch and watch.highest > self._highest:
            self._highest, inputs = watch.highest, watch.peak_step.inputs or ""
            self._rank_at_peak = self._batches.rank_with(
                lambda s: len(s) > 1 and str(list(s)) in inputs
            )

    def _publish(self, is_due: bool = False) -> None:
        """For the terminal, and for the case that this process is killed."""
        start, watch = time.monotonic(), self._session.peak_watch
        peak = watch.highest if watch else 0
        if is_due or start >= self._next_publishing or peak > self._published_peak * 1.01:
            self._session.publish(self.caveats)
            self._published_peak = peak
            self._next_publishing = start + _PAUSE_IN_PUBLISHING * (time.monotonic() - start)


def _changes_of(model: torch.nn.Module) -> int:
    return sum(in_place_changes(p) for p in model.parameters() if not p.is_inference())
