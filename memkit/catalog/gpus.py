"""The cards: the facts that decide what torch allocates on each, and the names that they go by."""

from __future__ import annotations

import functools
import re
import tomllib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

from memkit.common.sizes import GIB, KIB, MIB, format_bytes, parse_bytes
from memkit.common.words import AssumedWarning, plain, say_assumed

DEFAULT_GPU = "a100-80gb"
LARGEST_MEMORY = 2**43  # a quarter of the address space that the null device maps
_AROUND_A_LISTED_NAME = re.compile(r"^\s*GPU \d+: | \(UUID: [^)]*\)")  # by `nvidia-smi -L`
# The words that tell no card from another are matched without a group. "ti" and "rtx" are spelled
# out because people run them into the next word, and "a10g" comes before sizes such as "80g".
_PART = re.compile(
    r"""nvidia | geforce | tesla | rtx | generation | tensor\ core | gpu | hbm\de?
    | (?P<board> sxm | pcie ) \d?\b
    | (?P<size> \d+ ) \ ? g (?:i?b)? \b
    | (?P<model> ti | [a-z]\d+ (?:[gs]\b)? | \d+ | \w+ )""",
    re.VERBOSE,
)
# ECC and the driver keep up to 9% of the advertised size from CUDA, as on a T4.
_LEAST_USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Architecture:
    """The limits of one multiprocessor."""

    threads: int
    blocks: int
    shared_kib: int
    shared_per_block_kib: int


@dataclass(frozen=True, kw_only=True)
class PeakRates:
    """What the data sheet promises, each second. A link's bytes are those of one direction."""

    # Dense, for "fp32", and for those of "tf32", "bf16", "fp16" and "fp8" that it has hardware for.
    flops: Mapping[str, int] = field(hash=False)
    memory_bandwidth: int
    host_bandwidth: int
    peer_bandwidth: int | None  # NVLink; without it, cards reach each other over the host link
    sources: tuple[str, ...]


@dataclass(frozen=True)
class GpuProfile:
    key: str
    name: str
    capability: str
    multiprocessors: int
    architecture: Architecture
    l2_cache: int
    memory: int
    context: int
    source: str
    rates: PeakRates | None = None  # a real card has them only if its name is listed
    smaller_sizes: tuple[str, ...] = field(default=(), compare=False)  # of the name that was typed

    @property
    def sm(self) -> int:
        """86 for compute capability 8.6."""
        return int(self.capability.replace(".", ""))


@functools.cache
def gpu_profiles() -> tuple[GpuProfile, ...]:
    data = tomllib.loads(resources.files("memkit.catalog").joinpath("gpus.toml").read_text("utf-8"))
    return tuple(
        GpuProfile(
            key=key,
            name=card["name"],
            capability=card["capability"],
            multiprocessors=card["multiprocessors"],
            architecture=Architecture(**data["architecture"][card["capability"]]),
            l2_cache=card["l2_cache_kib"] * KIB,
            memory=card["memory_mib"] * MIB,
            context=card["context_mib"] * MIB,
            source=card["source"],
            rates=_peak_rates(card, data["rate_sources"]),
        )
        for key, card in data["gpu"].items()
    )


def _peak_rates(card: Mapping[str, Any], sources: Mapping[str, str]) -> PeakRates:
    nvlink = card.get("nvlink_gb_per_s")
    return PeakRates(
        flops={dtype: round(tflops * 10**12) for dtype, tflops in card["tflops"].items()},
        memory_bandwidth=round(card["memory_gb_per_s"] * 10**9),
        host_bandwidth=_pcie_bandwidth(card["pcie"]),
        peer_bandwidth=nvlink * 10**9 if nvlink else None,
        sources=tuple(sources[name] for name in card["rate_sources"]),
    )


def _pcie_bandwidth(link: str) -> int:
    """For "4.0 x16". A lane of 3.0 has 8 Gbit/s in a 128/130 code; each generation doubles that."""
    generation, lanes = link.split(".0 x")
    return int(10**9 * 2 ** (int(generation) - 3) * int(lanes) * 128 // 130)


def find_gpu(text: str) -> GpuProfile:
    """The profile for "4090", "NVIDIA GeForce RTX 4090", or "rtx4090:48GiB" (in another size)."""
    if not isinstance(text, str):
        raise TypeError(f"gpu is a name such as 'rtx4090' or 'rtx4090:48GiB', not {text!r}")
    name, resized, size = _AROUND_A_LISTED_NAME.sub("", text).partition(":")
    card = _card_named(name.strip())
    if not resized:
        return card
    memory = parse_bytes(size)
    if not card.context < memory <= LARGEST_MEMORY:
        raise ValueError(
            f"{text!r} has {format_bytes(memory)}; a size must be above the "
            f"{format_bytes(card.context)} allowed for the CUDA context and at most "
            f"{format_bytes(LARGEST_MEMORY)}, as in '{card.key}:48GiB'"
        )
    return replace(card, key=f"{card.key}:{''.join(size.split())}", memory=memory, smaller_sizes=())


def _card_named(typed: str) -> GpuProfile:
    for card in gpu_profiles():
        if plain(card.key) == plain(typed):
            return card
    wanted = read_gpu_name(typed)
    matches = [
        card
        for card in gpu_profiles()
        if read_gpu_name(card.name).model == wanted.model and wanted.allows_memory(card.memory)
    ]
    if not matches:
        raise ValueError(_not_listed(typed, wanted))
    card, *smaller = sorted(matches, key=lambda card: -card.memory)
    if smaller:
        card = replace(card, smaller_sizes=tuple(other.key for other in smaller))
        say_assumed(typed, card.key, card.smaller_sizes)
    board = "sxm" if card.rates and card.rates.peer_bandwidth else "pcie"
    if wanted.boards - {board}:
        message = (
            f"taking {typed!r} for {card.key}, which is the {card.name}; "
            "on another board its speed differs, and its memory a little"
        )
        warnings.warn(message, AssumedWarning, stacklevel=1)
    return card


def _not_listed(typed: str, wanted: GpuName) -> str:
    numbers = {word for word in wanted.model if word[-1].isdigit()}
    near = [card.key for card in gpu_profiles() if numbers & read_gpu_name(card.name).model]
    keys = near or [card.key for card in gpu_profiles()]
    example = f"{near[0] if near else 'rtx4090'}:{max(wanted.sizes_gib, default=48)}GiB"
    return (
        f"unknown GPU {typed!r}; choose from {', '.join(keys)}, or give a card of `memkit gpus` "
        f"the size of yours, as in '{example}'"
    )


@dataclass(frozen=True)
class GpuName:
    """Any word not known to be harmless is part of `model`, so "laptop" makes another card."""

    model: frozenset[str]
    boards: frozenset[str]
    sizes_gib: frozenset[int]

    def allows_memory(self, memory: int) -> bool:
        return all(_LEAST_USABLE_SHARE * size <= memory / GIB <= size for size in self.sizes_gib)


def read_gpu_name(text: str) -> GpuName:
    parts = list(_PART.finditer(text.lower().replace("_", " ")))
    return GpuName(
        model=frozenset(part["model"] for part in parts if part["model"]),
        boards=frozenset(part["board"] for part in parts if part["board"]),
        sizes_gib=frozenset(int(part["size"]) for part in parts if part["size"]),
    )
