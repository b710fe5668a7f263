"""Runs or skips each call of a model, and follows one that runs until its backward has ended."""

import math
import os
import random
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from memkit.backends.null.device import NullDevice
from memkit.compat import patches
from memkit.compat.autograd import (
    has_gradient_hooks,
    in_place_changes,
    is_run_by_a_transform,
    keeps_graph,
    without_anomaly_mode,
)
from memkit.compat.compiler import compilations, hide_from_compiler
from memkit.compat.cuda import was_started_before_fork
from memkit.compat.tensors import is_a_view, users_of_storage, users_of_tensor
from memkit.probes.events import BackwardEnded, BackwardStarted, ModelCalled, WorkSkipped
from memkit.probes.hooks import TorchEvents
from memkit.probes.ledger import Ledger
from memkit.probes.model_calls import wraps_a_model
from memkit.worker.protocol import Script, Suspect
from memkit.worker.skipping import arguments, outputs
from memkit.worker.skipping.dimensions import Dimensions
from memkit.worker.skipping.history import Categories, History, Inputs, Record
from memkit.worker.skipping.model_state import ModelState, Summary
from memkit.worker.skipping.shadow import Shadow
from memkit.worker.skipping.updates import UpdateSkipper

_WARM_CALLS = 3
_WARM_CALLS_OF_A_SHORT_RUN = 16  # so that a gate's few steps all run
_MOST_SITUATIONS = 64  # of one model
_MOST_MISSES = 16  # calls in a row that showed nothing; then only each such many is looked at
_MOST_RESTARTS = 64  # of each cause. More of them are a routine, such as logging
_LONGEST_ROUND = 64  # calls that wait for one backward


@dataclass
class _Situation:
    history: History
    template: outputs.Template | None = None
    dimensions: Dimensions = field(default_factory=Dimensions)
    trained: tuple[bool, ...] = ()  # which of the trainable tensors its backward reaches
    skipped: tuple[int, int] | None = None  # the first and the last call that was


@dataclass
class _Model:
    state: ModelState = field(default_factory=ModelState)
    situations: OrderedDict[Hashable, _Situation] = field(default_factory=OrderedDict)
    categories: dict[object, Categories] = field(default_factory=dict)  # by the kind of arguments
    misses: list[int] = field(default_factory=lambda: [0, 0])  # without and with gradients


@dataclass
class _Running:
    """A call that has run, and whose record is not complete yet."""

    situation: _Situation
    record: Record
    seen: outputs.Seen
    trainable: list[weakref.ref[Tensor]]
    has_graph: bool
    is_around_an_engine: bool


