"""Leaves the host's generator where a draw would have, without making the draw.

A seeded job shuffles its data with what is left of the generator after it has drawn its weights.
The order of its batches decides how the card's memory is fragmented.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from memkit.backends.null.runtime import Runtime
from memkit.compat import generators

Draw = Callable[[Tensor, torch.Generator], object]

_JUMP_TERMS = 19937  # DEGREE in csrc/twister.c
# torch draws normal values in groups of 16, and a block is a whole number of those.
_BLOCK = generators.WORDS
_SAMPLE = 64


class DrawSkipper:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._jump_of = functools.cache(self._plan_jump)

    def skip(self, draw: Draw, tensor: Tensor, generator: torch.Generator | None) -> None:
        self._runtime.enter_own_work(1)  # its CPU tensors are not the workload's
        try:
            self._skip(draw, tensor, generator or torch.default_generator)
        finally:
            self._runtime.enter_own_work(-1)

    def _skip(self, draw: Draw, tensor: Tensor, generator: torch.Generator) -> None:
        """Jumps over whole blocks of elements, and lets torch draw the last few."""
        trial = torch.Generator()
        draw(_like(tensor, _SAMPLE), trial)
        words_each = generators.words_taken(trial) // _SAMPLE
        skipped = (tensor.numel() // _BLOCK - 1) * _BLOCK
        with generators.editing_words(generator) as address:
            self._runtime.jump(address, self._jump_of(skipped * words_each))
        draw(_like(tensor, tensor.numel() - skipped), generator)

    def _plan_jump(self, words: int) -> ctypes.Array[ctypes.c_char]:
        terms = ctypes.create_string_buffer(_JUMP_TERMS)
        self._runtime.plan_jump(words, terms)
        return terms


def _like(tensor: Tensor, length: int) -> Tensor:
    """torch has one way to draw for contiguous tensors, and another for the rest."""
    stride = 1 if tensor.is_contiguous() else 2
    return torch.empty_strided((length,), (stride,), dtype=tensor.dtype, device="cpu")
