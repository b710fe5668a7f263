"""Decides which of the logged calls are kernels, copies and collectives.

Most operators only call others: `linear` calls `addmm`, and autocast calls `addmm` again with other
arguments. Each piece of work must be counted once, at the call that really does it.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from memkit.compat import dispatcher, operators
from memkit.probes.work.calls import Call, operands_in, schema_of
from memkit.probes.work.products import OF_LIBRARIES, Product, is_product, product_of
from memkit.probes.work.waits import OWN, operations_of_collective, wait_of
from memkit.records.work import Kind, Operation, StepTrace

TRITON, INDUCTOR = "triton:kernel:", "inductor:kernel:"  # how triton.py's names start
_DTYPES = {"Float": "fp32", "Double": "fp64", "Half": "fp16", "BFloat16": "bf16", "Char": "int8"}
# These have a function for the device, which launches nothing.
_IDLE = re.compile(
    r"aten::(empty\w*|resize_|set_|record_stream|is_\w+|_fused_sdp_choice|_efficientzerotensor)"
    r"|profiler::\w+|inductor::\w+|_?c10d_functional::\w+"
)
# An operator calls these to prepare its own kernel's operands.
_PREPARING = {"aten::copy_", "aten::fill_", "aten::zero_"}
_INSIDE_A_PRODUCT = re.compile(r"conv|attention|mm")
_KNOWN = re.compile("|".join(["aten::", "fsdp::", INDUCTOR, *OF_LIBRARIES]))
# Their FLOPs are a large part of a step that uses them, and no rule here counts those.
_WITHOUT_A_RULE = re.compile(r"aten::\w*(rnn|attention|fft|linalg_(?!vector_norm))\w*")


class _Counted(NamedTuple):
    name: str
    operation: Operation
    written: int = 0


class Reader:
    """`tf32` says for each kind of product whether fp32 runs on tensor cores."""

    def __init__(self, calls: list[Call], device_type: str, tf32: Mapping[Kind, bool]) -> None:
        self._calls, self._device_type = calls, device_type
        self._tf32 = tf32
        self._counted: dict[int, list[_Counted]] = {}
        self.opaque: dict[str, None] = {}  # kernels whose FLOPs are not known

    def trace(self, order: list[int]) -> StepTrace:
        places = {number: place for place, number in enumerate(dict.fromkeys(order))}
        counted = [self._count(number) for number in places]
        for each in (each for call in counted for each in call if not each.operation.flops):
            if each.operation.kind is Kind.MEMORY and _is_opaque(each.name):
                self.opaque[each.name.removeprefix(TRITON)] = None
        calls = tuple(tuple(each.operation for each in call) for call in counted)
        return StepTrace(calls, tuple(map(places.__getitem__, order)))

    def _count(self, number: int) -> list[_Counted]:
        if (known := self._counted.get(number)) is None:
            known = self._counted[number] = self._count_call(self._calls[number])
        return known

    def _count_call(self, call: Call) -> list[_Counted]:
        if call.name.startswith((TRITON, INDUCTOR)):
            operation = Operation(Kind.MEMORY, call.inputs[0], stream=call.stream, is_compiled=True)
            return [_Counted(call.name, operation, call.inputs[0])]
        if call.name.startswith("c10d::") and not call.is_indirect:
            return [_Counted(call.name, op) for op in operations_of_collective(call, self._calls)]
        if call.name.startswith(OWN):
            return [_Counted(call.name, wait_of(call))]
        inner = [each for number in call.inner for each in self._count(number)]
        may_work = _may_work(call.name, call.overload)
        if not (inner or may_work):
            return inner
        operands = operands_in(call.inputs + call.outputs)
        is_on_device = any(each.device_type == self._device_type for each in operands)
        if is_on_device:  # on null, the value layer computes in there on the CPU
            inner = [each for each in inner if each.operation.kind is not Kind.HOST]
        is_repeated = any(each.name == call.name for each in inner)  # as by autocast
        # On null, a dispatch mode takes the calls of an optimizer on the host and runs none.
        is_handed_on = call.is_indirect and (is_on_device or bool(inner))
        if not (may_work and operands) or is_handed_on or is_repeated:
            return inner
        if is_on_device and (transfer := self._transfer(call)):
            return [transfer]
        return self._kernel(call, inner, is_on_device)

    def _transfer(self, call: Call) -> _Counted | None:
        if self._device_type == "cpu":
            return None
        if call.name == f"aten::{operators.ITEM}":
            kind, size, blocks_host = Kind.DOWNLOAD, call.inputs[0].itemsize, True
        elif call.name == "aten::copy_" and len(sides := operands_in(call.inputs)) == 2:
            target, source = sides
            if target.device_type == source.device_type:
                return None
            kind = Kind.UPLOAD if target.device_type == self._device_type else Kind.DOWNLOAD
            size, blocks_host = target.bytes, not call.inputs[2]
        else:
            return None
        operation = Operation(kind, size, stream=call.stream, blocks_host=blocks_host)
        return _Counted(call.name, operation) if size else None

    def _kernel(self, call: Call, inner: list[_Counted], is_on_device: bool) -> list[_Counted]:
        schema = schema_of(call.name, call.overload)
        read, written = schema.traffic(call)
        if _has_handed_over(call.name, written, inner):
            return inner
        if (product := product_of(call, schema.named(call))) is None:
            kind = Kind.MEMORY if is_on_device else Kind.HOST
            operation = Operation(
                kind,
                read + written,
                stream=call.stream,
                name=call.name,
                strided_elements=_strided_elements(call),
            )
            return [*inner, _Counted(call.name, operation, written)]
        beside = [each for each in inner if not _INSIDE_A_PRODUCT.search(each.name)]
        operation = Operation(
            product.kind if is_on_device else Kind.HOST,
            read + written,
            product.flops,
            self._arithmetic(product),
            product.skipped_flops,
            product.hidden_bytes,
            call.stream,
            name=call.name,
            depth=product.depth,
        )
        return [*beside, _Counted(call.name, operation, written)]

    def _arithmetic(self, product: Product) -> str:
        name = product.operand.dtype
        if name == "Float" and self._tf32.get(product.kind):
            return "tf32"
        return "fp8" if name.startswith("Float8") else _DTYPES.get(name, name.lower())


@functools.cache
def _may_work(name: str, overload: str) -> bool:
    """False for an operator that can only make a view, or call others."""
    if _IDLE.fullmatch(name):
        return False
    if is_product(name) or name in ("aten::copy_", f"aten::{operators.ITEM}"):
        return True
    schema = schema_of(name, overload)
    if not name.startswith("aten::"):
        return True
    has_kernel = dispatcher.has_device_kernel(f"{name}.{overload}" if overload else name)
    return has_kernel and bool(schema.writes or schema.new_results)


def _strided_elements(call: Call) -> int:
    """torch loads several elements at once only if all operands have one layout and one dtype."""
    operands = [each for each in operands_in(call.inputs + call.outputs) if each.shape]
    if not operands or call.name.startswith("aten::_f"):  # lists, for optimizers
        return 0
    layouts = {(each.layout, each.dtype) for each in operands}
    return math.prod(operands[-1].shape) if len(layouts) > 1 else 0


def _has_handed_over(name: str, written: int, inner: list[_Counted]) -> bool:
    """True if an operator that has a kernel of its own has left the work to others."""
    if not name.startswith("aten::"):
        if any(each.operation.flops or each.operation.is_compiled for each in inner):
            return True
    elif not written:
        return True
    if not inner or is_product(name):
        return False
    if not (name in _PREPARING or name.startswith(("aten::_foreach", "aten::cat"))):
        inner = [each for each in inner if each.name not in _PREPARING]
    return sum(each.written for each in inner) >= max(written, 1)


def _is_opaque(name: str) -> bool:
    return not _KNOWN.match(name) or bool(_WITHOUT_A_RULE.fullmatch(name))
