"""Decides which calls of an operator get a recipe, and makes it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memkit.backends.null.values import made_up
from memkit.backends.null.values.operator import Args, Kwargs, Operator
from memkit.backends.null.values.recipes import DEEPEST, MOST_WORK, Deferred, Step, is_plain
from memkit.backends.null.values.signature import flatten, tensors_at
from memkit.backends.null.values.store import EXACT, MADE_UP, UNKNOWN, is_float, is_small
from memkit.common.sizes import MOST_FLOATS, MOST_INTEGERS

Sources = dict[int, "Deferred | Tensor"]  # for each input, by its id

# Besides pointwise operators. Floats that go through any other are a model's, and stay unknown.
_MOVING = frozenset({"copy_", "cat", "cumsum", "flip", "roll", "tril", "triu", "tril_", "triu_"})
_SUMMING = frozenset({"sum", "mean", "prod", "std", "var", "amax", "amin", "linalg_vector_norm"})
_DECIDING = made_up.SELECTING | made_up.COMPARING | {"all", "any"}


class _Slot(NamedTuple):
    """Stands for a device tensor among a call's arguments, which must not keep it alive."""

    place: int


def find_sources(
    wrapper: Operator, inputs: list[Tensor], or_weights: bool = False
) -> Sources | None:
    """None unless an input has a recipe, all others are known, and the call is worth following."""
    recipes, name = wrapper.context.recipes, wrapper.signature.name
    found = {id(tensor): each for tensor in inputs if (each := recipes.find(tensor))}
    if not found or any(each.recipe.step.depth >= DEEPEST for each in found.values()):
        return None
    others = [tensor for tensor in inputs if id(tensor) not in found]
    if wrapper.lowest_certainty(others) == UNKNOWN or not all(map(is_plain, others)):
        return None
    floats = [tensor for tensor in inputs if id(tensor) in found and is_float(tensor)]
    if not or_weights and any(tensor.requires_grad and not is_small(tensor) for tensor in floats):
        return None  # a weight, whose values training would change
    is_light = wrapper.signature.is_pointwise or name in _MOVING or name in _DECIDING
    is_summed = name in _SUMMING and all(tensor.numel() <= MOST_INTEGERS for tensor in floats)
    if floats and not (is_light or is_summed):
        return None
    return {**found, **{id(tensor): wrapper.store.read(tensor) for tensor in others}}


def is_worth_a_recipe(wrapper: Operator, outputs: list[Tensor]) -> bool:
    """For a call whose inputs are known, and whose outputs are random or too large to keep."""
    signature = wrapper.signature
    if signature.name == "zero_" and is_float(outputs[0]):  # gradients, and optimizers' state
        return False
    is_made_from_nothing = signature.is_random or not signature.reads
    is_light = signature.is_pointwise or signature.name in _MOVING
    return is_made_from_nothing or is_light or not any(map(is_float, outputs))


def give_made_up_values(wrapper: Operator, tensor: Tensor) -> bool:
    """For a router's scores, if they are too many to make one now."""
    step = Step(partial(_make_up, tensor.to("meta")), (), MADE_UP, tensor.numel(), 0)
    return wrapper.context.recipes.keep(tensor, step, 0, None)


def keep_value(wrapper: Operator, tensor: Tensor, value: Tensor, certainty: int) -> None:
    """For one that has been computed already, and is too large for the device's own memory."""
    wrapper.context.recipes.keep(tensor, Step(list, [value], certainty, 0, 0), 0, None)


def _make_up(like: Tensor, _: object) -> list[Tensor]:
    return [made_up.values_for(like)]


