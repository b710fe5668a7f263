"""Sums up what could change the memory of a model's call, other than its arguments.

That is the plain attributes of its modules and their configs, the lengths of their containers,
their tensors, and the globals that the user's own `forward` names. A large model has tens of
thousands, so each call reads them with `map`, from places that were found once.
"""

import operator
import weakref
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from functools import partial
from itertools import chain, repeat
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memkit.common.collector import collector_paused
from memkit.compat import dispatcher
from memkit.compat.modules import CHILDREN, TENSOR_TABLES, UNUSED_BY_FORWARD
from memkit.integrations import libraries
from memkit.probes.callers import USER, authorship

_PLAIN = (bool, int, float, str, type(None), Enum, torch.dtype)
_CONTAINERS = (list, dict, set, tuple)
_MANY = 4  # beyond it, a list that grows between calls is a log, and makes no new situation
_IGNORED = UNUSED_BY_FORWARD | {name for library in libraries() for name in library.bookkeeping}
_ABOUT_A_WEIGHT = operator.attrgetter("requires_grad", "is_cuda", "dtype", "shape")


class Summary(NamedTuple):
    attributes: int  # a hash. A call that changes them cannot be skipped
    lengths: tuple[int, ...]  # of containers, which it must not change either
    weights: int  # and one of the parameters and buffers, which FSDP changes in any call
    trainable: list[Tensor]


class ModelState:
    """It holds nothing strongly, so no module or tensor lives longer for it."""

    def __init__(self) -> None:
        self._owners: list[weakref.ref[Any]] = []
        self._shape: Hashable = None  # of what was found, when it was

    @collector_paused()
    def summarize(self, model: nn.Module) -> Summary:
        with dispatcher.without_torch_function():
            values = self._values()
            if self._shape is None or self._shape != self._shape_of(values):
                values = self._survey(model)
            lengths = tuple(map(len, _pick(values, self._containers)))
            attributes = (
                self._shape,
                _pick(values, self._plain),
                tuple(map(min, lengths, repeat(_MANY))),
                tuple(map(_about, _pick(values, self._tensors))),
                tuple(_about_globals(self._forwards)),
            )
            tables = map(dict.values, _pick(values, self._tables))
            weights = [t for t in chain.from_iterable(tables) if t is not None]
            about = tuple(map(_ABOUT_A_WEIGHT, weights))
            trainable = {id(t): t for t, each in zip(weights, about, strict=True) if each[0]}
        return Summary(hash(attributes), lengths, hash(about), list(trainable.values()))

    def _values(self) -> list[Any]:
        alive = filter(partial(operator.is_not, None), map(operator.call, self._owners))
        return list(chain.from_iterable(map(dict.values, map(vars, alive))))

    def _shape_of(self, values: list[Any]) -> Hashable:
        if len(values) != self._count:
            return None
        kinds = tuple(map(type, _pick(values, self._watched)))
        if kinds != self._kinds:
            return None
        children = chain.from_iterable(map(dict.values, _pick(values, self._children)))
        return hash((self._count, tuple(map(id, children))))

    def _survey(self, model: nn.Module) -> list[Any]:
        modules = list(model.modules())
        configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__weakref__")}
        owners = [*modules, *(each for each in configs.values() if hasattr(each, "__dict__"))]
        self._owners = list(map(weakref.ref, owners))
        names, values = [name for each in owners for name in vars(each)], self._values()

        def places(kinds: Any, among: Iterable[str] | None = None) -> list[int]:
            return [
                place
                for place, (name, value) in enumerate(zip(names, values, strict=True))
                if issubclass(type(value), kinds)
                and (name in among if among else name not in _IGNORED)
            ]

        self._plain, self._tensors = places(_PLAIN), places(Tensor)
        self._containers = places(_CONTAINERS)
        self._tables, self._children = places(dict, TENSOR_TABLES), places(dict, [CHILDREN])
        self._watched = [*self._plain, *self._tensors, *self._containers, *self._tables]
        self._count, self._kinds = len(values), tuple(map(type, _pick(values, self._watched)))
        forwards = {vars(kind).get("forward") for kind in set(map(type, modules))}
        self._forwards = [
            each
            for each in forwards
            if isinstance(each, FunctionType) and authorship(each.__code__.co_filename) == USER
        ]
        self._shape = self._shape_of(values)
        return values


def _pick(values: list[Any], places: list[int]) -> tuple[Any, ...]:
    if len(places) < 2:  # itemgetter then gives no tuple
        return tuple(values[place] for place in places)
    picked: tuple[Any, ...] = operator.itemgetter(*places)(values)
    return picked


def _about(tensor: Tensor) -> Hashable:
    """A loss that a call leaves in an attribute would be stale after a skipped one."""
    if tensor.is_nested or (tensor.requires_grad and not tensor.dim()):
        return id(tensor)
    return tensor.dtype, tensor.shape


def _about_globals(functions: Iterable[FunctionType]) -> Iterator[Hashable]:
    for function in functions:
        names = function.__code__.co_names
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            if isinstance(value, dict):
                value = {key: value[key] for key in function.__code__.co_consts if key in value} | {
                    None: len(value)
                }
                yield tuple(map(_about_a_global, value.values()))
            elif callable(value) or isinstance(value, ModuleType) or not hasattr(value, "__dict__"):
                yield _about_a_global(value)
            else:  # as `args`
                yield tuple(_about_a_global(vars(value).get(name)) for name in names)


def _about_a_global(value: Any) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    return len(value) if isinstance(value, _CONTAINERS) else None
