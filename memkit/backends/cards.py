"""The machine's real GPUs, as a short-lived process of their own finds them."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from memkit.backends.card_problems import CardFacts, Survey, has_kernels, why_no_card, why_not_cuda
from memkit.backends.installed import installed_torch
from memkit.catalog.gpus import Architecture, GpuProfile, gpu_profiles
from memkit.common.errors import BackendUnavailableError
from memkit.common.sizes import KIB

_PROBE = Path(__file__).with_name("card_probe.py")
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Card:
    """`selector` is its entry for CUDA_VISIBLE_DEVICES."""

    selector: str
    uuid: str
    profile: GpuProfile


def find_cards() -> list[Card]:
    """Those that this torch can use. Raises, with the cause and its fix, if there is none."""
    torch = installed_torch()
    if torch.cuda is None:
        raise BackendUnavailableError(why_not_cuda(torch))
    survey, visible = survey_machine(), os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = [
        Card(_selector(index, facts, visible), facts.uuid, _profile(facts))
        for index, facts in enumerate(survey.cards)
        if has_kernels(facts, survey.kernels)
    ]
    if not cards:
        raise BackendUnavailableError(why_no_card(survey, torch, visible))
    return cards


def survey_machine() -> Survey:
    relevant = ("CUDA_", "LD_", "MEMKIT_NULL_")
    return _survey(tuple(item for item in os.environ.items() if item[0].startswith(relevant)))


def try_to_claim(uuid: str) -> BaseFileLock | None:
    """A lock that all of memkit's processes on this machine respect, or None if it is taken."""
    path = os.path.join(tempfile.gettempdir(), f"memkit-gpu-{uuid}.lock")
    lock = FileLock(path, mode=0o666, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


@functools.cache
def _survey(cache_key: object) -> Survey:
    command = [sys.executable, "-P", str(_PROBE), str(installed_torch().cuda_major)]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise BackendUnavailableError(
            f"CUDA did not start within {_PROBE_SECONDS} s; see whether nvidia-smi answers"
        ) from None
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise BackendUnavailableError(f"CUDA crashed as it started ({reason}); see nvidia-smi")
    found = json.loads(done.stdout.splitlines()[-1])
    return Survey(**found | {"cards": [CardFacts(**card) for card in found.get("cards", ())]})


def _selector(index: int, facts: CardFacts, visible: str | None) -> str:
    if visible:
        return visible.split(",")[index].strip()
    # A number names a whole card, which need not be the one that holds the slice.
    return f"MIG-{facts.uuid}" if facts.is_mig_slice else str(index)


def _profile(facts: CardFacts) -> GpuProfile:
    """What torch does not report comes from the listed card that is most like this one."""
    like = min(
        gpu_profiles(), key=lambda card: (abs(card.sm - facts.sm), abs(card.memory - facts.memory))
    )
    return GpuProfile(
        key=facts.name,
        name=facts.name,
        capability=f"{facts.major}.{facts.minor}",
        multiprocessors=facts.multiprocessors,
        architecture=Architecture(
            threads=facts.threads,
            blocks=like.architecture.blocks,
            shared_kib=facts.shared_memory // KIB,
            shared_per_block_kib=facts.shared_memory_per_block // KIB,
        ),
        l2_cache=facts.l2_cache,
        memory=facts.memory,
        context=like.context,
        source="this machine's driver",
        rates=next((card.rates for card in gpu_profiles() if card.name == facts.name), None),
    )
