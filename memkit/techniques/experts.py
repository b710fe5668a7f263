"""The experts of a mixture, which transformers keeps as stacks: one 3-D parameter for them all.

They are no nn.Linear, so bitsandbytes' loader passes over them, and a change to one is a
parametrization: the stack is computed anew for each forward.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize

from memkit.common.errors import missing_package
from memkit.compat.modules import forget_parametrized_values
from memkit.integrations.peft import let_peft_remove_its_update
from memkit.integrations.transformers import without_warm_up


def stacks_of(module: Any) -> dict[str, Tensor]:
    """The module's own stacks, by name. A parametrized one is given as it is stored."""
    if not _holds_experts(module):
        return {}
    found = {name: p for name, p in module.named_parameters(recurse=False) if p.ndim == 3}
    for name, chain in getattr(module, "parametrizations", {}).items():
        if quant_state_of(module, name) is not None or chain.original.ndim == 3:
            found[name] = chain.original
    return found


def expert_modules(model: nn.Module, ignore: Iterable[nn.Module] = ()) -> list[nn.Module]:
    skipped = {inner for module in ignore for inner in module.modules()}
    return [module for module in model.modules() if module not in skipped and stacks_of(module)]


def quant_state_of(module: Any, name: str) -> Any:
    """bitsandbytes' scales, with the stack's shape and dtype. None if it is dense."""
    if not parametrize.is_parametrized(module, name):
        return None
    return getattr(module.parametrizations[name][0], "quant_state", None)


def quantize_experts(module: Any, device: Any = None) -> None:
    """To nf4, a stack at a time. With `device` they are quantized there, and then go back."""
    for name in list(stacks_of(module)):
        dense = getattr(module, name)
        home = dense.device
        codes, state = _quantized(dense.detach().to(device or home))
        del dense
        _attach(module, name, codes, state, home)


@contextmanager
def quantizing_experts() -> Iterator[None]:
    """Each stack that is loaded within is quantized to nf4 at once, so they never add up.

    Until the end each keeps its shape and no values. Add peft's LoRA within: it then finds them
    as in a dense model, and saves adapters that a dense model can load too.
    """
    loaded: dict[tuple[nn.Module, str], tuple[Tensor, Any]] = {}

    def on_assignment(module: nn.Module, name: str, stack: nn.Parameter | None) -> None:
        if _holds_experts(module) and stack is not None and stack.ndim == 3 and not stack.is_meta:
            loaded[module, name] = _quantized(stack.detach())
            stack.requires_grad_(False).data = stack.new_zeros(()).expand(stack.shape)

    try:
        with without_warm_up(), register_module_parameter_registration_hook(on_assignment):
            yield
    finally:
        for (module, name), (codes, state) in loaded.items():
            _attach(module, name, codes, state, codes.device)


class ComputingStacksOnce:
    """A forward. Without torch's cache each mention of a stack would compute all of it again."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with parametrize.cached():
            return self.forward(*args, **kwargs)


def _holds_experts(module: nn.Module) -> bool:
    """By name, since a Conv1d's weight has three dimensions too."""
    return type(module).__name__.endswith("Experts")


def _quantized(stack: Tensor) -> tuple[Tensor, Any]:
    with missing_package("bitsandbytes", needed_by="nf4"):
        from bitsandbytes.functional import quantize_4bit
    return quantize_4bit(stack, compress_statistics=True, quant_type="nf4")


def _attach(module: Any, name: str, codes: Tensor, state: Any, device: Any) -> None:
    from bitsandbytes.nn.parametrize import replace_parameter_4bit_prequantized

    is_first = not parametrize.is_parametrized(module)
    setattr(module, name, nn.Parameter(codes.to(device), requires_grad=False))
    replace_parameter_4bit_prequantized(module, name, state.as_dict(), device)
    module.parametrizations[name][0].register_forward_pre_hook(_bring_the_scales)
    if is_first:
        module.register_forward_pre_hook(_before_forward)
        module.register_forward_hook(_after_forward, always_call=True)


def _bring_the_scales(decoder: Any, args: tuple[Tensor]) -> None:
    """They are no buffers, so `model.to` has left them behind."""
    if decoder.quant_state.absmax.device != args[0].device:
        decoder.quant_state.to(args[0].device)


def _before_forward(module: nn.Module, _: object) -> None:
    """peft reads the second stack before it adds that one's update, which would never be used."""
    forget_parametrized_values(module)


def _after_forward(module: Any, *_: object) -> None:
    for chain in module.parametrizations.values():
        let_peft_remove_its_update(chain)
