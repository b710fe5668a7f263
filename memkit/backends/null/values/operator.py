"""An operator, and what it shares with all others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from memkit.backends.null.caveats import CaveatLog
from memkit.backends.null.runtime import Runtime
from memkit.backends.null.values.recipes import Recipes
from memkit.backends.null.values.signature import Signature
from memkit.backends.null.values.store import EXACT, UNKNOWN, ValueStore
from memkit.compat import dispatcher

Args = Sequence[Any]
Kwargs = dict[str, Any]
HostCopies = dict[int, Tensor]
_CPU = torch.device("cpu")


class Effort(Enum):
    """How much is worked out. Whatever is not becomes unknown, so a read of it is noticed.

    Keep in step with `Effort` in csrc/shortcut.cpp.
    """

    NONE = 0
    KNOWN_ONLY = 1  # only what follows from known inputs
    FULL = 2


@dataclass
class Context:
    """What all wrappers share."""

    runtime: Runtime
    store: ValueStore
    caveats: CaveatLog
    recipes: Recipes
    effort: Effort = Effort.FULL


class Operator:
    """What a wrapper and a recipe both need of it."""

    def __init__(self, op: dispatcher.Operator, kernel: Callable[..., Any], context: Context):
        self.op, self.kernel, self.context = op, kernel, context
        self.signature = Signature(op)
        self.store = context.store
        self.enter_operator = context.runtime.enter_operator

    def lowest_certainty(self, tensors: list[Tensor]) -> int:
        lowest = EXACT
        for tensor in tensors:
            if (lowest := min(lowest, self.store.certainty(tensor))) == UNKNOWN:
                break
        return lowest

    def on_cpu(self, args: Args, kwargs: Kwargs, copies: HostCopies, seed: int = 0) -> Any:
        # Its own, so that the workload's draws on the CPU stay as they are.
        generator = torch.Generator().manual_seed(seed) if self.signature.takes_generator else None

        def move(value: Any) -> Any:
            if isinstance(value, Tensor):
                return copies[id(value)]
            if isinstance(value, list | tuple):
                return [move(member) for member in value]
            if isinstance(value, torch.Generator):
                return generator
            return _CPU if isinstance(value, torch.device) else value

        args, kwargs = move(args), {name: move(value) for name, value in kwargs.items()}
        if self.signature.takes_generator:
            kwargs["generator"] = generator
        if not dispatcher.takes_numbers_for_tensors(self.signature.name):
            args = self.signature.with_tensors_for_numbers(args)
        return self.op(*args, **kwargs)
