"""Notices attention that falls back on the math kernel, and asks torch why."""

import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as kernels

from memkit.compat import dispatcher, operators
from memkit.compat.compiler import hide_from_compiler
from memkit.probes.attribution.shapes import Shape, Shapes

MATH_ATTENTION = "math attention: "  # and the reason, as the note of an allocation


def watch_attention(
    noting: Callable[[str], AbstractContextManager[None]], shapes: Shapes
) -> ExitStack:
    """Stands in front of the fallback's own operator, so fused attention costs nothing."""
    operator = getattr(torch.ops.aten, operators.MATH_ATTENTION).default
    reasons: dict[object, str] = {}

    def fall_back(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
        if type(query) is not Tensor or query.is_nested:  # as while it is compiled
            return operator.decompose(query, key, value, *more, **options)
        kind = query.dtype, query.dim(), query.shape[-1], len(more)
        if kind not in reasons:
            reasons[kind] = _why(query, key, value, *more[:3], **options)
        note, scores = MATH_ATTENTION + reasons[kind], (*query.shape[:-1], key.shape[-2])
        for dtype in (torch.float32, query.dtype):
            shapes.note([note], Shape(dtype, scores))
        with noting(note):
            return operator.decompose(query, key, value, *more, **options)

    hide_from_compiler(fall_back)
    library, undo = torch.library.Library("aten", "IMPL"), ExitStack()
    for key in ("AutogradCUDA", "CUDA"):  # the second is for inference mode
        library.impl(operator, fall_back, key, allow_override=True)
    undo.callback(dispatcher.unregister, library)
    return undo


def _why(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    enable_gqa: bool = False,
    **_: object,
) -> str:
    call = kernels.SDPAParams(query, key, value, mask, dropout, is_causal, enable_gqa)
    checks = {
        "flash": kernels.can_use_flash_attention,
        "memory-efficient": kernels.can_use_efficient_attention,
    }
    reasons = []
    for name, can_use in checks.items():
        with warnings.catch_warnings(record=True) as said:  # torch gives its reasons as warnings
            warnings.simplefilter("always")
            # torch holds them back until its innermost call from Python returns, so here is one.
            torch.zeros(1, device="cpu").apply_(partial(_ask, can_use, call))
        texts = (re.sub(r"\s*\(Triggered internally.*", "", str(w.message)) for w in said)
        reasons.append(f"{name}: {next(texts, 'it was not chosen').rstrip('.')}")
    return "; ".join(reasons)


def _ask(can_use: Callable[[Any, bool], bool], call: Any, _: float) -> float:
    return float(can_use(call, True))
