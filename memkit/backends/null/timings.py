"""Choices that torch.compile makes by timing kernels, all of which take the same time here."""

import re
from collections.abc import Callable
from typing import Any

from memkit.compat import patches
from memkit.compat.compiler import generated_sources
from memkit.records.caveats import Caveat, CaveatKind

_PADDED = Caveat(
    CaveatKind.TIMING,
    "torch.compile pads a matrix product of odd sizes if that times faster, as it usually does; "
    "the padded copies are counted. Sizes that are multiples of 8 need none",
)
_AUTOTUNED = Caveat(
    CaveatKind.TIMING,
    "max-autotune picks each matrix product's kernel by timing; torch's own was taken, and a "
    "Triton kernel that is fused with its neighbours may need less",
)


def take_the_likely_outcomes() -> None:
    """Inductor times only products that are bound by compute, where alignment pays."""

    def is_faster(_: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        return True

    patches.PADDING_IS_FASTER.apply_on_import(is_faster)


def timing_caveats() -> list[Caveat]:
    """From the generated code, since with a warm cache nothing is chosen in this process."""
    products = [text for text in generated_sources() if re.search(r"extern_kernels\.\w*mm", text)]
    caveats = [_PADDED] if any("constant_pad_nd" in text for text in products) else []
    if any("'max_autotune': True" in text for text in products):
        caveats.append(_AUTOTUNED)
    return caveats
