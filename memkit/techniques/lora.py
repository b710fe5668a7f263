"""LoRA (Hu et al., 2021): a frozen model, and a small trainable branch beside each Linear."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from memkit.common.errors import check_count, check_fraction
from memkit.techniques.encodings import value_dtype
from memkit.techniques.experts import ComputingStacksOnce, expert_modules, quant_state_of, stacks_of
from memkit.techniques.layers import called_layers
from memkit.techniques.offload import compute_device
from memkit.techniques.saving import Adapter, keep_saveable


def apply_lora(
    model: nn.Module,
    rank: int,
    alpha: float | None = None,
    *,
    dropout: float = 0.0,
    dtype: torch.dtype | None = None,
    ignore: Iterable[nn.Module] = (),
) -> nn.Module:
    """Freezes the model and gives each Linear the parameters `lora.a` and `lora.b`, in place.

    The branch is scaled by alpha / rank; no alpha means 1. `dtype` defaults to the layer's.
    Each expert of a mixture gets a branch too, without dropout.
    """
    check_count("rank", rank)
    check_fraction("dropout", dropout)
    ignore, scale = list(ignore), (alpha or rank) / rank
    layers = [layer for layer in called_layers(model, ignore) if isinstance(layer, nn.Linear)]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no nn.Linear to put LoRA on")
    if any(hasattr(layer, "lora") for layer in layers):
        raise ValueError("the model has LoRA already; call remove_lora first")
    adapters = [_LinearAdapter(layer, rank, scale, dropout, dtype) for layer in layers]
    model.requires_grad_(False)
    for layer, adapter in zip(layers, adapters, strict=True):
        layer.add_module("lora", adapter.train(layer.training))
        # A hook, so that offload can come and go beneath it.
        adapter.hook = layer.register_forward_hook(_add_branch, prepend=True, with_kwargs=True)
    for experts in expert_modules(model, ignore):
        for name in stacks_of(experts):
            update = _StackAdapter(experts, name, rank, scale, dtype)
            parametrize.register_parametrization(experts, name, update, unsafe=True)
        experts.forward = ComputingStacksOnce(experts.forward)
    return keep_saveable(model)


def stack_rank(name: str, rank: int) -> int:
    """As in peft, a stack that holds two matrices of each expert has the ranks of both."""
    return 2 * rank if name.endswith("gate_up_proj") else rank


def remove_lora(model: nn.Module) -> nn.Module:
    """Discards the adapters. The model stays frozen."""
    for layer in list(model.modules()):
        if isinstance(adapter := getattr(layer, "lora", None), _LinearAdapter):
            adapter.hook.remove()
            del layer.lora
        if isinstance(layer.forward, ComputingStacksOnce):
            _remove_from_experts(layer)
    return model


def _remove_from_experts(experts: Any) -> None:
    experts.forward = experts.forward.forward
    for name, chain in list(experts.parametrizations.items()):
        if len(chain) > 1:
            del chain[-1]
        else:
            parametrize.remove_parametrizations(experts, name, leave_parametrized=False)


def set_lora_multiplier(model: nn.Module, multiplier: float) -> None:
    """Scales every branch. At 0 the model computes what it did without LoRA."""
    adapters = [module for module in model.modules() if isinstance(module, _Adapter)]
    if not adapters:
        raise ValueError("the model has no LoRA; call apply_lora first")
    for adapter in adapters:
        adapter.multiplier = float(multiplier)


class _Adapter(Adapter):
    """The update is `b @ a`, of one matrix or of each in a stack."""

    def __init__(
        self,
        shape: Sequence[int],
        rank: int,
        scale: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.scale, self.multiplier = scale, 1.0
        *stack, outputs, inputs = shape
        bound = 1 / math.sqrt(inputs)
        a = torch.empty(*stack, rank, inputs, device=device, dtype=torch.float32)
        self.a = nn.Parameter(a.uniform_(-bound, bound).to(dtype))
        self.b = nn.Parameter(torch.zeros(*stack, outputs, rank, device=device, dtype=dtype))

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        update = self._as_stored(b.to(wide) @ a.to(wide)).mul_(self.multiplier * self.scale)
        return update.add_(weight.to(update.device)).to(weight.dtype)

    def _as_stored(self, update: Tensor) -> Tensor:
        return update

    def extra_repr(self) -> str:
        return f"rank={self.a.shape[-2]}, scale={self.scale:g}"


class _StackAdapter(_Adapter):
    """Adds its update to the stack itself, as peft does: backward keeps that copy of the stack."""

    def __init__(
        self, experts: nn.Module, name: str, rank: int, scale: float, dtype: torch.dtype | None
    ) -> None:
        stored = stacks_of(experts)[name]
        values = quant_state_of(experts, name) or stored
        count, *sides = values.shape
        is_transposed = getattr(experts, "is_transposed", False)
        shape = count, *(reversed(sides) if is_transposed else sides)
        super().__init__(shape, stack_rank(name, rank), scale, stored.device, dtype or values.dtype)
        self.is_transposed = is_transposed

    def forward(self, stack: Tensor) -> Tensor:
        a, b = self.a.to(stack.dtype), self.b.to(stack.dtype)
        factors = (a.mT, b.mT) if self.is_transposed else (b, a)
        with torch.autocast(stack.device.type, enabled=False):
            return torch.baddbmm(stack, *factors, alpha=self.multiplier * self.scale)

    def _as_stored(self, update: Tensor) -> Tensor:
        return update.mT if self.is_transposed else update


class _LinearAdapter(_Adapter):
    hook: torch.utils.hooks.RemovableHandle

    def __init__(
        self, layer: nn.Linear, rank: int, scale: float, dropout: float, dtype: torch.dtype | None
    ) -> None:
        shape, dtype = (layer.out_features, layer.in_features), dtype or value_dtype(layer.weight)
        super().__init__(shape, rank, scale, compute_device(layer), dtype)
        self.dropout = dropout

    def forward(self, x: Tensor, base: Tensor) -> Tensor:
        if not self.multiplier:
            return base
        if not torch.is_autocast_enabled(x.device.type):
            x = x.to(self.a.dtype)
        low = functional.dropout(functional.linear(x, self.a), self.dropout, self.training)
        branch = functional.linear(low, self.b).to(base.dtype)
        return torch.add(base, branch, alpha=self.multiplier * self.scale)


def _add_branch(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor:
    return layer.lora(args[0] if args else next(iter(kwargs.values())), y)
