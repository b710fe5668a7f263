"""Adafactor's preconditioner (Shazeer and Stern, 2018), computed in the gradient's own memory."""

import math

import torch
from torch import Tensor

from memkit.optim.base import State, zeros


def rms(x: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.linalg.vector_norm(x, dtype=wide) / math.sqrt(x.numel())


def precondition_(gradient: Tensor, state: State, beta: float, eps: float) -> Tensor:
    """Divides by the root of a running second moment: a row times a column, for a matrix."""
    if gradient.ndim < 2:
        moment = zeros(state, "exp_avg_sq", gradient.shape, gradient)
        return gradient.mul_(moment.lerp_(gradient.square().add_(eps), 1 - beta).rsqrt())
    row = _average_along(-1, "exp_avg_sq_row", gradient, state, beta, eps)
    column = _average_along(-2, "exp_avg_sq_col", gradient, state, beta, eps)
    gradient.mul_((row / row.mean(dim=-1, keepdim=True)).rsqrt_().unsqueeze(-1))
    return gradient.mul_(column.rsqrt().unsqueeze(-2))


def _average_along(
    dim: int, name: str, gradient: Tensor, state: State, beta: float, eps: float
) -> Tensor:
    # Through the norm, which needs no squared copy of the gradient.
    mean = torch.linalg.vector_norm(gradient, dim=dim).square_().div_(gradient.shape[dim]).add_(eps)
    return zeros(state, name, mean.shape, mean).lerp_(mean, 1 - beta)


def clip_rms_(update: Tensor, threshold: float) -> Tensor:
    return update.div_(rms(update).div_(threshold).clamp_(min=1.0))
