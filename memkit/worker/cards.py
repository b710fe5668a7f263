"""Says what a process has taken of each card, under names that other processes share."""

import os

import torch

from memkit.backends.devices import CardPeaks, Device
from memkit.distributed import ranks
from memkit.worker.protocol import CardUse, Result


def cards_used(device: Device, result: Result) -> tuple[CardUse, ...]:
    assert result.memory is not None
    own, used = device.torch_device.index, device.other_cards()
    if torch.cuda.max_memory_reserved(own):
        memory = result.memory
        is_anothers = any(each.allocated == memory.peak_allocated for each in used)
        peaks = memory.peak_allocated, memory.peak_reserved or 0
        if is_anothers:  # the figures are those of a fuller card
            peaks = torch.cuda.max_memory_allocated(own), torch.cuda.max_memory_reserved(own)
        used.insert(0, CardPeaks(own, *peaks))
    # NCCL gives no card to two ranks. So one that uses a single card has it, whatever its number.
    is_a_rank = (result.world_size or 1) > 1
    node = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or "0"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")

    def name(index: int) -> str:
        if is_a_rank:
            return f"{node}/{ranks.local_rank() if len(used) == 1 else index}"
        return f"{node}/{visible[index].strip() if visible[index:] and visible[0] else index}"

    return tuple(
        CardUse(
            name(card.index),
            not is_a_rank or len(used) == 1 or card.index == own,
            card.allocated,
            card.reserved,
            torch.cuda.memory_reserved(card.index),
        )
        for card in used
    )
