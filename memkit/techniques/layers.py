"""Finds and replaces the layers that a technique can work on."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memkit.compat.modules import computing_methods, own_children, own_parameters
from memkit.techniques.saving import WAS_CONV1D, keep_saveable


def called_layers(model: nn.Module, ignore: Iterable[nn.Module] = ()) -> list[nn.Module]:
    """Each Linear and Conv2d outside `ignore`, once, in module order.

    nn.MultiheadAttention reads its output projection's weight without calling it, so nothing done
    to that layer's forward would take effect.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")
    members, ignored = list(model.modules()), list(ignore)
    for module in ignored:
        if not isinstance(module, nn.Module) or module not in members:
            raise ValueError(f"ignore takes modules of the model, such as [model.head]: {module!r}")
    ignored += [module for module in members if isinstance(module, nn.MultiheadAttention)]
    skipped = {inner for module in ignored for inner in module.modules()}
    layers: list[nn.Module] = [
        m for m in members if isinstance(m, nn.Linear | nn.Conv2d) and m not in skipped
    ]
    if any(nn.parameter.is_lazy(p) for layer in layers for p in layer.parameters()):
        raise ValueError("the model has lazy layers with no size yet; run one forward first")
    return layers


def weight_owners(model: nn.Module, ignore: Iterable[nn.Module] = ()) -> list[nn.Module]:
    """The called layers whose weight is a parameter, and whose parameters no other module has."""
    layers = called_layers(model, ignore)
    users = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    return [
        layer
        for layer in layers
        if own_parameters(layer).get("weight") is not None
        and all(users[id(p)] == 1 for p in layer.parameters(recurse=False))
    ]


def is_stock(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """True if the layer computes just what `kind` does; a subclass may, or may not."""
    return isinstance(layer, kind) and all(
        getattr(getattr(layer, name), "__func__", None) is getattr(kind, name)
        for name in computing_methods(kind)
    )


def replace_layers(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Returns the model, or its replacement if it is itself one of the layers."""
    for parent in list(model.modules()):
        for name, child in own_children(parent).items():
            if child is not None and child in replacements:
                own_children(parent)[name] = replacements[child]
    return replacements.get(model, model)


def autocast_input(x: Tensor) -> Tensor:
    """What autocast makes of a product's input. It does not reach into an autograd function."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def use_plain_linears(model: nn.Module) -> nn.Module:
    """Replaces GPT-2's Conv1D, a Linear with its weight transposed, which techniques pass over."""
    replacements: dict[nn.Module, nn.Module] = {}
    layer: Any
    for layer in (module for module in model.modules() if type(module).__name__ == "Conv1D"):
        linear = replacements[layer] = nn.Linear(len(layer.weight), len(layer.bias), device="meta")
        linear.weight = nn.Parameter(layer.weight.t().contiguous(), layer.weight.requires_grad)
        linear.bias = layer.bias
        setattr(linear, WAS_CONV1D, True)
    return keep_saveable(replace_layers(model, replacements)) if replacements else model
