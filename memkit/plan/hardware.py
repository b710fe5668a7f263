"""The cards to try, and how many of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memkit.backends.selection import Backend, select_backend
from memkit.catalog.gpus import GpuProfile, gpu_profiles
from memkit.common.errors import BackendUnavailableError, check_count
from memkit.records.case import parallelism_key
from memkit.records.plan import describe_cards


@dataclass(frozen=True)
class Hardware:
    backend: Backend
    world_size: int = 1
    parallelism: str | None = None  # a command chooses its own

    @property
    def card(self) -> GpuProfile:
        assert self.backend.card is not None
        return self.backend.card

    def __str__(self) -> str:
        cards = describe_cards(self.card.key, self.world_size)
        return (
            f"{cards} ({self.parallelism})" if self.parallelism and self.world_size > 1 else cards
        )


def is_every_card(gpu: str | Sequence[str]) -> bool:
    return any(name.lower() == "all" for name in _names(gpu))


def list_hardware(
    gpu: str | Sequence[str], world_sizes: Any, parallelisms: Any = None
) -> list[Hardware]:
    """The fewest cards first, and then the smallest."""
    counts = listed("world_size", world_sizes)
    for count in counts:
        check_count("world_size", count)
    kinds: list[str | None] = [None]
    if parallelisms is not None:
        kinds = list(dict.fromkeys(map(parallelism_key, listed("parallelism", parallelisms))))
    backends = _backends(gpu)
    return [
        Hardware(backend, count, kind)
        for count in sorted(set(counts))
        for backend in backends
        for kind in (kinds if count > 1 else kinds[:1])
    ]


def listed(name: str, choice: Any) -> list[Any]:
    values = list(choice) if isinstance(choice, list | tuple | range) else [choice]
    if not values:
        raise ValueError(f"{name} has no choices; give at least one")
    return values


def every_card() -> list[Backend]:
    """The smallest first."""
    found = []
    for card in sorted(gpu_profiles(), key=lambda card: card.memory):
        with suppress(BackendUnavailableError):  # one that this torch has no kernels for
            found.append(select_backend("null", card.key))
    return found or [select_backend("null")]  # which raises, with the reason


def _backends(gpu: str | Sequence[str]) -> list[Backend]:
    named = [select_backend("null", name) for name in _names(gpu) if name.lower() != "all"]
    named += [select_backend("null", key) for b in named if b.card for key in b.card.smaller_sizes]
    found = {
        each.gpu_name: each for each in [*named, *(every_card() if is_every_card(gpu) else [])]
    }
    return sorted(found.values(), key=lambda backend: backend.gpu_memory or 0)


def _names(gpu: str | Sequence[str]) -> list[str]:
    texts = listed("gpu", gpu)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"gpu is a name such as 'rtx4090', a list of them, or 'all', not {gpu!r}")
    names = [name.strip() for text in texts for name in text.split(",")]
    return list(filter(None, names)) or names
