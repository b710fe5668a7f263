"""Puts a wrapper in front of each CUDA operator.

It replaces kernels at the CUDA dispatch key. A TorchDispatchMode would be simpler, but under one
autograd stops accumulating gradients in place, and peaks rise.
"""

import ctypes
import re
import warnings
from collections.abc import Iterator

import torch

from memkit.backends.null.caveats import CaveatLog
from memkit.backends.null.runtime import Runtime
from memkit.backends.null.values.operator import Context, Effort
from memkit.backends.null.values.recipes import Recipes
from memkit.backends.null.values.shortcut import load_shortcut
from memkit.backends.null.values.special_wrappers import SPECIAL_WRAPPERS, Coalesce
from memkit.backends.null.values.store import ValueStore
from memkit.backends.null.values.wrapper import Wrapper
from memkit.common.sizes import MOST_FLOATS, MOST_INTEGERS
from memkit.compat import dispatcher, operators
from memkit.compat.compiler import hide_from_compiler

# These produce no values.
_UNWRAPPED = (
    *("empty", "empty_strided", operators.ZEROS_WITHOUT_MEMORY, "resize_", "set_"),
    *("record_stream", "is_set_to", "is_pinned", operators.CHOOSE_ATTENTION_KERNEL),
)
# `2 ** tensor` passes it a number wrapped in a CUDA tensor, which torch cannot hand to Python.
_UNWRAPPABLE = "aten::pow.Tensor_Tensor_out"
# Operators of cuDNN, cuFFT and cuSOLVER. Their wrappers size the allowance for a workspace.
_WITH_WORKSPACES = r"cudnn|convolution|fft|linalg_(?!vector_norm)|lu_|cholesky|qrf?$|triangular"


class ValueLayer:
    """In force for as long as this object is kept. Making it does not touch CUDA."""

    def __init__(self, runtime: Runtime, caveats: CaveatLog) -> None:
        self.store = ValueStore(runtime)
        self._context = Context(runtime, self.store, caveats, Recipes(runtime))
        # All kernels are fetched first: registering one can change what another resolves to.
        wrappers = [self._wrap(operator) for operator in _operators_to_wrap()]
        coalesce = getattr(torch.ops.aten, operators.COALESCE).default
        kernel = torch.library.get_kernel(coalesce, "SparseCUDA").call_boxed
        sparse = Coalesce(coalesce, kernel, self._context)
        hide_from_compiler(Wrapper.dispatch)
        self._shortcut = load_shortcut()
        if self._shortcut:
            for wrapper in wrappers:
                _prepare_shortcut(self._shortcut, wrapper)
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for wrapper in wrappers:
                self._library.impl(
                    wrapper.op, wrapper.dispatch, "CUDA", with_keyset=True, allow_override=True
                )
            self._library.impl(
                coalesce, sparse.dispatch, "SparseCUDA", with_keyset=True, allow_override=True
            )
        if self._shortcut:
            self._shortcut.memkit_shortcut_install(MOST_INTEGERS, MOST_FLOATS)

    @property
    def effort(self) -> Effort:
        return self._context.effort

    @effort.setter
    def effort(self, effort: Effort) -> None:
        self._context.effort = effort
        if self._shortcut:
            self._shortcut.memkit_shortcut_set_effort(effort.value)

    def remove(self) -> None:
        if self._shortcut:
            self._shortcut.memkit_shortcut_remove()
        dispatcher.unregister(self._library)

    def _wrap(self, operator: dispatcher.Operator) -> Wrapper:
        name = dispatcher.schema_of(operator).name.removeprefix("aten::")
        kernel = torch.library.get_kernel(operator, "CUDA").call_boxed
        return SPECIAL_WRAPPERS.get(name, Wrapper)(operator, kernel, self._context)


def _prepare_shortcut(shortcut: ctypes.PyDLL, wrapper: Wrapper) -> None:
    schema, signature = dispatcher.schema_of(wrapper.op), wrapper.signature
    if wrapper.needs_every_call or re.search(_WITH_WORKSPACES, signature.name):
        return
    is_in_place = [index for index, _ in signature.writes] == [0]
    is_arithmetic = signature.is_pointwise or signature.name in ("zero_", "fill_")
    shortcut.memkit_shortcut_prepare(
        schema.name.encode(),
        schema.overload_name.encode(),
        sum(1 << index for index, _ in signature.reads),
        sum(1 << index for index, _ in signature.writes),
        wrapper.largest_made_up,
        is_in_place and is_arithmetic and not signature.is_random and type(wrapper) is Wrapper,
    )


def _operators_to_wrap() -> Iterator[dispatcher.Operator]:
    for qualified in dispatcher.aten_operator_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if name in _UNWRAPPED or qualified == _UNWRAPPABLE:
            continue
        # These two have one kernel for all devices.
        if qualified in ("aten::copy_", "aten::allclose") or dispatcher.has_cuda_kernel(qualified):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.is_view:
                yield operator
