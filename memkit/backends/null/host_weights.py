"""Keeps large weights on the host as zeros, in memory that nothing touches and that takes no RAM.

Only one thing here changes a value: a large weight is not given random ones. The rest computes
what torch would, but knows that a copy, a cast or a multiple of zeros is zeros (csrc/zeros.c).
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from memkit.backends.null.runtime import Runtime
from memkit.backends.null.values.made_up import is_weight
from memkit.backends.null.values.signature import Signature
from memkit.backends.null.values.store import extent, has_gaps, is_small
from memkit.compat import dispatcher, patches
from memkit.compat.compiler import hide_from_compiler
from memkit.compat.modules import own_parameters

# Gives the operator's result, or None if torch has to compute it.
Shortcut = Callable[..., Tensor | None]

LARGE_BYTES = 2**19  # as LARGE_BUFFER in csrc/null.h
_aten = torch.ops.aten
# What initialisers do to a weight after they have drawn it.
_SCALING_IN_PLACE = (_aten.mul_.Tensor, _aten.div_.Tensor, _aten.add_.Tensor)
_SHAPING_IN_PLACE = (_aten.erfinv_.default, _aten.clamp_.default)
_SCALING = (_aten.mul.Tensor, _aten.div.Tensor)


class HostWeights:
    """In force for as long as this object is kept."""

    def __init__(self, runtime: Runtime, on_skip: Callable[[], None]) -> None:
        self._runtime, self._on_skip = runtime, on_skip
        shortcuts: dict[dispatcher.Operator, Shortcut] = {
            _aten.uniform_.default: self._draw,
            _aten.normal_.default: self._draw,
            _aten.zero_.default: self._clear,
            _aten.fill_.Scalar: lambda tensor, value: None if value else self._clear(tensor),
            _aten.copy_.default: self._copy,
            _aten.cat.default: self._concatenate,
        }
        for operator in (*_SCALING_IN_PLACE, *_SHAPING_IN_PLACE, *_SCALING):
            shortcuts[operator] = self._keeping_zero(operator)
        kernels = [_Kernel(operator, shortcut) for operator, shortcut in shortcuts.items()]
        hide_from_compiler(_Kernel.dispatch)
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for each in kernels:
                self._library.impl(
                    each.operator, each.dispatch, "CPU", with_keyset=True, allow_override=True
                )
        patches.TRUNCATED_NORMAL.apply(self._draw_truncated)

    def is_zero(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and _is_large(tensor) and bool(self._runtime.is_zero(*extent(tensor)))

    def computes_with_zeros(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Whether this call of a module runs on the host, on a weight that was left out."""
        weight = own_parameters(module).get("weight")
        on_host = bool(args) and isinstance(args[0], Tensor) and args[0].is_cpu
        return on_host and type(weight) is nn.Parameter and self.is_zero(weight)

    def _clear(self, tensor: Tensor) -> Tensor | None:
        if not _is_large(tensor):
            return None
        is_cleared = not has_gaps(tensor) and self._runtime.make_zero(*extent(tensor))
        return tensor if is_cleared or self.is_zero(tensor) else None

    def _draw(self, tensor: Tensor, *_: object, **__: object) -> Tensor | None:
        if is_small(tensor) or not is_weight(tensor) or self._clear(tensor) is None:
            return None
        self._on_skip()
        return tensor

    def _draw_truncated(
        self, draw: Callable[..., Tensor], tensor: Tensor, *a: Any, **k: Any
    ) -> Any:
        """torch draws again until every value is within bounds, which zeros may never be."""
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu
        if is_plain and self._draw(tensor) is not None:
            return tensor
        return draw(tensor, *a, **k)

    def _copy(self, target: Tensor, source: Any, *_: object) -> Tensor | None:
        if isinstance(source, Tensor) and target.shape == source.shape and self.is_zero(source):
            return self._clear(target)
        return None

    def _concatenate(self, parts: list[Tensor], dim: int = 0) -> Tensor | None:
        if not parts or not all(self.is_zero(part) and part.dim() <= 3 for part in parts):
            return None
        like = torch.cat([part.to("meta") for part in parts], dim)
        return self._clear(torch.empty_like(like, device="cpu"))

    def _keeping_zero(self, operator: dispatcher.Operator) -> Shortcut:
        def shortcut(tensor: Any, *others: Any, **options: Any) -> Tensor | None:
            if not (
                isinstance(tensor, Tensor) and _is_large(tensor) and tensor.is_floating_point()
            ):
                return None
            if any(isinstance(other, Tensor | complex) for other in others):
                return None
            if not self.is_zero(tensor) or operator(tensor.new_zeros(1), *others, **options).any():
                return None
            return self._clear(torch.empty_like(tensor)) if operator in _SCALING else tensor

        return shortcut


class _Kernel:
    def __init__(self, operator: dispatcher.Operator, shortcut: Shortcut) -> None:
        self.operator, self._shortcut, self._signature = operator, shortcut, Signature(operator)
        self._real = torch.library.get_kernel(operator, "CPU").call_boxed

    def dispatch(self, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        with dispatcher.without_torch_function():
            first = args[0]
            if not isinstance(first, Tensor) or _is_large(first):
                with dispatcher.below_autograd():
                    if (result := self._shortcut(*args, **kwargs)) is not None:
                        return result
            return self._real(keys, *self._with_tensors_for_numbers(args), **kwargs)

    def _with_tensors_for_numbers(self, args: tuple[Any, ...]) -> Any:
        """The CPU's kernels multiply a half-precision tensor by the number at its full width."""
        takes_a_tensor = self._signature.single_tensors[-1:] == [1]
        is_number = takes_a_tensor and type(args[1]) in (float, int)
        first = args[0]
        if is_number and isinstance(first, Tensor) and first.is_floating_point() and first.dim():
            return first, torch.tensor(args[1], dtype=torch.float64, device="cpu"), *args[2:]
        return self._signature.with_tensors_for_numbers(args)


def _is_large(tensor: Tensor) -> bool:
    return tensor.nbytes >= LARGE_BYTES
