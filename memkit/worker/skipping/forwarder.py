"""Decides for each call of a model whether it runs, and stands in for one that does not."""

import math
import os
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch

from memkit.backends.null.device import NullDevice
from memkit.compat import patches
from memkit.compat.autograd import (
    keeps_graph,
    without_anomaly_mode,
)
from memkit.compat.compiler import hide_from_compiler
from memkit.compat.cuda import was_started_before_fork
from memkit.probes.events import BackwardEnded, BackwardStarted, ModelCalled, WorkSkipped
from memkit.probes.hooks import TorchEvents
from memkit.probes.ledger import Ledger
from memkit.worker.protocol import Script, Suspect
from memkit.worker.skipping import arguments, outputs
from memkit.worker.skipping.history import History, Inputs, Record
from memkit.worker.skipping.real_calls import RealCalls
from memkit.worker.skipping.shadow import Shadow
from memkit.worker.skipping.situations import Look, Situations
from memkit.worker.skipping.updates import UpdateSkipper

_WARM_CALLS = 3
_WARM_CALLS_OF_A_SHORT_RUN = 16  # so that a gate's few steps all run
_MOST_RESTARTS = 64  # of each cause. More of them are a routine, such as logging
_LONGEST_WAIT = 16  # calls after one that trains; then its backward is not going to come


class _SkippedGraph:
    """`on_backward` gets the call's number, and the outputs that have a gradient."""

    def __init__(
        self, shadow: Shadow, held: int, on_backward: Callable[[int, frozenset[int]], None]
    ) -> None:
        self._shadow, self._on_backward, self._pid = shadow, on_backward, os.getpid()
        self._debt, self._call = shadow.borrow(held), shadow.call

    def before_backward(self, used_outputs: frozenset[int]) -> None:
        self._on_backward(self._call, used_outputs)
        if torch.is_grad_enabled():  # a graph of its backward is wanted, and no record has that
            self._shadow.suspect(math.inf)
        elif not keeps_graph():
            self._shadow.repay(self._debt)

    def after_release(self) -> None:
        if os.getpid() == self._pid:  # a loader's worker has a copy, and no device
            self._shadow.repay(self._debt)


