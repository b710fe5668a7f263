"""The Hadamard rotation that spreads outliers over a block before it is quantized."""

import functools

import torch
from torch import Tensor


@functools.cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """For a power of 4. Symmetric, its own inverse, and it leaves a constant block unchanged."""
    with torch.inference_mode(False):
        four = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
        matrix = four
        while len(matrix) < size:
            matrix = torch.kron(matrix, four)
        return matrix.to(device)


def rotate(x: Tensor, size: int) -> Tensor:
    """Rotates each run of `size` consecutive elements. A size of 1 only copies."""
    if size == 1:
        return x.clone()
    return (x.reshape(-1, size) @ hadamard(size, x.device)).view(x.shape)
