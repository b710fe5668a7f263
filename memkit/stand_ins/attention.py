"""Attention with a gradient, over any pair of kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from memkit.stand_ins.kernels import Kernels


class Options(NamedTuple):
    """The rest of a kernel's Call."""

    starts: Tensor | None = None
    longest: int = 0
    is_causal: bool = False
    window: int = -1
    has_dropout: bool = False
    is_deterministic: bool = False


def attend(kernels: Kernels, options: Options, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the logarithms of softmax's sums. `inputs` are q, k, v; q, kv; or qkv."""
    if options.starts is None:
        options = options._replace(longest=inputs[0].shape[1])
    return _Attention.apply(kernels, options, *inputs)  # type: ignore[no-any-return, no-untyped-call]


def _unpacked(tensors: Any) -> list[Tensor]:
    *single, last = tensors
    return [*single, *(last.unbind(-3) if len(single) < 2 else [last])]


def _aligned(tensor: Tensor) -> Tensor:
    """The kernels read 8 elements at a time."""
    lacking = -tensor.shape[-1] % 8
    return functional.pad(tensor, (0, lacking)) if lacking else tensor


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernels: Kernels, options: Options, *inputs: Tensor) -> Any:
        parts = [_aligned(part) for part in _unpacked(inputs)]
        output, log_sums, seed = kernels.forward(*parts, *options)
        context.save_for_backward(*parts, output, log_sums, seed, options.starts)
        context.kernels, context.options = kernels, options[1:]
        context.shapes = [each.shape for each in inputs]
        context.mark_non_differentiable(log_sums)
        context.set_materialize_grads(False)
        width = inputs[-1].shape[-1]
        return output if output.shape[-1] == width else output[..., :width], log_sums

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: None) -> Any:
        *parts, output, _log_sums, _seed, starts = context.saved_tensors
        made = [
            torch.empty_like(part)
            if len(shape) == part.dim()
            else part.new_empty(*shape[:-1], part.shape[-1])
            for part, shape in zip(parts, context.shapes, strict=False)
        ]
        context.kernels.backward(
            _aligned(gradient), output, *_unpacked(made), *parts, starts, *context.options
        )
        widths = (shape[-1] for shape in context.shapes)
        return None, None, *(each[..., :w] for each, w in zip(made, widths, strict=True))
