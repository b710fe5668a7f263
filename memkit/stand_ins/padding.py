"""flash-attn's helpers for padded batches. They keep only the indices for backward."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _spread(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, indices, rows)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, indices: Tensor) -> Tensor:
        context.save_for_backward(indices)
        context.count = len(rows)
        return rows.flatten(1).index_select(0, indices).unflatten(1, rows.shape[1:])  # type: ignore[no-any-return, no-untyped-call]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _spread(gradient, *context.saved_tensors, context.count), None  # type: ignore[call-arg]


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, indices: Tensor, count: int) -> Tensor:
        context.save_for_backward(indices)
        return _spread(rows, indices, count)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient[context.saved_tensors[0]], None, None


index_first_axis: Any = _Pick.apply
index_put_first_axis: Any = _Spread.apply


def _without_padding(states: Tensor, is_token: Tensor, lengths: Tensor) -> tuple[Any, ...]:
    indices = is_token.flatten().nonzero().flatten()
    starts = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(states.flatten(0, 1), indices), indices, starts, int(lengths.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Any, ...]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    used = attention_mask.sum(-1, dtype=torch.int32)
    return *_without_padding(hidden_states, kept, kept.sum(-1, dtype=torch.int32)), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Any, ...]:
    """Each row of the mask has the lengths of its sequences, and then zeros."""
    lengths = attention_mask_in_length
    places = torch.arange(lengths.shape[-1], device=lengths.device)
    is_token = places < lengths.sum(-1, keepdim=True)
    return _without_padding(hidden_states, is_token, lengths[lengths > 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Any:
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))