class _SkippedGraph:
    def __init__(self, forwarder: "Forwarder", cover: Record) -> None:
        self._forwarder, self._cover = forwarder, cover
        self._shadow, self._pid = forwarder.shadow, os.getpid()
        self._debt, self._call = self._shadow.borrow(cover.held), self._shadow.call

    def before_backward(self) -> None:
        self._forwarder.note_skipped_backward(self._cover, self._call)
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
        self._events, self._log, self._store = events, device.log, device.value_layer.store
        self._forced, self._capacity = script.forced_calls, capacity
        self._warm_calls = _WARM_CALLS if script.steps is None else _WARM_CALLS_OF_A_SHORT_RUN
        self._wants_a_real_call = wants_a_real_call
        self.shadow = Shadow(ledger)
        self._models: dict[int, _Model] = {}
        self._running: list[_Running] = []
        self._real_round: int | None = None  # the last call that has made this round a real one
        self._step_has_run = self._step_must_run = self._step_has_skipped = False
        self._rounds = self._rounds_of_last_step = 0
        self._level_at_backward = 0
        self._restarts = 0, 0
        self._autocast_debts: list[object] = []
        self._step_debts: list[object] = []
        events.subscribe({BackwardStarted: self._before_backward})
        events.subscribe({BackwardEnded: self._end_round})
        hide_from_compiler(self._clear_autocast_cache)
        patches.CLEAR_AUTOCAST.apply(self._clear_autocast_cache)
        UpdateSkipper(events, ledger, lambda: self.has_skipped_the_step)

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        self.shadow.update()
        return self.shadow.suspects

    @property
    def has_skipped_the_step(self) -> bool:
        """All its calls that train, so far."""
        return self._step_has_skipped and not self._step_has_run

    def end_step(self) -> None:
        self._rounds, self._rounds_of_last_step = 0, self._rounds
        self._step_has_run = self._step_must_run = self._step_has_skipped = False
        while self._step_debts:
            self.shadow.repay(self._step_debts.pop())

    def call(self, call: ModelCalled, run: Callable[[], Any]) -> Any:
        self.shadow.call += 1
        self._follow()
        self._finish_records(lambda running: not running.has_graph)
        del self._running[:-_LONGEST_ROUND]
        model = self._model(call.module)
        misses = model.misses[call.with_gradients] = model.misses[call.with_gradients] + 1
        is_worth_a_look = misses < _MOST_MISSES or not misses % _MOST_MISSES
        parts = arguments.take_apart((call.args, call.kwargs)) if is_worth_a_look else None
        if parts is None or not all(map(arguments.is_plain, parts.tensors)) or not _is_ordinary():
            self._note_real_call(call.with_gradients)
            return run()
        summary = model.state.summarize(call.module)
        situation = self._situation(model, summary, parts)
        if hidden := situation.history.growth.note_call(
            self.shadow.reading.blocks, self.shadow.level
        ):
            self.shadow.borrow(hidden)  # for good
        inputs, history = Inputs(arguments.sizes_of(parts.tensors)), situation.history
        if history.reads_flags or history.reads_counts:
            inputs = arguments.with_contents(parts.tensors, self._store)
        cover = history.reason_to_skip(inputs, self.shadow.level)
        if cover and not self._must_run(call):
            sizes = situation.dimensions.predict(inputs.sizes)
            if sizes is not None:
                model.misses[call.with_gradients] = 0
                return self._skip(call, situation, cover, sizes, parts, summary)
        self._note_real_call(call.with_gradients and bool(summary.trainable))
        return self._run(call, run, model, situation, parts, summary)

    def note_skipped_backward(self, cover: Record, call: int) -> None:
        self._events.send(WorkSkipped())
        self._step_has_skipped = True
        self.shadow.suspect(self._level_at_backward + cover.backward_rise)
        if cover.left:
            self._step_debts.append(self.shadow.borrow(cover.left, call))

    def _model(self, module: nn.Module) -> _Model:
        if id(module) not in self._models:
            self._models[id(module)] = _Model()
            weakref.finalize(module, self._models.pop, id(module)).atexit = False
        return self._models[id(module)]

    def _situation(self, model: _Model, summary: Summary, parts: arguments.Parts) -> _Situation:
        # The first backward of a step makes the gradients, and the last may exchange them.
        place = min(self._rounds, 2), self._rounds + 1 == self._rounds_of_last_step
        kind = arguments.kind_of(parts)
        key = (
            (summary.attributes, summary.weights, kind, _settings()),
            torch.is_grad_enabled() and place,
        )
        if key not in model.situations:
            if len(model.categories) > _MOST_SITUATIONS:
                model.categories.clear()
            categories = model.categories.setdefault(kind, defaultdict(set))
            model.situations[key] = _Situation(
                History(self._warm_calls, self._capacity, categories)
            )
            if len(model.situations) > _MOST_SITUATIONS:
                model.situations.popitem(last=False)
        model.situations.move_to_end(key)
        return model.situations[key]

    def _must_run(self, call: ModelCalled) -> bool:
        number = self.shadow.call
        if any(first <= number <= last for first, last in self._forced):
            return True
        if self._real_round is not None and number - self._real_round < _MOST_MISSES:
            return True
        return (call.with_gradients and self._step_must_run) or self._wants_a_real_call()

    def _note_real_call(self, trains: bool) -> None:
        if trains:
            self._real_round, self._step_has_run = self.shadow.call, True

    def _skip(
        self,
        call: ModelCalled,
        situation: _Situation,
        cover: Record,
        sizes: tuple[int, ...],
        parts: arguments.Parts,
        summary: Summary,
    ) -> Any:
        assert situation.template is not None
        history, shadow = situation.history, self.shadow
        history.growth.was_skipped = True
        history.highest_skipped = max(history.highest_skipped, shadow.level + cover.rise)
        situation.skipped = (situation.skipped or (shadow.call,))[0], shadow.call
        shadow.suspect(shadow.level + cover.forward_rise)
        self._running = []  # their rounds are not whole
        self._events.send(WorkSkipped(is_a_call=True))
        trained = [t for t, gets in zip(summary.trainable, situation.trained, strict=False) if gets]
        with self._events.as_if_called(call), without_anomaly_mode():
            output = outputs.stand_in(
                situation.template,
                sizes,
                parts.tensors,
                trained,
                self._store,
                lambda: _SkippedGraph(self, cover),
            )
        if cover.cached:
            self._autocast_debts.append(shadow.borrow(cover.cached))
        return output

    def _run(
        self,
        call: ModelCalled,
        run: Callable[[], Any],
        model: _Model,
        situation: _Situation,
        parts: arguments.Parts,
        before: Summary,
    ) -> Any:
        given, history = parts.tensors, situation.history
        record = Record(arguments.with_contents(given, self._store), self.shadow.level)
        users, changes = list(map(_users, given)), _changes(parts)
        reads, chance, compiled = self._log.known_reads.copy(), _generators(), compilations()
        output = run()
        record.rise = record.forward_rise = self._follow() - record.level
        reads = self._log.known_reads - reads
        history.reads_flags |= reads[torch.bool] > 0
        history.reads_counts |= reads.total() > reads[torch.bool] or any(t.is_cpu for t in given)
        if _generators() != chance:
            history.note_chance()
        if compilations() != compiled:  # another shape may make it give up compiling
            history.forget_records()
            return output
        after = arguments.take_apart((call.args, call.kwargs))
        if not after or _changes(after) != changes:
            return output
        now = model.state.summarize(call.module)
        if (now.attributes, now.lengths) != (before.attributes, before.lengths):
            return output
        del after
        kept = tuple(i for i, tensor in enumerate(given) if _users(tensor) > users[i])
        if (seen := outputs.describe(output, given, kept, self._store)) is None:
            return output
        record.held = self.shadow.level - record.level - sum(size for _, size in seen.storages)
        if record.held >= -history.tolerance:  # else an output is memory that it had before
            record.held = max(record.held, 0)
            has_graph = any(getattr(slot, "requires_grad", False) for slot in seen.template.slots)
            trainable = list(map(weakref.ref, before.trainable)) if has_graph else []
            self._running.append(
                _Running(situation, record, seen, trainable, has_graph, wraps_a_model(call.module))
            )
            model.misses[call.with_gradients] = 0
        return output

    def _follow(self) -> int:
        """Credits the peak since the last time to the calls that are not over, and gives it."""
        peak = self.shadow.take_peak()
        for running in self._running:
            if running.has_graph:
                running.record.rise = max(running.record.rise, peak - running.record.level)
        # What fills an emptied cache decides how it fragments. And a script that resets torch's
        # peak is about to measure a call, which it may choose its batch by.
        now = self.shadow.reading
        restarts = min(now.retries, _MOST_RESTARTS), min(now.resets, _MOST_RESTARTS)
        if restarts != self._restarts:
            self._restarts = restarts
            for model in list(self._models.values()):
                for situation in model.situations.values():
                    situation.history.forget_records()
        return peak

    def _clear_autocast_cache(self, clear: Callable[[], None]) -> None:
        if torch.compiler.is_compiling() or not (self._running or self._autocast_debts):
            return clear()
        if self._events.is_in_a_call or was_started_before_fork():
            return clear()
        while self._autocast_debts:
            self.shadow.repay(self._autocast_debts.pop())
        self.shadow.update()
        level = self.shadow.level
        clear()
        self.shadow.update()
        freed = level - self.shadow.level
        for record in (running.record for running in self._running):
            share = min(freed, record.held)
            record.held, record.cached = record.held - share, record.cached + share
            freed -= share

    def _before_backward(self, _: BackwardStarted) -> None:
        self._follow()
        self._level_at_backward = self.shadow.level

    def _end_round(self, event: BackwardEnded) -> None:
        rise = self._follow() - self._level_at_backward
        if event.has_failed or not event.fills_gradients:
            # What `autograd.grad` builds and keeps, a stand-in cannot.
            self._running = [running for running in self._running if not running.has_graph]
            return
        for running in self._running:
            running.record.backward_rise = rise
        self._running = [each for each in self._running if self._note_gradients(each)]
        self._finish_records(lambda _: True)
        self._real_round, self._rounds = None, self._rounds + 1

    def _note_gradients(self, running: _Running) -> bool:
        """False if a stand-in's gradients would take other memory than these do."""
        situation, record = running.situation, running.record
        weights = [reference() for reference in running.trainable]
        gradients = [w.grad if w is not None and w.is_leaf else None for w in weights]
        present = [each for each in gradients if each is not None]
        hooked = [w is not None and has_gradient_hooks(w) for w in weights]
        # ZeRO-3 has a weight whole only while its module runs.
        is_whole = all(w is not None and w.numel() for w in weights)
        situation.trained = tuple(
            is_whole and (has_hook or gradient is not None)
            for has_hook, gradient in zip(hooked, gradients, strict=True)
        )
        if weights and (any(hooked) or not (present and is_whole)):  # an engine takes them
            self._step_must_run = True  # since it has half of a step now
            outputs_alive = sum(size for storage, size in running.seen.storages if storage())
            if not any(situation.trained):
                record.left = max(0, self.shadow.level - record.level - outputs_alive)
        is_in_buckets = running.is_around_an_engine and any(map(is_a_view, present))
        return not (is_in_buckets or any(gradient.is_sparse for gradient in present))

    def _finish_records(self, is_over: Callable[[_Running], bool]) -> None:
        over = list(filter(is_over, self._running))
        self._running = [running for running in self._running if not is_over(running)]
        for running in over:
            situation, record, history = (
                running.situation,
                running.record,
                running.situation.history,
            )
            if situation.template != running.seen.template:
                situation.dimensions = Dimensions()
            situation.template = running.seen.template
            situation.dimensions.add(record.inputs.sizes, running.seen.sizes)
            if running.has_graph or record.held <= history.tolerance:  # else it has left memory
                history.add(record)
            if situation.skipped and history.slack:
                self.shadow.suspect(history.highest_skipped + history.slack, situation.skipped)


def _is_ordinary() -> bool:
    is_on_main_thread = threading.current_thread() is threading.main_thread()
    is_recorded = torch.cuda.is_current_stream_capturing() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_on_main_thread and not is_recorded and not is_run_by_a_transform()


def _settings() -> Hashable:
    """Those of torch that choose kernels."""
    cuda = torch.backends.cuda
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),  # type: ignore[no-untyped-call]
        (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
    )


def _users(tensor: Tensor) -> int:
    return users_of_tensor(tensor) + users_of_storage(tensor)


def _changes(parts: arguments.Parts) -> Hashable:
    """It differs once a call has changed its arguments, as it does a key-value cache."""
    about = ((id(t), 0 if t.is_inference() else in_place_changes(t)) for t in parts.tensors)
    return parts.layout, tuple(about)


def _generators() -> Hashable:
    """The states of those on the host."""
    state: Any = numpy.random.get_state()
    own = torch.default_generator.get_state().numpy().tobytes()
    return random.getstate(), state[1].tobytes(), state[2], own
