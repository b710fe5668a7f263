"""Keeps large weights on the host as zeros, in memory that nothing touches and that takes no RAM.

A large weight is not given random values, and what is computed from one that was left out is left
out too. The rest computes what torch would, but knows that a copy, a cast or a multiple of zeros is
zeros (csrc/zeros.c).
"""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memkit.backends.null.draws import DrawSkipper
from memkit.backends.null.runtime import Runtime
from memkit.backends.null.values.made_up import is_weight
from memkit.backends.null.values.signature import Signature
from memkit.backends.null.values.store import extent, has_gaps, is_small
from memkit.compat import dispatcher, patches
from memkit.compat.compiler import hide_from_compiler
from memkit.compat.modules import own_parameters
from memkit.probes.events import BackwardStarted, Events

# Gives the operator's result, or None if torch has to compute it.
Shortcut = Callable[..., Any]

LARGE_BYTES = 2**19  # as LARGE_BUFFER in csrc/null.h
_FARTHEST_NORMAL = 9  # deviations: the most that torch can make of 53 random bits
_aten = torch.ops.aten
# What initialisers do to a weight after they have drawn it.
_SCALING_IN_PLACE = (_aten.mul_.Tensor, _aten.div_.Tensor, _aten.add_.Tensor)
_SHAPING_IN_PLACE = (_aten.erfinv_.default, _aten.clamp_.default)
_SCALING = (_aten.mul.Tensor, _aten.div.Tensor)
_PRODUCTS = (_aten.mm.default, _aten.bmm.default)
# What quantizing and merging are made of. In front of every operator, Python would slow all data.
_ARITHMETIC = {
    *("abs", "add", "addmm", "div", "mul", "neg", "reciprocal", "sign", "sub", "nan_to_num"),
    *("amax", "amin", "aminmax", "argmin", "linalg_vector_norm", "max", "mean", "min", "sum"),
    *("bitwise_and", "bitwise_or", "bitwise_left_shift", "bitwise_right_shift", "__lshift__"),
    *("__rshift__", "bucketize", "ceil", "clamp", "clamp_max", "clamp_min", "floor", "round"),
    *("eq", "ge", "gt", "isnan", "le", "lt", "maximum", "minimum", "ne", "where"),
}


class HostWeights:
    """In force for as long as this object is kept."""

    def __init__(
        self, runtime: Runtime, events: Events, on_skip: Callable[[], None], own_seed: int
    ) -> None:
        """`own_seed` is the one that memkit has given to the host's generator."""
        self._runtime, self._on_skip, self._own_seed = runtime, on_skip, own_seed
        shortcuts: dict[dispatcher.Operator, Shortcut] = {
            _aten.uniform_.default: partial(self._draw, _aten.uniform_.default),
            _aten.normal_.default: partial(self._draw, _aten.normal_.default),
            _aten.zero_.default: self._clear,
            _aten.fill_.Scalar: lambda tensor, value: None if value else self._clear(tensor),
            _aten.copy_.default: self._copy,
            _aten.cat.default: self._concatenate,
        }
        for operator in (*_SCALING_IN_PLACE, *_SHAPING_IN_PLACE, *_SCALING):
            shortcuts[operator] = self._keeping_zero(operator)
        self._skipper, self._scratch = DrawSkipper(runtime), threading.local()
        self._lock = threading.RLock()
        self._lasting = set(shortcuts)
        self._arithmetic: torch.library.Library | None = None
        hide_from_compiler(_Kernel.dispatch)
        self._library = _register(shortcuts)
        patches.TRUNCATED_NORMAL.apply(self._draw_truncated)
        self._events, self._until_training = events, ExitStack()

    def expect_arithmetic(self) -> None:
        """From when a weight is left out until training begins."""
        with self._lock:  # loaders have threads
            if self._arithmetic is not None:
                return
            operators = set(_arithmetic_operators()) - self._lasting
            shortcuts = {each: partial(self._leave_result_out, each) for each in operators}
            shortcuts |= {each: partial(self._multiply, each) for each in _PRODUCTS}
            self._arithmetic = _register(shortcuts)
            self._until_training = self._events.subscribe({BackwardStarted: self._end_arithmetic})

    def _end_arithmetic(self, _: BackwardStarted) -> None:
        assert self._arithmetic is not None
        dispatcher.unregister(self._arithmetic)
        self._arithmetic = None
        self._until_training.close()

    def _is_left_out(self, value: object) -> bool:
        if not (isinstance(value, Tensor) and _is_large(value) and value.is_cpu):
            return False
        return bool(self._runtime.is_left_out(*extent(value)))

    def _leave_out(self, tensor: Tensor) -> Tensor | None:
        if (cleared := self._clear(tensor)) is not None:
            self._runtime.mark_left_out(*extent(tensor))
        return cleared

    def _leave_result_out(self, operator: dispatcher.Operator, *args: Any, **options: Any) -> Any:
        if not any(map(self._is_left_out, args)):
            return None
        if dispatcher.schema_of(operator).is_mutable:
            return self._leave_out(args[0])
        return self._results_as_zeros(operator, args, options, self._leave_out)

    def _multiply(self, operator: dispatcher.Operator, left: Tensor, right: Tensor) -> Any:
        """The update of an adapter that was left out, or never trained, is large and all zeros."""
        if (result := self._leave_result_out(operator, left, right)) is not None:
            return result
        size = math.prod(left.shape[:-1]) * right.shape[-1] * left.itemsize
        if size < max(LARGE_BYTES, left.nbytes + right.nbytes) or (left.any() and right.any()):
            return None
        return self._results_as_zeros(operator, (left, right), {}, self._clear)

    def _results_as_zeros(
        self, operator: dispatcher.Operator, args: Any, options: Any, clear: Shortcut
    ) -> Any:
        def make(shape: Tensor) -> Tensor:
            made = torch.empty_like(shape, device="cpu")
            return made.zero_() if clear(made) is None else made

        shapes = [
            each.to("meta") if isinstance(each, Tensor) and each.dim() else each for each in args
        ]
        try:
            results = operator(*shapes, **options)
        except (NotImplementedError, RuntimeError):  # the real kernel decides, and has the message
            return None
        return make(results) if isinstance(results, Tensor) else tuple(map(make, results))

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

    def _leave_undrawn(self, tensor: Tensor) -> bool:
        if is_small(tensor) or getattr(self._scratch, "is_drawn", False):
            return False
        if not is_weight(tensor) or self._leave_out(tensor) is None:
            return False
        self._on_skip()
        self.expect_arithmetic()
        return True

    def _draw(
        self, draw: Callable[..., Tensor], tensor: Tensor, *numbers: float, generator: Any = None
    ) -> Tensor | None:
        if not self._leave_undrawn(tensor):
            return None
        self._skipper.skip(lambda part, own: draw(part, *numbers, generator=own), tensor, generator)
        return tensor

    def _draw_truncated(
        self,
        draw: Callable[..., Tensor],
        tensor: Tensor,
        mean: float,
        std: float,
        a: float,
        b: float,
        generator: Any = None,
    ) -> Tensor:
        """torch draws again until every value is within bounds, which zeros may never be."""
        numbers = mean, std, a, b
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu:
            return draw(tensor, *numbers, generator=generator)
        if min(mean - a, b - mean) > _FARTHEST_NORMAL * std:
            if self._draw(draw, tensor, *numbers, generator=generator) is not None:
                return tensor
        elif self._leave_undrawn(tensor):
            # Only the values can say how often it draws. That takes as long as in a real run, and
            # is of no use under memkit's own seed, which a real run does not have.
            if (generator or torch.default_generator).initial_seed() != self._own_seed:
                self._draw_and_drop(lambda scratch: draw(scratch, *numbers, generator), tensor)
            return tensor
        return draw(tensor, *numbers, generator=generator)

    def _draw_and_drop(self, draw: Callable[[Tensor], object], like: Tensor) -> None:
        self._scratch.is_drawn = True
        try:
            draw(torch.empty_like(like))
        finally:
            self._scratch.is_drawn = False

    def _copy(self, target: Tensor, source: Any, *_: object) -> Tensor | None:
        if isinstance(source, Tensor) and target.shape == source.shape and self.is_zero(source):
            return (self._leave_out if self._is_left_out(source) else self._clear)(target)
        return None

    def _concatenate(self, parts: list[Tensor], dim: int = 0) -> Tensor | None:
        if not parts or not all(self.is_zero(part) and part.dim() <= 3 for part in parts):
            return None
        like = torch.cat([part.to("meta") for part in parts], dim)
        clear = self._leave_out if any(map(self._is_left_out, parts)) else self._clear
        return clear(torch.empty_like(like, device="cpu"))

    def _keeping_zero(self, operator: dispatcher.Operator) -> Shortcut:
        def shortcut(tensor: Any, *others: Any, **options: Any) -> Any:
            if (result := self._leave_result_out(operator, tensor, *others, **options)) is not None:
                return result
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


