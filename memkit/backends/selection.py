"""Chooses a backend, in the caller's process, without importing torch or touching CUDA there."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from memkit.backends.capabilities import (
    AUTO,
    BACKENDS,
    Capabilities,
    capabilities_of,
    takes_a_gpu_name,
)
from memkit.backends.cards import Card, find_cards
from memkit.backends.extensions import EXTENSION
from memkit.backends.installed import installed_torch
from memkit.backends.null.build import ensure_built
from memkit.backends.null.toolchain import find_toolchain
from memkit.catalog.gpus import DEFAULT_GPU, GpuProfile, find_gpu
from memkit.common.errors import BackendUnavailableError
from memkit.common.sizes import GIB
from memkit.timing.durations import node_bandwidth

_NULL_WORKER_RSS = 3 * GIB // 2
_OLDEST_SM_IN_CUDA_13 = 75


@dataclass(frozen=True)
class Backend:
    """A backend that is known to work here."""

    name: str
    reason: str = "asked for"
    gpu_name: str | None = None
    gpu_memory: int | None = None
    profile: GpuProfile | None = None
    library: Path | None = None
    cards: tuple[Card, ...] = ()  # the real GPUs that cases are spread over
    is_fallback: bool = False  # `auto` found nothing that measures VRAM

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.name)

    @property
    def card(self) -> GpuProfile | None:
        """The card that is played, or the real one."""
        return self.cards[0].profile if self.cards else self.profile

    def is_same_kind(self, other: Backend) -> bool:
        """Whichever cards they play."""
        return self.name == other.name

    def parallel_workers(self) -> int:
        """Real devices take one case at a time, so that cases do not disturb each other's times."""
        if self.capabilities.runs_kernels:
            return len(self.cards) or 1
        room = psutil.virtual_memory().available // _NULL_WORKER_RSS
        return max(1, min(usable_cores(), room))


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def select_backend(name: str = AUTO, gpu: str | None = None) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    if gpu is not None:
        if not takes_a_gpu_name(name):
            raise ValueError(
                f"only the null backend can play {gpu!r}; drop the GPU or backend {name!r}"
            )
        return replace(_open("null", find_gpu(gpu)), reason="a GPU profile was named")
    if name != AUTO:
        return _open(name, find_gpu(DEFAULT_GPU))
    obstacles: list[str] = []
    for candidate in ("cuda", "null"):
        try:
            backend = _open(candidate, find_gpu(DEFAULT_GPU))
        except BackendUnavailableError as error:
            obstacles.append(str(error))
        else:
            return replace(backend, reason="; ".join(obstacles) or "an NVIDIA GPU is present")
    cpu = _open("cpu", find_gpu(DEFAULT_GPU))
    return replace(cpu, reason="; ".join(obstacles), is_fallback=True)


def on_null(backend: Backend, memory: int | None = None) -> Backend:
    """The null backend, playing the same card as `backend`, or that card in another size."""
    assert backend.card is not None
    return _open("null", replace(backend.card, memory=memory or backend.card.memory))


def _open(name: str, profile: GpuProfile) -> Backend:
    try:
        installed_torch()
        if name == "cpu":
            return Backend("cpu")
        return _open_cuda() if name == "cuda" else _open_null(profile)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"the {name} backend cannot run: {error}") from None


def _open_null(profile: GpuProfile) -> Backend:
    torch = installed_torch()
    if torch.cuda_major >= 13 and profile.sm < _OLDEST_SM_IN_CUDA_13:
        raise BackendUnavailableError(
            f"torch {torch.version} has no kernels for {profile.key}, which CUDA 13 dropped; "
            "install torch's CUDA 12.6 build"
        )
    node_bandwidth()  # so that a bad setting is refused before the run, and not after it
    find_toolchain()  # if it is not there, nothing is worth compiling
    EXTENSION.start_building()
    return Backend(
        "null",
        gpu_name=profile.key,
        gpu_memory=profile.memory,
        profile=profile,
        library=ensure_built(),
    )


def _open_cuda() -> Backend:
    first, *others = find_cards()
    alike = (first, *(card for card in others if card.profile == first.profile))
    return Backend(
        "cuda", gpu_name=first.profile.name, gpu_memory=first.profile.memory, cards=alike
    )
