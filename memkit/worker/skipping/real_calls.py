"""Follows each call that runs until its backward has ended, and makes a Record of it."""

import random
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from memkit.backends.null.device import NullDevice
from memkit.compat.autograd import (
    has_gradient_hooks,
    in_place_changes,
)
from memkit.compat.compiler import compilations
from memkit.compat.tensors import is_a_view, users_of_storage, users_of_tensor
from memkit.probes.events import ModelCalled
from memkit.probes.model_calls import wraps_a_model
from memkit.worker.skipping import arguments, outputs
from memkit.worker.skipping.dimensions import Dimensions
from memkit.worker.skipping.history import Record
from memkit.worker.skipping.shadow import Shadow
from memkit.worker.skipping.situations import Look, Situation

_LONGEST_ROUND = 64  # calls that wait for one backward


@dataclass
class _Running:
    """A call that has run, and whose record is not complete yet."""

    situation: Situation
    record: Record
    seen: outputs.Seen
    trainable: list[weakref.ref[Tensor]]
    has_graph: bool
    is_around_an_engine: bool


class RealCalls:
    def __init__(self, device: NullDevice, shadow: Shadow) -> None:
        self._log, self._store, self._shadow = device.log, device.value_layer.store, shadow
        self._running: list[_Running] = []
        self.has_an_engine_begun = False  # with a step's gradients, so that the rest must run

    @property
    def has_open_records(self) -> bool:
        return bool(self._running)

    def run(self, call: ModelCalled, run: Callable[[], Any], look: Look) -> Any:
        given, history = look.parts.tensors, look.situation.history
        record = Record(arguments.with_contents(given, self._store), self._shadow.level)
        users, changes = list(map(_users, given)), _changes(look.parts)
        reads, chance, compiled = self._log.known_reads.copy(), _generators(), compilations()
        output = run()
        record.rise = record.forward_rise = self.follow() - record.level
        reads = self._log.known_reads - reads
        history.reads_flags |= reads[torch.bool] > 0
        history.reads_counts |= reads.total() > reads[torch.bool] or any(t.is_cpu for t in given)
        if _generators() != chance:
            history.note_chance()
        if compilations() != compiled:  # another shape may make it give up compiling
            history.forget_records()
            return output
        kept = tuple(place for place, tensor in enumerate(given) if _users(tensor) > users[place])
        with suppress(Exception):  # of any object that it looks into; then there is no record
            if _has_changed_nothing(call, look, changes):
                self._open_record(call, look, record, output, kept)
        return output

    def _open_record(
        self, call: ModelCalled, look: Look, record: Record, output: Any, kept: tuple[int, ...]
    ) -> None:
        note_use = partial(_note_use, record)
        seen = outputs.describe(output, look.parts.tensors, kept, self._store, note_use)
        if seen is None:
            return
        held = self._shadow.level - record.level - sum(size for _, size in seen.storages)
        if held < -look.situation.history.tolerance:  # an output is memory that it had before
            return
        record.held = max(held, 0)
        has_graph = seen.template.has_graph
        trainable = list(map(weakref.ref, look.summary.trainable)) if has_graph else []
        self._running.append(
            _Running(look.situation, record, seen, trainable, has_graph, wraps_a_model(call.module))
        )
        look.model.misses[call.with_gradients] = 0

    def follow(self) -> int:
        """Credits the peak since the last time to the calls that are not over, and gives it."""
        peak = self._shadow.take_peak()
        for running in self._running:
            if running.has_graph:
                running.record.rise = max(running.record.rise, peak - running.record.level)
        return peak

    def before_a_call(self) -> None:
        self.follow()
        self._finish_records(lambda running: not running.has_graph)
        del self._running[:-_LONGEST_ROUND]

    def drop_the_round(self) -> None:
        """It is not whole, or it builds and keeps what no stand-in can, as `autograd.grad` does."""
        self._running = [running for running in self._running if not running.has_graph]

    def note_cache_cleared(self, freed: int) -> None:
        """Autocast's. So that much was not held by a graph."""
        for record in (running.record for running in self._running):
            share = min(freed, record.held)
            record.held, record.cached = record.held - share, record.cached + share
            freed -= share

    def end_round(self, backward_rise: int) -> None:
        for running in self._running:
            running.record.backward_rise = backward_rise
        self._running = [each for each in self._running if self._note_gradients(each)]
        self._finish_records(lambda _: True)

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
            self.has_an_engine_begun = True
            outputs_alive = sum(size for storage, size in running.seen.storages if storage())
            if not any(situation.trained):
                record.left = max(0, self._shadow.level - record.level - outputs_alive)
        is_in_buckets = running.is_around_an_engine and any(map(is_a_view, present))
        return not (is_in_buckets or any(gradient.is_sparse for gradient in present))

    def _finish_records(self, is_over: Callable[[_Running], bool]) -> None:
        over = list(filter(is_over, self._running))
        self._running = [running for running in self._running if not is_over(running)]
        for running in over:
            situation, record = running.situation, running.record
            history = situation.history
            if situation.template != running.seen.template:
                situation.dimensions = Dimensions()
            situation.template = running.seen.template
            situation.dimensions.add(record.inputs.sizes, running.seen.sizes)
            if running.has_graph or record.held <= history.tolerance:  # else it has left memory
                history.add(record)
            if situation.skipped and history.slack:
                self._shadow.suspect(history.highest_skipped + history.slack, situation.skipped)


def _note_use(record: Record, output: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        record.used_outputs |= {output}


def _has_changed_nothing(call: ModelCalled, look: Look, changes: Hashable) -> bool:
    after = arguments.take_apart((call.args, call.kwargs))
    if after is None or _changes(after) != changes:
        return False
    before, now = look.summary, look.model.state.summarize(call.module)
    return (now.attributes, now.lengths) == (before.attributes, before.lengths)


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
