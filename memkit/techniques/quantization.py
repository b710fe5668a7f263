"""Frozen Linear weights in 8 or 4 bits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from memkit.common.errors import missing_package
from memkit.records.case import QUANTIZED_WEIGHTS
from memkit.techniques.encodings import decode_float8, is_encoded, map_parts
from memkit.techniques.experts import expert_modules, quantize_experts
from memkit.techniques.layers import is_stock, replace_layers, weight_owners
from memkit.techniques.products import fetched_forward
from memkit.techniques.saving import WAS_CONV1D, keep_saveable
from memkit.techniques.transfers import Transfers


def apply_quantization(
    model: nn.Module,
    weights: str,
    *,
    device: torch.device | str | None = None,
    ignore: Iterable[nn.Module] = (),
) -> nn.Module:
    """Quantizes and freezes the weight of each Linear, in place. Tied weights are left alone.

    nf4 takes a mixture's experts too. With `device`, one layer at a time goes there to be
    quantized, and then back.
    """
    if weights not in QUANTIZED_WEIGHTS:
        raise ValueError(f"unknown weights {weights!r}; choose from {', '.join(QUANTIZED_WEIGHTS)}")
    ignore = list(ignore)
    layers = quantizable_layers(model, ignore)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no plain nn.Linear left to quantize; quantize once, "
            "and before offloading"
        )
    if any(list(layer.children()) for layer in layers):
        raise ValueError("quantize first, and apply LoRA afterwards")
    for experts in quantizable_experts(model, weights, ignore):
        quantize_experts(experts, device)
    quantized: dict[nn.Module, nn.Module] = {m: quantize(m, weights, device) for m in layers}
    return keep_saveable(replace_layers(model, quantized))


def quantizable_experts(
    model: nn.Module, weights: str | None, ignore: Iterable[nn.Module] = ()
) -> list[nn.Module]:
    """torchao leaves them dense."""
    modules = expert_modules(model, ignore) if weights == "nf4" else []
    return [module for module in modules if not hasattr(module, "parametrizations")]


def quantizable_layers(model: nn.Module, ignore: Iterable[nn.Module] = ()) -> list[Any]:
    owners: list[Any] = weight_owners(model, ignore)
    return [m for m in owners if is_stock(m, nn.Linear) and not is_encoded(m.weight)]


def quantize(layer: nn.Linear, weights: str, device: torch.device | str | None = None) -> nn.Linear:
    """The layer, or for nf4 its replacement."""
    home = layer.weight.device
    dense = layer.weight.detach().to(device or home)
    with missing_package(QUANTIZED_WEIGHTS[weights], needed_by=weights):
        layer = _to_nf4(layer, dense) if weights == "nf4" else _to_float8(layer, dense)
    if dense.device != home:
        set_weight(layer, map_parts(layer.weight, lambda part: part.to(home)))
    if weights == "float8":
        layer.forward = Float8Forward(layer)  # type: ignore[method-assign]
    return layer


def set_weight(layer: Any, weight: Any) -> None:
    """Registers an encoded weight."""
    is_parameter = isinstance(weight, nn.Parameter)
    layer.weight = weight if is_parameter else nn.Parameter(weight, requires_grad=False)
    if hasattr(layer, "quant_state"):  # bitsandbytes' second reference to the scales
        layer.quant_state = weight.quant_state


class Float8Forward:
    """Decodes again in backward. torchao decodes above autograd, which then keeps the result."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        return fetched_forward(self.layer, input, decode_float8, Transfers())


def _to_float8(layer: nn.Linear, dense: Tensor) -> nn.Linear:
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    layer.weight = nn.Parameter(dense, requires_grad=False)
    # Left on, this option changes global settings, the precision of fp32 products among them.
    quantize_(layer, Float8WeightOnlyConfig(set_inductor_config=False))
    return layer


def _to_nf4(layer: nn.Linear, dense: Tensor) -> nn.Linear:
    import bitsandbytes

    modules: Any = bitsandbytes.nn
    shape = layer.in_features, layer.out_features
    packed = modules.Linear4bit(*shape, False, dense.dtype, quant_type="nf4", device="meta")
    weight = modules.Params4bit(dense, quant_type="nf4", module=packed)
    packed.weight, packed.bias = weight.to(dense.device), layer.bias
    # Else on some CPUs an evaluation repacks the codes, and each state_dict() rounds their scales.
    packed.support_avx512bf16_for_cpu = False
    if hasattr(layer, WAS_CONV1D):
        setattr(packed, WAS_CONV1D, True)
    del layer.weight  # frees it now, while the caller still holds the old layer
    return packed.train(layer.training)