class Forwarder:
    """A round is the calls that lead up to one backward. If one of them runs, the rest do."""

    def __init__(
        self,
        events: TorchEvents,
        device: NullDevice,
        ledger: Ledger,
        script: Script,
        capacity: int,
        wants_a_real_call: Callable[[], bool],
    ) -> None:
        self._events, self._store = events, device.value_layer.store
        self._forced, self._wants_a_real_call = script.forced_calls, wants_a_real_call
        warm_calls = _WARM_CALLS if script.steps is None else _WARM_CALLS_OF_A_SHORT_RUN
        self.shadow = Shadow(ledger)
        self._situations = Situations(partial(History, warm_calls, capacity))
        self._real = RealCalls(device, self.shadow)
        self._real_round: int | None = None  # the last call that has made this round a real one
        self._step_has_run = self._step_has_skipped = False
        self._rounds = self._rounds_of_last_step = 0
        self._level_at_backward = 0
        self._restarts = 0, 0
        self._autocast_debts: list[object] = []
        self._step_debts: list[object] = []
        events.subscribe({BackwardStarted: self._before_backward})
        events.subscribe({BackwardEnded: self._end_round})
        hide_from_compiler(self._clear_autocast_cache)
        patches.CLEAR_AUTOCAST.apply(self._clear_autocast_cache)
        self.is_in_a_plain_step = False  # see `WholeJob.plain_step`
        self._last_plain_model: int | None = None  # if the last call was a skipped one of those
        self._updates = UpdateSkipper(events, ledger, lambda: self.has_skipped_the_step)

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        self.shadow.update()
        return self.shadow.suspects

    @property
    def has_skipped_the_step(self) -> bool:
        """All its calls that train, so far."""
        return self._step_has_skipped and not self._step_has_run

    @property
    def has_left_no_gradients(self) -> bool:
        """In the last call, which a plain step has made."""
        return self._last_plain_model is not None

    def end_step(self) -> None:
        self._rounds, self._rounds_of_last_step = 0, self._rounds
        self._step_has_run = self._step_has_skipped = self._real.has_an_engine_begun = False
        while self._step_debts:
            self.shadow.repay(self._step_debts.pop())

    def call(self, call: ModelCalled, run: Callable[[], Any]) -> Any:
        shadow = self.shadow
        shadow.call += 1
        self._real.before_a_call()
        self._notice_restarts()
        # The first backward of a step makes the gradients, and the last may exchange them.
        place = min(self._rounds, 2), self._rounds + 1 == self._rounds_of_last_step
        is_plain = self.is_in_a_plain_step and not self._updates.needs_gradients
        is_unchanged = is_plain and self._last_plain_model == id(call.module)
        self._last_plain_model = None
        try:
            look = self._situations.look_at(call, place, is_unchanged)
        except Exception:  # of any object that it looks into
            look = None
        if look is None:
            self._note_real_call(call.with_gradients)
            return run()
        history = look.situation.history
        if hidden := history.growth.note_call(shadow.reading.blocks, shadow.level):
            shadow.borrow(hidden)  # for good
        inputs = Inputs(arguments.sizes_of(look.parts.tensors))
        if history.reads_flags or history.reads_counts:
            inputs = arguments.with_contents(look.parts.tensors, self._store)
        cover = history.reason_to_skip(inputs, shadow.level)
        if cover and not self._must_run(call):
            sizes = look.situation.dimensions.predict(inputs.sizes)
            if sizes is not None:
                if is_plain:  # so no weight gets a gradient
                    self._last_plain_model = id(call.module)
                    look = look._replace(summary=look.summary._replace(trainable=[]))
                return self._skip(call, look, inputs, cover, sizes)
        if is_unchanged:
            look = look._replace(summary=look.model.state.summarize(call.module))
        self._note_real_call(call.with_gradients and bool(look.summary.trainable))
        return self._real.run(call, run, look)

    def _notice_restarts(self) -> None:
        """What fills an emptied cache decides how it fragments. And a script that resets torch's
        peak is about to measure a call, which it may choose its batch by."""
        now = self.shadow.reading
        restarts = min(now.retries, _MOST_RESTARTS), min(now.resets, _MOST_RESTARTS)
        if restarts != self._restarts:
            self._restarts = restarts
            self._situations.forget_records()

    def _must_run(self, call: ModelCalled) -> bool:
        number = self.shadow.call
        if any(first <= number <= last for first, last in self._forced):
            return True
        if self._real_round is not None and number - self._real_round < _LONGEST_WAIT:
            return True
        return (call.with_gradients and self._real.has_an_engine_begun) or self._wants_a_real_call()

    def _note_real_call(self, trains: bool) -> None:
        if trains:
            self._real_round, self._step_has_run = self.shadow.call, True

    def _skip(
        self, call: ModelCalled, look: Look, inputs: Inputs, cover: Record, sizes: tuple[int, ...]
    ) -> Any:
        situation, shadow = look.situation, self.shadow
        history, template = situation.history, situation.template
        assert template is not None
        look.model.misses[call.with_gradients], history.growth.was_skipped = 0, True
        history.highest_skipped = max(history.highest_skipped, shadow.level + cover.rise)
        situation.skipped = (situation.skipped or (shadow.call,))[0], shadow.call
        shadow.suspect(shadow.level + cover.forward_rise)
        self._real.drop_the_round()
        self._events.send(WorkSkipped(is_a_call=True))
        trained = list(compress(look.summary.trainable, situation.trained))
        on_backward = partial(self._note_skipped_backward, history, inputs, cover)
        graph = partial(_SkippedGraph, shadow, cover.held, on_backward)
        with self._events.as_if_called(call), without_anomaly_mode():
            output = outputs.stand_in(
                template, sizes, look.parts.tensors, trained, self._store, graph
            )
        if cover.cached:
            self._autocast_debts.append(shadow.borrow(cover.cached))
        return output

    def _note_skipped_backward(
        self, history: History, inputs: Inputs, cover: Record, call: int, used: frozenset[int]
    ) -> None:
        self._events.send(WorkSkipped())
        self._step_has_skipped = True
        alike = cover if used <= cover.used_outputs else history.tightest_cover(inputs, used)
        if alike is None and history.is_new(used):  # the loss has a new term
            history.forget_records()
        self.shadow.suspect(self._level_at_backward + alike.backward_rise if alike else math.inf)
        if cover.left:
            self._step_debts.append(self.shadow.borrow(cover.left, call))

    def _clear_autocast_cache(self, clear: Callable[[], None]) -> None:
        if torch.compiler.is_compiling() or self._events.is_in_a_call or was_started_before_fork():
            return clear()
        while self._autocast_debts:
            self.shadow.repay(self._autocast_debts.pop())
        if not self._real.has_open_records:
            return clear()
        self.shadow.update()
        level = self.shadow.level
        clear()
        self.shadow.update()
        self._real.note_cache_cleared(level - self.shadow.level)

    def _before_backward(self, _: BackwardStarted) -> None:
        self._real.follow()
        self._level_at_backward = self.shadow.level

    def _end_round(self, event: BackwardEnded) -> None:
        rise = self._real.follow() - self._level_at_backward
        if event.has_failed or not event.fills_gradients:
            return self._real.drop_the_round()
        self._real.end_round(rise)
        self._real_round, self._rounds = None, self._rounds + 1
