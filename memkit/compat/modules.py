"""What an nn.Module holds itself, and how `to`, `cuda` and `half` reach it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

Conversion = Callable[[Tensor], Tensor]

# Names in a module's `__dict__`.
CHILDREN, TENSOR_TABLES = "_modules", ("_parameters", "_buffers")
UNUSED_BY_FORWARD = vars(nn.Module()).keys() - {"training", "_forward_hooks", "_forward_pre_hooks"}


# The public iterators skip None and repeats, and assignment has side effects. These are the tables.
def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def is_constructed(module: nn.Module) -> bool:
    """False until `Module.__init__` has run."""
    return "_modules" in vars(module)


def convert_tensors(module: nn.Module, conversion: Conversion) -> None:
    """What `to`, `cuda` and `half` do, with any conversion."""
    module._apply(conversion)


def override_conversion(owner: Any, convert: Callable[..., Any]) -> None:
    """`to` and the like call `convert(conversion, recurse)` for this module, or for this class."""
    owner._apply = convert


def restore_conversion(module: nn.Module) -> None:
    del module._apply


class ConversionAwareModule(nn.Module):
    """A module that has a say in what `to`, `cuda` and `half` do to its tensors."""

    def _adapt_conversion(self, conversion: Conversion) -> Conversion:
        raise NotImplementedError

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        return super()._apply(self._adapt_conversion(fn), recurse)  # type: ignore[no-untyped-call]


def computing_methods(kind: type[nn.Module]) -> list[str]:
    """The methods that a subclass would override in order to compute something else."""
    return ["forward", "_conv_forward"] if issubclass(kind, nn.Conv2d) else ["forward"]


def explicit_padding(layer: nn.Conv2d) -> list[int]:
    """The layer's padding, also "same", as `functional.pad` takes it."""
    return list(layer._reversed_padding_repeated_twice)


def packed_weights(module: nn.Module) -> Any:
    """What a layer of torch.ao.nn.quantized keeps out of `parameters()`; nothing for others."""
    if not isinstance(getattr(module, "_packed_params", None), torch.ScriptObject):
        return ()
    unpack = getattr(module, "_weight_bias", None) or getattr(module, "_weight", tuple)
    return unpack()


def forget_parametrized_values(module: nn.Module) -> None:
    """Under `parametrize.cached`, torch keeps a value even if its parametrizations then change."""
    for name in getattr(module, "parametrizations", ()):
        torch.nn.utils.parametrize._cache.pop((id(module), name), None)