def _arithmetic_operators() -> Iterator[dispatcher.Operator]:
    for qualified in dispatcher.aten_operator_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if {name, name.removesuffix("_")} & _ARITHMETIC and dispatcher.has_cpu_kernel(qualified):
            operator = getattr(getattr(_aten, name), overload or "default")
            if not any(each.is_out for each in dispatcher.schema_of(operator).arguments):
                yield operator


def _register(shortcuts: Mapping[dispatcher.Operator, Shortcut]) -> torch.library.Library:
    kernels = [_Kernel(operator, shortcut) for operator, shortcut in shortcuts.items()]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for each in kernels:
            library.impl(each.operator, each.dispatch, "CPU", with_keyset=True, allow_override=True)
    return library


class _Kernel:
    def __init__(self, operator: dispatcher.Operator, shortcut: Shortcut) -> None:
        self.operator, self._shortcut, self._signature = operator, shortcut, Signature(operator)
        self._is_scaling = self._signature.name.removesuffix("_") in ("mul", "div", "add", "sub")
        self._takes_small_ones = operator in _PRODUCTS
        self._real = torch.library.get_kernel(operator, "CPU").call_boxed

    def dispatch(self, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        with dispatcher.without_torch_function():
            if self._takes_small_ones or any(map(_may_be_large, args)):
                with dispatcher.below_autograd():
                    if (result := self._shortcut(*args, **kwargs)) is not None:
                        return result
            return self._real(keys, *self._with_tensors_for_numbers(args), **kwargs)

    def _with_tensors_for_numbers(self, args: tuple[Any, ...]) -> Any:
        """The CPU's kernels multiply a half-precision tensor by the number at its full width."""
        takes_a_tensor = self._signature.single_tensors[-1:] == [1]
        is_number = takes_a_tensor and type(args[1]) in (float, int) and self._is_scaling
        first = args[0]
        if is_number and isinstance(first, Tensor) and first.is_floating_point() and first.dim():
            return first, torch.tensor(args[1], dtype=torch.float64, device="cpu"), *args[2:]
        return self._signature.with_tensors_for_numbers(args)


def _may_be_large(value: object) -> bool:
    return _is_large(value) if isinstance(value, Tensor) else isinstance(value, list)


def _is_large(tensor: Tensor) -> bool:
    return tensor.nbytes >= LARGE_BYTES
