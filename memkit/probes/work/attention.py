"""Names the attention kernels among the logged calls."""

import functools
import math
import re

from memkit.integrations import libraries
from memkit.probes.work.calls import Call, operands_in
from memkit.probes.work.operations import TRITON

EAGER = "eager (matmul and softmax)"
_NAMES = {re.compile(text): name for each in libraries() for text, name in each.attention.items()}


@functools.cache
def _kernel_of(operator: str) -> str | None:
    return next((name for pattern, name in _NAMES.items() if pattern.fullmatch(operator)), None)


def _own_name(call: Call, calls: list[Call]) -> str | None:
    """Of another library's kernel, unless that hands its work to one that is known."""
    if not re.match(r"(?i)(?!aten::|inductor:).*att(entio)?n", call.name):
        return None
    is_handed_on = any(_kernel_of(calls[n].name) or _own_name(calls[n], calls) for n in call.inner)
    return None if is_handed_on else call.name.removeprefix(TRITON)


def attention_kernels(calls: list[Call], order: list[int]) -> list[str]:
    """What a kernel calls is a part of it. Eager attention is a softmax between two products."""
    kernels: dict[str, None] = {}
    made: set[int] = set()  # the elements of what batched products gave,
    taken: set[int] = set()  # of what they took,
    scores: set[int] = set()  # and of what went through a softmax
    seen, waiting = set(order), list(dict.fromkeys(reversed(order)))
    while waiting:
        call = calls[waiting.pop()]
        if "backward" in call.name or "bwd" in call.name:
            continue
        if name := _kernel_of(call.name) or _own_name(call, calls):
            kernels[name] = None
            continue
        if call.name in ("aten::bmm", "aten::baddbmm"):
            made.update(_elements(call.outputs))
            taken.update(_elements(call.inputs))
        elif call.name == "aten::_softmax":
            scores.update(_elements(call.inputs))
        waiting += [number for number in call.inner if number not in seen]
        seen.update(call.inner)
    return [*kernels, *([EAGER] if scores & made & taken else [])]


def _elements(values: list[object]) -> list[int]:
    return [math.prod(each.shape) for each in operands_in(values) if len(each.shape) > 2]
