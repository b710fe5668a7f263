"""Finds the Python names that hold tensors, by following what the running program can reach."""

import inspect
import itertools
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memkit.compat.tensors import address_of
from memkit.probes.callers import TRAINER, authorship

_MOST_OBJECTS, _MOST_MEMBERS, _MOST_NODES = 100_000, 5000, 20_000
_PLAIN = (str, bytes, int, float, bool, type(None))
_SEQUENCES = (list, tuple, deque, set, frozenset)


class Holder(NamedTuple):
    name: str  # as in "self.outputs"
    container: str | None  # the class of the list or dict that has it, if any
    address: int  # of the storage
    storage_bytes: int
    own_bytes: int
    has_graph: bool


class Survey(NamedTuple):
    time: int  # in allocations and frees
    holders: list[Holder]
    nodes: dict[str, int]  # by name: how many of autograd's its tensors keep


class _Place(NamedTuple):
    name: str
    container: str | None
    value: Any


def survey(time: int, device_type: str) -> Survey:
    """The shortest name of each tensor but a parameter. Names in the user's code come first."""
    graphs: dict[str, list[Any]] = defaultdict(list)
    seen: set[int] = set()
    holders, waiting = [], deque(_roots())
    while waiting and len(seen) < _MOST_OBJECTS:
        place = waiting.popleft()
        if id(value := place.value) in seen:
            continue
        seen.add(id(value))
        if not issubclass(type(value), Tensor):  # `isinstance` would wake lazy objects
            with suppress(RuntimeError):  # another thread has changed it
                waiting.extend(_members(place))
        elif type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
            if value.device.type == device_type:
                start = address_of(value) - value.storage_offset() * value.itemsize
                sizes = value.untyped_storage().nbytes(), value.nbytes
                holders.append(Holder(*place[:2], int(start), *sizes, value.grad_fn is not None))
            graphs[place.name] += filter(None, [value.grad_fn])
    return Survey(time, holders, {name: _count_nodes(roots) for name, roots in graphs.items()})


def _roots() -> list[_Place]:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    frames.sort(key=lambda frame: -authorship(frame.f_code.co_filename))
    roots = []
    for frame in frames:
        rank, variables = authorship(frame.f_code.co_filename), _variables_of(frame)
        if rank >= TRAINER:
            variables = frame.f_globals | variables
        elif not rank:  # of memkit's frames, only the one that calls a function's steps has any
            variables = {name: each for name, each in variables.items() if name == "step"}
        roots += [
            _Place(name, None, value) for name, value in variables.items() if name[:2] != "__"
        ]
    return roots


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, asking leaves a copy in the frame, which would keep its values alive."""
    asked = frame.f_locals
    variables = dict(asked)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        asked.clear()
    return variables


def _members(place: _Place) -> Iterator[_Place]:
    name, container, value = place
    kind = type(value)
    if issubclass(kind, (dict, *_SEQUENCES)):
        is_dict = issubclass(kind, dict)
        base = dict if is_dict else next(each for each in _SEQUENCES if issubclass(kind, each))
        members = dict.values(value) if is_dict else base.__iter__(value)
        for number, member in enumerate(itertools.islice(members, _MOST_MEMBERS)):
            if type(member) not in _PLAIN:
                yield _Place(name, container or kind.__name__, member)
            elif number > 100:  # a long list of numbers or text
                return
    elif kind is FunctionType:
        cells: tuple[CellType, ...] = value.__closure__ or ()
        for variable, cell in zip(value.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # it is empty
                yield _Place(variable, None, cell.cell_contents)
        if authorship(value.__code__.co_filename) >= TRAINER:
            used = value.__globals__.keys() & value.__code__.co_names
            yield from (_Place(each, None, value.__globals__[each]) for each in sorted(used))
    elif kind is MethodType:
        yield _Place("self", None, value.__self__)
    elif not issubclass(kind, (type, ModuleType, *_PLAIN, torch.utils.data.Dataset)):
        with suppress(AttributeError):
            for attribute, member in object.__getattribute__(value, "__dict__").items():
                is_torchs = issubclass(kind, nn.Module) and attribute in ("_parameters", "_buffers")
                if type(member) not in _PLAIN and not is_torchs:
                    yield _Place(name if container else f"{name}.{attribute}", container, member)


def _count_nodes(roots: list[Any]) -> int:
    seen, waiting = set(roots), list(roots)
    while waiting and len(seen) < _MOST_NODES:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= found
        waiting += found
    return len(seen)
