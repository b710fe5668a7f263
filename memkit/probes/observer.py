"""Notes what a script's steps are: their inputs, precision and parallelism, and any evaluation."""

import math
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from memkit.integrations import deepspeed, libraries
from memkit.probes.events import (
    BackwardEnded,
    BackwardStarted,
    BatchLoaded,
    Events,
    Input,
    ModuleEntered,
    ModuleLeft,
    UpdateEnded,
    describe_input,
)
from memkit.probes.model_calls import MOST_TENSORS, shapes_of
from memkit.probes.storages import tensors_in
from memkit.records.advice import Change
from memkit.records.measurement import INFERENCE_PHASES, Observed

EVALUATION, GENERATION = INFERENCE_PHASES
_MOST_INPUTS = 8
_GENERATING = re.compile(
    r"_?generate(_(batch|fn|images?|samples?|text|tokens?))?"
)  # a caller's name
# By the name of a module's class, or of one that it derives from.
_PARALLELISM = {kind: name for each in libraries() for kind, name in each.parallelism.items()}


class Observer:
    """Looks at each call of a module that no other module has made."""

    def __init__(
        self, events: Events, enter_inference: Callable[[str | None], None] = lambda _: None
    ) -> None:
        self._enter_inference = enter_inference
        self._is_active = True
        self._in_backward = False  # checkpointing calls modules in there
        self._kinds: set[type] = set()
        self._trained: set[int] = set()  # modules that ran with gradients on, by id
        self._evaluated: set[int] = set()
        self._has_generated = False
        self.has_evaluated_in_training = False  # a sanity check before it is cut short
        self._sizes: dict[Input, int] = {}  # of each input that was trained on, in elements
        self._largest_other_input: Input = ()  # for a script that trains nothing
        self._inputs: dict[int, set[Input]] = {}  # in this step, by module
        self._first_inputs: dict[int, set[Input]] = {}
        self.shapes_varied = False
        self._backward_passes = self._most_backward_passes = 0
        self._optimizers: dict[str, None] = {}
        self._parallelism: dict[str, None] = {}
        self._autocast: str | None = None
        self._savings: set[Change] = set()
        self._lengths: Counter[int] = Counter()
        self._calls = events.subscribe({ModuleEntered: self._enter, ModuleLeft: self._leave})
        readers: dict[type, Callable[[Any], object]] = {
            BackwardStarted: self._note_backward,
            BackwardEnded: self._note_backward,
            UpdateEnded: self._note_optimizer,
            BatchLoaded: self._note_lengths,
        }
        self._subscription = events.subscribe(readers)

    def stop_watching_calls(self, keeps_hooks: bool) -> None:
        """Compiled code would be compiled again if the hooks on modules went."""
        self._is_active = False
        if not keeps_hooks:
            self._calls.close()

    def end_step(self) -> None:
        for module, inputs in self._inputs.items():
            if self._first_inputs.setdefault(module, inputs) != inputs:
                self.shapes_varied = True
        self._most_backward_passes = max(self._most_backward_passes, self._backward_passes)
        self._inputs, self._backward_passes = {}, 0
        if len(self._sizes) > 8 * _MOST_INPUTS:
            self._sizes = {given: self._sizes[given] for given in self._largest_inputs()}

    def restart(self) -> None:
        """The passes so far were no steps."""
        self._sizes, self._first_inputs, self.shapes_varied = {}, {}, False
        self._backward_passes = self._most_backward_passes = 0

    def _largest_inputs(self) -> list[Input]:
        return sorted(self._sizes, key=self._sizes.__getitem__, reverse=True)[:_MOST_INPUTS]

    def finish(self) -> Observed:
        self._calls.close()
        self._subscription.close()
        return self.so_far()

    def so_far(self) -> Observed:
        largest = self._largest_inputs() or [self._largest_other_input]
        return Observed(
            inputs=tuple(describe_input(each) for each in largest if each),
            largest_input=tuple(shape for _, shape in largest[0]),
            shapes_varied=self.shapes_varied,
            autocast=self._autocast,
            parallelism=tuple(self._parallelism),
            optimizers=tuple(self._optimizers),
            backward_passes=self._most_backward_passes,
            # A teacher or a reference model is called as in an evaluation, but never trained.
            evaluation=bool(self._evaluated & self._trained if self._trained else self._evaluated),
            generation=self._has_generated,
            savings=tuple(change.title for change in Change if change in self._savings),
            lengths=tuple(sorted(self._lengths.items())),
        )

    def _note_backward(self, event: BackwardStarted | BackwardEnded) -> None:
        self._in_backward = isinstance(event, BackwardStarted)
        self._backward_passes += self._in_backward and event.fills_gradients

    def _note_optimizer(self, event: UpdateEnded) -> None:
        if type(event.optimizer) not in self._kinds:
            self._kinds.add(type(event.optimizer))
            self._savings.update(_savings_of(event.optimizer))
        if event.is_outermost:
            self._optimizers[type(event.optimizer).__name__] = None

    def _note_lengths(self, event: BatchLoaded) -> None:
        self._lengths.update(1 << (n - 1).bit_length() for n in _lengths_in(event.batch) if n)

    def _enter(self, call: ModuleEntered) -> None:
        if self._in_backward and call.with_gradients:
            self._savings.add(Change.CHECKPOINTING)
        if self._in_backward or not (self._is_active and call.is_a_models):
            return
        if type(call.module) not in self._kinds:
            self._note_kind(call.module)
        if call.with_gradients:
            self._trained.add(id(call.module))
        if self._autocast is None:
            self._autocast = _autocast_dtype()
        if call.is_outermost:
            self._enter_inference(None if call.with_gradients else self._inference(call.module))

    def _inference(self, module: nn.Module) -> str | None:
        """Not every call without gradients is one: a step may ask a frozen model, or its own."""
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if any(_GENERATING.fullmatch(name) for name in callers):
            self._has_generated = True
            return GENERATION
        if module.training or not any(p.requires_grad for p in module.parameters()):
            return None
        if self._trained and id(module) not in self._trained:
            return None
        self._evaluated.add(id(module))
        self.has_evaluated_in_training |= bool(self._trained)
        return EVALUATION

    def _leave(self, call: ModuleLeft) -> None:
        if not (call.is_outermost and self._is_active and call.is_a_models):
            return
        given = shapes_of(call.args, call.kwargs)[:MOST_TENSORS]
        if given and call.with_gradients:
            self._inputs.setdefault(id(call.module), set()).add(given)
            if id(call.module) == next(iter(self._inputs)):  # later ones get activations
                self._sizes[given] = _elements(given)
        else:
            self._largest_other_input = max(self._largest_other_input, given, key=_elements)

    def _note_kind(self, module: nn.Module) -> None:
        self._kinds.add(type(module))
        for kind in type(module).__mro__:
            if name := _PARALLELISM.get(kind.__name__):
                stage = deepspeed.zero_stage(module)
                self._parallelism[name if stage is None else f"{name} ZeRO-{stage}"] = None
        # FSDP2 gathers its own before this hook of a layer runs.
        for parameter in module.parameters(recurse=False):
            is_spread = type(parameter).__name__ == "DTensor"
            if is_spread and "FSDPModule" not in [kind.__name__ for kind in type(module).__mro__]:
                self._parallelism["tensor parallelism"] = None


def _savings_of(optimizer: Any) -> Iterator[Change]:
    if any(group.get("fused") for group in optimizer.param_groups):
        yield Change.FUSED_OPTIMIZER
    state = tensors_in(list(getattr(optimizer, "state", {}).values()))
    if any(tensor.itemsize == 1 and tensor.dim() for tensor in state):
        yield Change.EIGHT_BIT_OPTIMIZER


def _lengths_in(batch: Any) -> list[int]:
    """Of a batch as transformers takes it: padded, or with sequences laid end to end."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not (isinstance(ids, torch.Tensor) and ids.is_cpu and ids.dim() == 2):
        return []
    mask, places = batch.get("attention_mask"), batch.get("position_ids")
    if isinstance(places, torch.Tensor) and places.shape == ids.shape:
        flat = places.flatten()
        lengths = flat[flat.roll(-1) == 0] + 1
        return lengths[lengths > 1].tolist()  # padding has the place 0
    if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        return mask.count_nonzero(1).tolist()
    return [ids.shape[1]] * len(ids)


def _elements(given: Input) -> int:
    return sum(math.prod(shape.sizes) for _, shape in given)


def _autocast_dtype() -> str | None:
    for device_type in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device_type):
            return str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")
    return None
