"""A window of each element's last signs, one bit each, and the votes that it casts."""

import functools

import torch
from torch import Tensor
from torch.nn import functional


@functools.cache
def _bit_values(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)


def pack_bits(flags: Tensor) -> Tensor:
    """Element 8b + k becomes bit k of byte b."""
    flat = flags.flatten().view(torch.uint8)
    if len(flat) % 8:
        flat = functional.pad(flat, (0, -len(flat) % 8))
    return (flat.view(-1, 8) * _bit_values(flags.device)).sum(dim=1, dtype=torch.uint8)


def _unpack_bits(packed: Tensor, count: int) -> Tensor:
    return (
        (packed.unsqueeze(1) & _bit_values(packed.device)).ne_(0).view(-1)[:count].view(torch.int8)
    )


def votes(history: Tensor, oldest: int, count: int) -> Tensor:
    """+1 where a sign never changed, -1 where it changed every time, else 0.

    `history` is a ring of packed planes. It is compared as bytes, and only the result is unpacked.
    """
    planes = history.roll(-oldest, dims=0)
    ever = always = planes[1:] ^ planes[:-1]
    while len(ever) > 1:  # fold the halves together; they may overlap, which changes nothing
        half = (len(ever) + 1) // 2
        ever, always = ever[:half] | ever[-half:], always[:half] & always[-half:]
    return _unpack_bits(~ever[0], count).sub_(_unpack_bits(always[0], count))
