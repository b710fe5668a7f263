"""Tells the C library which card it plays."""

import os

import torch

from memkit.backends.null.runtime import (
    CARD_VARIABLE,
    PROFILE_VARIABLE,
    describe_card,
    describe_for_nvml,
)
from memkit.catalog.gpus import GpuProfile
from memkit.common.errors import UnsupportedError
from memkit.compat.cuda import built_architectures


def play_card(gpu: GpuProfile) -> None:
    """Before CUDA starts."""
    os.environ.update(card_variables(gpu))


def card_variables(gpu: GpuProfile) -> dict[str, str]:
    profile = describe_card(gpu, _kernel_architecture(gpu))
    return {PROFILE_VARIABLE: profile, CARD_VARIABLE: describe_for_nvml(gpu)}


def _kernel_architecture(gpu: GpuProfile) -> int:
    """The newest architecture in this torch that the card can run: 86 for an 8.9 card."""
    built = built_architectures()
    # A card runs kernels of its own major version, up to its own minor one.
    usable = [number for number in built if number // 10 == gpu.sm // 10 and number <= gpu.sm]
    if not usable:
        names = " ".join(f"sm_{number}" for number in built)
        raise UnsupportedError(
            f"torch {torch.__version__} has no kernels for {gpu.key} (compute capability "
            f"{gpu.capability}), only for {names}; install a build that has"
        )
    return max(usable)
