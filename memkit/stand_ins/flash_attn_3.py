"""flash-attn 3. Callers read these functions' signatures, so they have the real arguments."""

from typing import Any

from torch import Tensor

from memkit.stand_ins.attention import Options, attend
from memkit.stand_ins.kernels import Kernels

_KERNELS = Kernels("flash_attn_3", version=3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    results = attend(_KERNELS, Options(None, 0, bool(causal), window_size[0]), q, k, v)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    options = Options(cu_seqlens_q, int(max_seqlen_q), bool(causal), window_size[0])
    results = attend(_KERNELS, options, q, k, v)
    return results if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: tuple[int, int] = (-1, -1),
    return_attn_probs: bool = False,
    **_: Any,
) -> Any:
    results = attend(_KERNELS, Options(None, 0, bool(causal), window_size[0]), qkv)
    return results if return_attn_probs else results[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *_: Any,
    causal: bool = False,
    return_softmax_lse: bool = False,
    **__: Any,
) -> Any:
    """New keys and values go into the cache, which its caller has allocated."""
    results = attend(_KERNELS, Options(is_causal=causal), q, k_cache, v_cache)
    return results if return_softmax_lse else results[0]
