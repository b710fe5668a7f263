"""The calls that backends/csrc/operator_log.cpp has logged, and the bytes that each moves.

Each operand counts once, as with a perfect cache.
"""

import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from memkit.compat import dispatcher, operators

_DRAWING = ("random_", "bernoulli_", "uniform_", "normal_", "exponential_", "geometric_")
# These do not read what their first argument held.
_OVERWRITING = {"copy_", "fill_", "zero_", operators.ZERO_EACH, operators.COPY_EACH, *_DRAWING}
# These touch only as much of the argument `self` as their other operands say.
_PICKING = {
    *("index", "index_select", "gather", "take", "nll_loss_forward", "nll_loss_backward"),
    *("index_add_", "index_copy_", "scatter_", "scatter_add_", operators.INDEX_PUT),
}


class Operand(NamedTuple):
    """A tensor's description."""

    device_type: str
    dtype: str  # as C++ names it
    itemsize: int
    shape: list[int]
    strides: list[int]

    @property
    def layout(self) -> tuple[tuple[int, int], ...]:
        """The size and the stride of each dimension that has more than one element."""
        return tuple(side for side in zip(self.shape, self.strides, strict=True) if side[0] > 1)

    @property
    def bytes(self) -> int:
        """What is broadcast is in memory only once."""
        if 0 not in self.strides:
            return self.itemsize * math.prod(self.shape)
        steps = zip(self.shape, self.strides, strict=True)
        return self.itemsize * math.prod(size if step else min(size, 1) for size, step in steps)


class Call(NamedTuple):
    name: str  # as in "aten::add"
    overload: str
    inputs: list[Any]  # operands, integers, booleans and lists; anything else is None
    outputs: list[Any]
    inner: list[int]  # the numbers of the calls that it made
    is_indirect: bool  # a tensor subclass or a dispatch mode took it
    stream: int


def read_log(text: bytes) -> tuple[list[Call], list[int]]:
    """The distinct calls, and the numbers of the outermost ones in order."""
    lines, order = json.loads(text, object_hook=lambda tensor: Operand(*tensor["t"]))
    return [Call(*line) for line in lines], order


def operands_in(values: Iterable[Any]) -> list[Operand]:
    found = []
    for value in values:
        if type(value) is Operand:
            found.append(value)
        elif type(value) is list:
            found += [member for member in value if type(member) is Operand]
    return found


def bytes_in(values: Iterable[Any]) -> int:
    return sum(operand.bytes for operand in operands_in(values))


@dataclass(frozen=True)
class Schema:
    names: tuple[str, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    new_results: tuple[int, ...]  # the others are arguments, or views of them
    picked: int | None

    def named(self, call: Call) -> dict[str, Any]:
        return dict(zip(self.names, call.inputs, strict=False))

    def traffic(self, call: Call) -> tuple[int, int]:
        """Bytes read, and bytes written."""
        sizes = [bytes_in([value]) for value in call.inputs]
        new = bytes_in(call.outputs[i] for i in self.new_results if i < len(call.outputs))
        if self.picked is not None:
            whole = sizes[self.picked]
            others = sum(sizes) - whole
            sizes[self.picked] = min(whole, others if self.writes else new)
        return sum(sizes[i] for i in self.reads), new + sum(sizes[i] for i in self.writes)


@functools.cache
def schema_of(name: str, overload: str) -> Schema:
    schema, short = dispatcher.find_schema(name, overload), name.partition("::")[2]
    names = tuple(argument.name for argument in schema.arguments)
    reads, writes = [], []
    for index, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            writes.append(index)
        is_overwritten = argument.name == "out" or (index == 0 and short in _OVERWRITING)
        if not (argument.is_out or is_overwritten):
            reads.append(index)
    new = tuple(i for i, result in enumerate(schema.returns) if result.alias_info is None)
    picked = names.index("self") if short in _PICKING and "self" in names else None
    return Schema(names, tuple(reads), tuple(writes), new, picked)
