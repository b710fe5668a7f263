"""What a call of a model is given, and whether the module is a model at all."""

import itertools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from memkit.compat.compiler import is_compiled
from memkit.compat.modules import own_parameters
from memkit.compat.tensors import nested_leaves
from memkit.integrations import libraries
from memkit.probes import events
from memkit.records.measurement import TensorShape

MOST_TENSORS = 4  # that describe an input
_WRAPPERS = {name for library in libraries() for name in library.wrappers}
_surveys: WeakIdKeyDictionary = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


class _Survey(NamedTuple):
    has_a_wrapper: bool
    holders: list[weakref.ref[nn.Module]]  # of parameters


def _survey(module: nn.Module) -> _Survey:
    """As at its first call. Walking a large model takes longer than a skipped step."""
    if module not in _surveys:
        every = list(module.modules())
        kinds = {base.__name__ for kind in set(map(type, every)) for base in kind.__mro__}
        holders = [
            each for each in every if type(own_parameters(each)) is dict and own_parameters(each)
        ]
        _surveys[module] = _Survey(not kinds.isdisjoint(_WRAPPERS), list(map(weakref.ref, holders)))
    survey: _Survey = _surveys[module]
    return survey


def wraps_a_model(module: nn.Module) -> bool:
    """Whether it is, or has, a module that does more than compute, as an engine or a logger."""
    return _survey(module).has_a_wrapper


def is_only_a_wrapper(module: nn.Module) -> bool:
    return wraps_a_model(module) and not is_compiled(module)


def describe_call(module: nn.Module, args: Any, kwargs: Any) -> events.ModelCalled:
    given, with_gradients = shapes_of(args, kwargs), torch.is_grad_enabled()
    holders = (reference() for reference in _survey(module).holders)
    weights = [w for each in holders if each is not None for w in own_parameters(each).values()]
    trained = sum(weight is not None and weight.requires_grad for weight in weights)
    kind = type(module), len(weights), with_gradients and trained, with_gradients, module.training
    elements = sum(math.prod(shape.sizes) for _, shape in given)
    return events.ModelCalled(
        module, args, kwargs, with_gradients, given[:MOST_TENSORS], elements, kind
    )


def shapes_of(args: Any, kwargs: Any) -> events.Input:
    named = [*(("", arg) for arg in args), *((f"{key} ", value) for key, value in kwargs.items())]
    return tuple(
        (name, TensorShape(str(leaf.dtype).removeprefix("torch."), tuple(leaf.shape)))
        for name, value in named
        for leaf in nested_leaves(value)
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested and leaf.dim()
    )


def uses_the_card(module: nn.Module, args: Any, kwargs: Any) -> bool:
    tensors = itertools.chain(nested_leaves((args, kwargs)), module.parameters())
    return any(isinstance(each, torch.Tensor) and each.is_cuda for each in tensors)
