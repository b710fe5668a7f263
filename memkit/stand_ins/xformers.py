"""xformers' `memory_efficient_attention`, as release 0.0.32 chooses its kernels.

It takes flash-attn 3 on Hopper and flash-attn 2 on other cards. What those cannot do goes to
torch's own memory-efficient kernel.
"""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from memkit.stand_ins.attention import Options, attend
from memkit.stand_ins.kernels import Kernels, why_it_cannot_run

_FLASH_2, _FLASH_3 = Kernels("xformers_2", version=2), Kernels("xformers_3", version=3)
MemoryEfficientAttentionFlashAttentionOp = "flash", "flash"
MemoryEfficientAttentionCutlassOp = "cutlass", "cutlass"


class AttentionBias:
    """A mask that is never made as a tensor."""

    is_causal, window = False, -1

    def to(self, *_: object, **__: object) -> Self:
        return self

    def make_local_attention(self, window_size: int) -> Self:
        local = copy.copy(self)
        local.is_causal, local.window = True, window_size - 1
        return local


class LowerTriangularMask(AttentionBias):
    is_causal = True

    def __init__(self, device: object = None) -> None:
        pass


class LowerTriangularFromBottomRightMask(LowerTriangularMask):
    pass


@dataclass
class _Sequences:
    seqstart: Tensor
    max_seqlen: int
    seqstart_py: list[int]


@dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: _Sequences
    k_seqinfo: _Sequences

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Self:
        def laid_out(lengths: Sequence[int]) -> _Sequences:
            starts = [0, *itertools.accumulate(lengths)]
            on_card = torch.tensor(starts, dtype=torch.int32, device=device or "cuda")
            return _Sequences(on_card, max(lengths), starts)

        queries = laid_out(q_seqlen)
        return cls(queries, queries if kv_seqlen in (None, q_seqlen) else laid_out(kv_seqlen or ()))

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    is_causal = True


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: object = None,
) -> Tensor:
    shape = *query.shape[:-1], value.shape[-1]
    inputs = [_by_heads(each) for each in (query, key, value)]
    mask = attn_bias if isinstance(attn_bias, AttentionBias) else AttentionBias()
    is_plain = query.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0
    suits_flash = is_plain and not isinstance(attn_bias, Tensor) and not why_it_cannot_run(query)
    if not suits_flash or op == MemoryEfficientAttentionCutlassOp:
        return _by_torch(inputs, attn_bias, mask.is_causal, p).reshape(shape)
    options = Options(is_causal=mask.is_causal, window=mask.window, has_dropout=p > 0)
    if isinstance(mask, BlockDiagonalMask):
        sequences, inputs = mask.q_seqinfo, [each.flatten(0, 1) for each in inputs]
        options = options._replace(starts=sequences.seqstart, longest=sequences.max_seqlen)
    is_hopper = torch.cuda.get_device_capability(query.device)[0] == 9
    kernels = _FLASH_3 if is_hopper and not p and op is None else _FLASH_2
    return attend(kernels, options, *inputs)[0].reshape(shape)


memory_efficient_attention_forward = memory_efficient_attention


def _by_heads(tensor: Tensor) -> Tensor:
    """It takes tensors without heads, and with groups of them, of which keys repeat one."""
    if tensor.dim() == 5:
        return tensor[:, :, :, 0] if tensor.stride(3) == 0 else tensor.flatten(2, 3)
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def _by_torch(inputs: list[Tensor], bias: object, is_causal: bool, dropout: float) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in inputs)
    if key.shape[1] != query.shape[1]:  # the kernel reads a group's keys without a copy
        key, value = (each[:, :1].expand(-1, query.shape[1], -1, -1) for each in (key, value))
    mask = bias if isinstance(bias, Tensor) else None
    if mask is not None and mask.dim() == 3:
        mask = mask.unsqueeze(1)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), torch.autocast("cuda", enabled=False):
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal
        )
    return output.transpose(1, 2)


def _register_extensions() -> None:
    """Unsloth calls it to see whether the build is sound."""
