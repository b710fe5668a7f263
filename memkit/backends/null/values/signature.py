"""Which arguments an aten operator reads and writes, worked out once from its schema."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from memkit.compat import operators
from memkit.compat.dispatcher import Operator, schema_of

# In-place operators that ignore what their first argument held.
_DRAWING = ("random_", "bernoulli_", "uniform_", "normal_", "exponential_", "geometric_")
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", operators.ZERO_EACH, *_DRAWING})
# Batch norm updates these although its schema does not say so.
_WRITTEN_UNDECLARED = frozenset({"running_mean", "running_var"})
NUMBERS = (float, int, bool, complex)

Slot = tuple[int, str]


class Signature:
    def __init__(self, operator: Operator) -> None:
        schema = schema_of(operator)
        self.name: str = schema.name.removeprefix("aten::")
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.is_pointwise = torch.Tag.pointwise in operator.tags
        self.results = len(schema.returns)
        self.takes_generator = any(argument.name == "generator" for argument in schema.arguments)
        self.reads: list[Slot] = []
        self.writes: list[Slot] = []
        self.single_tensors: list[int] = []
        for index, argument in enumerate(schema.arguments):
            if "Tensor" not in str(argument.type):
                continue
            declared = argument.alias_info is not None and argument.alias_info.is_write
            if declared or argument.name in _WRITTEN_UNDECLARED:
                self.writes.append((index, argument.name))
            if not (argument.is_out or (index == 0 and self.name in _OVERWRITING)):
                self.reads.append((index, argument.name))
            if str(argument.type) == "Tensor" and not declared:
                self.single_tensors.append(index)

    def with_tensors_for_numbers(self, args: Sequence[Any]) -> Sequence[Any]:
        """In `x * 2` the 2 is a tensor in C++ but a number in Python. This turns it back."""
        for index in self.single_tensors:
            if index < len(args) and type(args[index]) in NUMBERS:
                other = args[0] if index else args[min(1, len(args) - 1)]
                dtype = other.dtype if isinstance(other, Tensor) else None
                args = (*args[:index], _number_tensor(args[index], dtype), *args[index + 1 :])
        return args


@functools.lru_cache(maxsize=256, typed=True)
def _number_tensor(number: complex, beside: torch.dtype | None) -> Tensor:
    """A CPU scalar that gives the same result type as the number would."""
    with torch.inference_mode(False):  # it is cached, and autograd refuses inference tensors
        wide = {float: torch.float64, complex: torch.complex128}.get(type(number))
        exact = torch.tensor(number, dtype=wide, device="cpu")
        if beside is None:
            return exact
        return exact.to(torch.result_type(torch.empty(1, dtype=beside, device="cpu"), number))


def tensors_at(slots: list[Slot], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return flatten(args[index] if index < len(args) else kwargs.get(name) for index, name in slots)


def flatten(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += flatten(value)
    return found
