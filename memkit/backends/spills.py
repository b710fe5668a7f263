"""Notices a loader that puts layers on the host, because the card is too small for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from memkit.compat.patches import Patch
from memkit.records.caveats import Caveat, CaveatKind

# How loaders refuse a spill: transformers for a quantized model, and accelerate for the disk.
_REFUSALS = ("dispatched on the CPU or the disk", "offload_folder", "whole model to the disk")


class SpillWatch:
    def __init__(self) -> None:
        self.caveats: list[Caveat] = []
        for patch in (Patch.LOAD_TRANSFORMER, Patch.LOAD_DIFFUSER):
            patch.apply_on_import(self._load)

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_automatic = kwargs.get("device_map") in (
            "auto",
            "balanced",
            "balanced_low_0",
            "sequential",
        )
        if not is_automatic:
            return load(*args, **kwargs)
        try:
            model = load(*args, **kwargs)
        except ValueError as error:
            if any(words in str(error) for words in _REFUSALS):
                raise error from torch.OutOfMemoryError(
                    "the card is too small for the model, so the loader would have spilled "
                    "layers to the CPU, and it refuses that"
                )
            raise
        places = getattr(model, "hf_device_map", None) or {}
        if spilled := [name or "all" for name, at in places.items() if at in ("cpu", "disk")]:
            message = (
                f"the loader spilled {len(spilled)} of its {len(places)} "
                f"parts to the CPU or the disk, from {spilled[0]} on, and the figures are those of "
                "the rest"
            )
            self.caveats.append(Caveat(CaveatKind.SPILLED, message))
        return model
