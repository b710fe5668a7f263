"""Builds the optimizer that a case names."""

import pkgutil
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch

from memkit.catalog.optimizers import LEARNING_RATE, OPTIMIZERS, find_recipe
from memkit.common.errors import UnsupportedError, missing_package


def build_optimizer(
    key: str, parameters: Iterable[Any], **settings: object
) -> torch.optim.Optimizer:
    """`parameters` are tensors, or groups of them."""
    recipe, given = find_recipe(key), list(parameters)
    tensors = [t for item in given for t in (item["params"] if isinstance(item, dict) else [item])]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        if (found := torch.cuda.get_device_capability(device)) < recipe.least_capability:
            least, has = (".".join(map(str, pair)) for pair in (recipe.least_capability, found))
            raise UnsupportedError(f"{key} needs compute capability {least}; this card has {has}")
    with missing_package(recipe.package, needed_by=key) if key in OPTIMIZERS else nullcontext():
        factory = pkgutil.resolve_name(recipe.target)
    return factory(given, **{"lr": LEARNING_RATE, **recipe.settings, **settings})
