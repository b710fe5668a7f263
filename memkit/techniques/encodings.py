"""Moves and decodes a weight, whether it is dense, torchao's or bitsandbytes'."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Move = Callable[[Tensor], Tensor]
Decode = Callable[[Any, torch.dtype], Tensor]


def is_4bit(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def is_encoded(weight: Tensor) -> bool:
    return is_4bit(weight) or hasattr(weight, "__tensor_flatten__")


def value_dtype(weight: Any) -> torch.dtype:
    """The dtype of the values that a weight stands for."""
    return weight.quant_state.dtype if is_4bit(weight) else weight.dtype


def map_parts(weight: Any, move: Move) -> Tensor:
    """The same kind of weight, with `move` applied to its codes and to its scales."""
    if is_4bit(weight):
        moved = copy.copy(weight)
        moved.data, moved.quant_state = move(weight.data), _map_state(weight.quant_state, move)
        return moved
    if is_encoded(weight):
        names, context = weight.__tensor_flatten__()
        parts = {name: map_parts(getattr(weight, name), move) for name in names}
        return type(weight).__tensor_unflatten__(parts, context, weight.shape, weight.stride())
    return move(weight.detach())


def _map_state(state: Any, move: Move) -> Any:
    """bitsandbytes' own `to` changes the state in place, and cannot pin it."""
    moved = object.__new__(type(state))
    for name, value in vars(state).items():
        if isinstance(value, type(state)):
            value = _map_state(value, move)
        setattr(moved, name, move(value) if isinstance(value, Tensor) else value)
    return moved


def decode(weight: Any, dtype: torch.dtype) -> Tensor:
    """By the weight's own library."""
    if is_4bit(weight):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state).to(dtype)
    return (weight.dequantize() if is_encoded(weight) else weight).to(dtype)


def decode_float8(weight: Any, dtype: torch.dtype) -> Tensor:
    """The values of torchao's `dequantize`, without its two fp32 copies."""
    return weight.qdata.to(weight.dtype).mul_(weight.scale).to(dtype)
