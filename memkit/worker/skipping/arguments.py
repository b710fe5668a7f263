"""Takes a call's arguments or outputs apart into tensors and the rest, whatever holds them."""

import io
import pickle
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from memkit.backends.null.values.store import UNKNOWN, ValueStore, is_float
from memkit.worker.choices.numbers import MadeUp
from memkit.worker.skipping.history import Inputs

_NO_DATA = (type, nn.Module, FunctionType, BuiltinFunctionType, MethodType, ModuleType)
_MOST_IN_A_SMALL_TENSOR = 64


class Parts(NamedTuple):
    layout: bytes  # all that is neither of the following, by value
    tensors: list[Tensor]
    others: list[Any]  # code, generators and made-up numbers, whose values do not count


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # without its memo, equal values give equal bytes
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self.others: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor):
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        if isinstance(value, (*_NO_DATA, MadeUp, torch.Generator)):
            self.others.append(value)
            return -len(self.others)
        return None


def take_apart(value: Any) -> Parts | None:
    """None if pickle cannot look into it."""
    splitter = _Splitter(file := io.BytesIO())
    try:
        splitter.dump(value)
    except Exception:  # any object's own code may run here
        return None
    return Parts(file.getvalue(), [t for _, t in splitter.tensors.values()], splitter.others)


class _Joiner(pickle.Unpickler):
    parts: Parts

    def persistent_load(self, place: int) -> Any:
        return self.parts.tensors[place] if place >= 0 else self.parts.others[-place - 1]


def put_together(parts: Parts) -> Any:
    joiner = _Joiner(io.BytesIO(parts.layout))
    joiner.parts = parts
    return joiner.load()


def keep_weakly(value: Any) -> Callable[[], Any]:
    """A module or a closure may hold memory on the card. It gives None once that has gone."""
    if isinstance(value, MethodType):
        return weakref.WeakMethod(value)
    return weakref.ref(value) if isinstance(value, nn.Module | FunctionType) else lambda: value


def is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    return is_ordinary and tensor.layout is torch.strided


def kind_of(parts: Parts) -> object:
    """All but the sizes and values of the tensors."""
    tensors = tuple(
        (t.dtype, t.device, t.dim(), t.requires_grad, t.is_contiguous()) for t in parts.tensors
    )
    others = tuple(
        getattr(each, "__code__", None) or (id(each) if isinstance(each, _NO_DATA) else type(each))
        for each in parts.others
    )
    return parts.layout, tensors, others


def sizes_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(size for tensor in tensors for size in tensor.shape)


def with_contents(tensors: Sequence[Tensor], store: ValueStore) -> Inputs:
    sizes = sizes_of(tensors)
    traits: list[Hashable] = []
    amounts: list[int] = []
    for tensor in tensors:
        if is_float(tensor) and tensor.dim():
            continue
        if not tensor.numel() or tensor.is_complex() or store.certainty(tensor) == UNKNOWN:
            traits += [None] * 3
            amounts += [0] * 4
            continue
        known = store.read(tensor.detach())
        values = numpy.atleast_1d((known.double() if is_float(known) else known.long()).numpy())
        least, most = values.min().item(), values.max().item()
        traits += [least, most, bool((values == numpy.arange(values.shape[-1])).all())]
        amounts.append(int((values > 0).sum()))
        # Lengths, or positions in a packed batch. Of tokens, only the count can matter.
        if most > 1 and (values.size <= _MOST_IN_A_SMALL_TENSOR or most <= max(sizes, default=0)):
            amounts += [most, values.clip(min=0).sum().item(), int((values == 0).sum())]
        else:
            amounts += [0] * 3
    return Inputs(sizes, tuple(traits), tuple(amounts))
