"""The saved state of torch's generator on the host: `CPUGeneratorImplStateLegacy` in its source."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

WORDS = 624


class _State(ctypes.Structure):
    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("left", ctypes.c_int),
        ("is_seeded", ctypes.c_int),
        ("next", ctypes.c_uint64),
        ("words", ctypes.c_uint64 * WORDS),
    )


def words_taken(generator: torch.Generator) -> int:
    """Of its current block of words."""
    saved = generator.get_state()
    return int(_State.from_address(saved.data_ptr()).next)


@contextmanager
def editing_words(generator: torch.Generator) -> Iterator[int]:
    """Gives the address of the block of words."""
    saved = generator.get_state()
    yield saved.data_ptr() + _State.words.offset
    generator.set_state(saved)
