"""Remembers how a tensor was made, so that it is computed only if something reads it.

That is for random numbers, and for what is too large to carry its value. A recipe belongs to a
range of device memory, and goes when that is written or freed (csrc/certainty.c).
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from memkit.backends.null.runtime import Runtime
from memkit.backends.null.values.store import MADE_UP, extent, has_gaps, is_float
from memkit.common.sizes import MIB

# What a read may cost: the elements of one tensor, and those of all that led to it.
MOST_DEFERRED, MOST_WORK = 2**27, 2**29
DEEPEST = 48
_MOST_CACHED = 256 * MIB
_FEWEST_BEFORE_PRUNING, _MOST_CAPTURED_BEFORE_PRUNING = 1024, 64 * MIB


class Layout(NamedTuple):
    """Where a tensor lies within a range."""

    offset: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view_of(self, memory: Tensor) -> Tensor:
        start = self.offset // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device="cpu")
        return empty.set_(memory.untyped_storage(), start, self.shape, self.strides)


@dataclass(eq=False)
class Step:
    """One call of an operator. `run` takes the values of `inputs`, and gives its outputs."""

    run: Callable[[list[Tensor]], list[Tensor]]
    inputs: Sequence[Deferred | Tensor]
    certainty: int
    work: int
    depth: int


@dataclass(eq=False)
class Recipe:
    """A range holds one output of a step, and around it what `earlier` had there."""

    address: int
    size: int
    step: Step
    output: int
    layout: Layout
    earlier: Recipe | None
    foreign_launches: int  # until it was made


class Deferred(NamedTuple):
    recipe: Recipe
    layout: Layout
    certainty: int


class Recipes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._by_number: dict[int, Recipe] = {}
        self._numbers = itertools.count(1)
        self._prune_at, self._captured = _FEWEST_BEFORE_PRUNING, 0
        self._cache: OrderedDict[Recipe, Tensor] = OrderedDict()

    def find(self, tensor: Tensor) -> Deferred | None:
        if not (tensor.is_cuda and is_plain(tensor)):
            return None
        address, size = extent(tensor)
        if (recipe := self._by_number.get(self._runtime.recipe(address, size))) is None:
            return None
        certainty = recipe.step.certainty
        if recipe.foreign_launches != self._runtime.counter("foreign_launches"):
            if is_float(tensor):  # it may well be that kernel's output, which starts as zeros
                return None
            certainty = MADE_UP
        return Deferred(recipe, _layout(tensor, address - recipe.address), certainty)

    def around(self, tensor: Tensor) -> Recipe | None:
        """For a tensor that is about to be written: the recipe of a larger one that it is in."""
        found = self.find(tensor)
        if found is None or found.recipe.size == tensor.nbytes:
            return None
        whole = self._by_number.get(self._runtime.recipe(found.recipe.address, found.recipe.size))
        return whole if whole is found.recipe and whole.step.depth < DEEPEST else None

    def keep(self, tensor: Tensor, step: Step, output: int, earlier: Recipe | None) -> bool:
        if not is_plain(tensor) or not 0 < tensor.numel() <= MOST_DEFERRED:
            return False
        if earlier is None and has_gaps(tensor):
            return False
        own_address, own_size = extent(tensor)
        address, size = (earlier.address, earlier.size) if earlier else (own_address, own_size)
        if earlier is not None:
            step.certainty = min(step.certainty, earlier.step.certainty)
            step.depth = max(step.depth, earlier.step.depth + 1)
        layout = _layout(tensor, own_address - address)
        launches = self._runtime.counter("foreign_launches")
        self._prune()
        number = next(self._numbers)
        self._by_number[number] = Recipe(address, size, step, output, layout, earlier, launches)
        self._captured += sum(each.nbytes for each in step.inputs if isinstance(each, Tensor))
        self._runtime.set_recipe(address, size, number)
        return True

    def value(self, deferred: Deferred) -> Tensor:
        """A view of what is cached, so it must not be written to."""
        return deferred.layout.view_of(self._memory(deferred.recipe))

    def outputs(self, step: Step) -> list[Tensor]:
        return step.run(
            [each if isinstance(each, Tensor) else self.value(each) for each in step.inputs]
        )

    def _memory(self, recipe: Recipe) -> Tensor:
        if recipe not in self._cache:
            if recipe.earlier is None:
                memory = torch.empty(recipe.size, dtype=torch.uint8, device="cpu")
            else:
                memory = self._memory(recipe.earlier).clone()
            recipe.layout.view_of(memory).copy_(self.outputs(recipe.step)[recipe.output])
            while self._cache and sum(each.size for each in self._cache) > _MOST_CACHED:
                self._cache.popitem(last=False)
            self._cache[recipe] = memory
        self._cache.move_to_end(recipe)
        return self._cache[recipe]

    def _prune(self) -> None:
        """Drops the recipes of memory that is gone, with the values that they had captured."""
        if len(self._by_number) >= self._prune_at or self._captured > _MOST_CAPTURED_BEFORE_PRUNING:
            known = self._by_number
            self._by_number = {number: known[number] for number in self._runtime.live_recipes()}
            self._prune_at = max(_FEWEST_BEFORE_PRUNING, 2 * len(self._by_number))
            self._captured = 0
            self._cache.clear()


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not (tensor.is_conj() or tensor.is_neg())


def _layout(tensor: Tensor, offset: int) -> Layout:
    return Layout(offset, tensor.dtype, tuple(tensor.shape), tensor.stride())
