"""Gives a model on the meta device its weights, one layer at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from memkit.compat.modules import own_buffers, own_parameters
from memkit.techniques.experts import quantize_experts
from memkit.techniques.layers import replace_layers
from memkit.techniques.offload import apply_offload, choose_layers, move_to_host
from memkit.techniques.quantization import quantizable_experts, quantizable_layers, quantize


def materialize(
    model: nn.Module,
    device: torch.device,
    quantization: str | None,
    offload: float,
    initialize: Callable[[Any], None],
    ignore: Sequence[nn.Module] = (),
) -> nn.Module:
    """Each layer is initialised on `device`, then quantized and offloaded before the next.

    So neither the device nor the host ever holds the dense model. `ignore` stays dense.
    """
    quantized = set(quantizable_layers(model, ignore)) if quantization else set()
    experts = set(quantizable_experts(model, quantization, ignore))
    offloaded = set(choose_layers(model, offload))
    replacements = {}
    tied = _tied_parameters(model)
    module: Any
    for module in list(model.modules()):
        if not (own_parameters(module) or own_buffers(module)):
            continue
        layer = _allocate(module, device, tied)
        initialize(layer)
        if quantization and module in quantized:
            layer = replacements[module] = quantize(module, quantization)
        if module in experts:
            quantize_experts(module)
        if module in offloaded:
            move_to_host(layer, pin=device.type == "cuda")
    model = replace_layers(model, replacements)
    return apply_offload(model, device, offload) if offload else model


def _tied_parameters(model: nn.Module) -> dict[torch.Tensor, nn.Parameter | None]:
    users = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    return {parameter: None for parameter, count in users.items() if count > 1}


def _allocate(
    module: Any, device: torch.device, tied: dict[torch.Tensor, nn.Parameter | None]
) -> Any:
    """Like `to_empty`, but a tied weight is allocated once, and stays tied."""
    for name, old in own_parameters(module).items():
        if old is not None:
            new = tied.get(old)
            if new is None:
                new = nn.Parameter(torch.empty_like(old, device=device), old.requires_grad)
            if old in tied:
                tied[old] = new
            own_parameters(module)[name] = new
    for name, buffer in own_buffers(module).items():
        if buffer is not None:
            own_buffers(module)[name] = torch.empty_like(buffer, device=device)
    return module
