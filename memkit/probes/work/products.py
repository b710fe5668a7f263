"""The FLOPs of matrix products, convolutions and attention, by the rules of torch's flop counter.

A multiplication and its addition are two. Other operators count none: memory bounds them.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from memkit.integrations import Flops, libraries
from memkit.probes.work.calls import Call, Operand, bytes_in, operands_in
from memkit.records.work import Kind

Arguments = Mapping[str, Any]
OF_LIBRARIES = {name: rule for library in libraries() for name, rule in library.flops.items()}
_ALIGNMENT = 16  # bytes


class Product(NamedTuple):
    kind: Kind
    flops: int
    operand: Operand  # its dtype is that of the arithmetic
    skipped_flops: int = 0
    hidden_bytes: int = 0
    depth: int = 0


def _product(kind: Kind, rows: list[int], columns: int, operand: Operand) -> Product:
    return Product(kind, 2 * math.prod(rows) * columns, operand, depth=rows[-1])


def _matmul(first: int) -> Callable[[Call, Arguments], Product]:
    def count(call: Call, _: Arguments) -> Product:
        left, right = call.inputs[first : first + 2]
        is_aligned = all(map(_is_aligned, (left, right, call.outputs[0])))
        kind = Kind.MATMUL if is_aligned else Kind.UNALIGNED_MATMUL
        return _product(kind, left.shape, right.shape[-1], left)

    return count


def _is_aligned(matrix: Operand) -> bool:
    row = max(matrix.strides[-2:])
    return row * matrix.itemsize % _ALIGNMENT == 0


def _grouped_matmul(call: Call, _: Arguments) -> Product:
    """Each row of a flat operand belongs to one group."""
    left, right = call.inputs[:2]
    rows = left.shape[-2:] if len(right.shape) == 2 else left.shape
    return _product(Kind.MATMUL, rows, right.shape[-1], left)


def _packed_linear(call: Call, _: Arguments) -> Product:
    """The weight is packed, so the output gives its other side."""
    result = operands_in(call.outputs or call.inputs[-1:])[0]
    left = call.inputs[0]
    return _product(Kind.MATMUL, left.shape, result.shape[-1], left)


def _convolution(call: Call, arguments: Arguments) -> Product:
    image, weight = arguments["input"], arguments["weight"]
    result = arguments.get("grad_output") or call.outputs[0]
    positions = (image if arguments["transposed"] else result).shape[2:]
    flops = 2 * image.shape[0] * math.prod(positions) * math.prod(weight.shape)
    passes = sum(arguments.get("output_mask", [True])[:2])
    # Tensor cores want channels last, so for other layouts cuDNN transposes in and out.
    is_transposed = image.itemsize == 2 and weight.shape[1] > 1 and image.strides[1] != 1
    hidden = 2 * bytes_in([image, weight, result]) if is_transposed else 0
    return Product(Kind.CONVOLUTION, passes * flops, image, hidden_bytes=passes * hidden)


def _attention(call: Call, arguments: Arguments) -> Product:
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    if "grad_out" in arguments or "grad_out_" in arguments:  # it makes the scores again
        flops = 2 * scores * (3 * query.shape[-1] + 2 * value.shape[-1])
    else:
        flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    skipped = flops // 2 if arguments["is_causal"] else 0
    return Product(Kind.ATTENTION, flops, query, skipped, depth=key.shape[-2])


def _attention_by_tokens(call: Call, arguments: Arguments) -> Product:
    """Only the longest of several sequences is known, so the others are taken to be alike."""

    def given(*names: str) -> Any:
        return next((arguments[name] for name in names if arguments.get(name) is not None), None)

    query, key, value = given("query", "q"), given("key", "k"), given("value", "v")
    tokens, keys = math.prod(query.shape[:-2]), key.shape[-3]
    if starts := given("cum_seq_q", "cu_seqlens_q"):
        longest, others = given("max_q", "max_seqlen_q"), max(starts.shape[0] - 2, 1)
        keys = (longest**2 + (tokens - longest) ** 2 / others) / max(tokens, 1)
    widths = query.shape[-1] + value.shape[-1]
    if re.search("backward|bwd", call.name):  # it makes the scores again
        widths += 2 * query.shape[-1] + value.shape[-1]
    flops = round(2 * tokens * keys * query.shape[-2] * widths)
    seen = 0.5 if given("is_causal", "causal", "custom_mask_type") else 1.0
    if (window := given("window_size_left")) is not None and 0 <= window < keys:
        seen *= 1 - (1 - window / keys) ** 2  # without the corners beyond the window
    return Product(Kind.ATTENTION, flops, query, round(flops * (1 - seen)), depth=round(keys))


_BY_RULE = {Flops.PACKED_LINEAR: _packed_linear, Flops.ATTENTION: _attention_by_tokens}
_RULES: dict[str, Callable[[Call, Arguments], Product]] = {
    r"aten::(b?mm|_int_mm|_scaled_mm(_v2)?)": _matmul(first=0),
    r"aten::(addmm_?|baddbmm_?|_addmm_activation)": _matmul(first=1),
    r"aten::_(scaled_)?grouped_mm": _grouped_matmul,
    r"aten::convolution(_backward)?": _convolution,
    r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention\w*": _attention,
    **{name: _BY_RULE[rule] for name, rule in OF_LIBRARIES.items() if rule in _BY_RULE},
}


@functools.cache
def _rule_for(name: str) -> Callable[[Call, Arguments], Product] | None:
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), None)


def is_product(name: str) -> bool:
    return _rule_for(name) is not None


def product_of(call: Call, arguments: Arguments) -> Product | None:
    """None also if an operand has no description, as a sparse one, or if the call has failed."""
    if (rule := _rule_for(call.name)) is None:
        return None
    try:
        return rule(call, arguments)
    except (AttributeError, LookupError, TypeError):
        return None