class Call:
    """Make it before the real kernel runs, and call `defer` after."""

    def __init__(
        self, wrapper: Operator, args: Args, kwargs: Kwargs, sources: Sources, certainty: int
    ) -> None:
        self._wrapper, self._args, self._kwargs = wrapper, args, kwargs
        self._sources, self._certainty = sources, certainty
        self._written = tensors_at(wrapper.signature.writes, args, kwargs)
        self._earlier = {id(t): wrapper.context.recipes.around(t) for t in self._written[:1]}
        self.seed = _position_of_generator(args, kwargs) if wrapper.signature.is_random else 0

    @property
    def writes_into_a_recipe(self) -> bool:
        """As `mask[0] = True` does, after which the whole must still be known."""
        return any(self._earlier.values())

    def defer(self, result: Any) -> None:
        wrapper, outputs = self._wrapper, flatten([result]) + self._written
        wanted = {id(t): (at, t) for at, t in enumerate(outputs) if t.is_cuda}
        for _, tensor in wanted.values():
            wrapper.store.forget(tensor)
        if not wanted or (step := self._step(outputs)) is None:
            return
        is_cheap = step.work <= 4 * MOST_FLOATS and not self.writes_into_a_recipe
        if is_cheap and all(not is_float(t) and wrapper.store.can_hold(t) for t in outputs):
            with suppress(Exception):  # ids and masks are nearly always used
                values = wrapper.context.recipes.outputs(step)
                for at, tensor in wanted.values():
                    wrapper.store.write(tensor, values[at], step.certainty)
            return
        for at, tensor in wanted.values():
            wrapper.context.recipes.keep(tensor, step, at, self._earlier.get(id(tensor)))

    def _step(self, outputs: list[Tensor]) -> Step | None:
        signature = self._wrapper.signature
        if not all(map(is_plain, outputs)) or signature.name.startswith("_foreach"):
            return None
        if signature.is_random and not signature.takes_generator:
            return None  # it would draw from the workload's own generator
        if signature.is_random and not is_small(outputs[0]) and made_up.is_weight(outputs[0]):
            return None
        places: dict[int, int] = {}
        inputs: list[Deferred | Tensor] = []

        def slot(tensor: Tensor) -> Tensor | _Slot:
            if id(tensor) not in self._sources:  # it is only written
                return tensor.to("meta")
            if id(tensor) not in places:
                places[id(tensor)] = len(inputs)
                source = self._sources[id(tensor)]
                inputs.append(tensor.clone() if source is tensor else source)  # the host's own
            return _Slot(places[id(tensor)])

        args, kwargs = _mapped(slot, (self._args, self._kwargs))
        parents = [each for each in inputs if isinstance(each, Deferred)]
        work = sum(t.numel() for t in outputs[:1]) + sum(p.recipe.step.work for p in parents)
        if work > MOST_WORK:
            return None
        certainty = MADE_UP if signature.is_random and is_float(outputs[0]) else self._certainty
        return Step(
            partial(_run, self._wrapper, args, kwargs, self.seed),
            inputs,
            min([certainty, EXACT, *(parent.certainty for parent in parents)]),
            work,
            1 + max((parent.recipe.step.depth for parent in parents), default=0),
        )


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Not a closure that calls itself: that is a reference cycle, and would keep tensors alive."""
    if isinstance(value, Tensor | _Slot):
        return change(value)
    if isinstance(value, dict):
        return {name: _mapped(change, member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(change, member) for member in value]
    return value


def _run(
    wrapper: Operator, args: Any, kwargs: Any, seed: int, values: list[Tensor]
) -> list[Tensor]:
    if wrapper.signature.writes:
        values = [value.clone() for value in values]

    def fill(place: Tensor | _Slot) -> Tensor:
        if isinstance(place, _Slot):
            return values[place.place]
        return torch.empty_like(place, device="cpu")

    args, kwargs = _mapped(fill, (args, kwargs))
    tensors = {id(tensor): tensor for tensor in flatten([args, list(kwargs.values())])}
    result = wrapper.on_cpu(args, kwargs, tensors, seed)
    return flatten([result]) + tensors_at(wrapper.signature.writes, args, kwargs)


def _position_of_generator(args: Args, kwargs: Kwargs) -> int:
    """As a seed: checkpointing sets it back, and so gets its first draw again.

    The generator's own seed is left out, since by default that differs in each process.
    """
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
    with suppress(RuntimeError):  # while a CUDA graph is recorded
        return (given or torch.cuda.default_generators[torch.cuda.current_device() :])[
            0
        ].get_offset()
    return 0
