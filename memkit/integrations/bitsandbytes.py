"""bitsandbytes. It starts CUDA on import, so only the part of torch that it uses is preloaded."""

import sys
from typing import Any

from memkit.integrations import (
    Flops,
    Library,
)
from memkit.integrations.torch import INDUCTOR

_TORCHS_OWN = ("foreach", "fused", "capturable", "differentiable", "maximize")

LIBRARY = Library(
    name="bitsandbytes",
    steady_optimizers=("bitsandbytes.optim.",),
    tested="0.51",
    flops={
        r"bitsandbytes::(gem[mv]_4bit|int8_linear_matmul)": Flops.PACKED_LINEAR,
        r"bitsandbytes::\w+": Flops.NONE,
    },
    attached_tensors=("quant_state", "SCB"),  # a weight's scales
    preloads=(INDUCTOR,),
)


def paged_bytes() -> int | None:
    """CUDA has no counter for unified memory, but bitsandbytes lists its own and frees none."""
    if (functional := sys.modules.get("bitsandbytes.functional")) is None:
        return None
    return sum(t.nbytes for t in functional.GlobalPageManager.get_instance().paged_tensors)


def in_eight_bits(kind: type, *args: Any, **kwargs: Any) -> Any:
    """Its counterpart of one of torch's optimizers. Raises ImportError if it is not installed."""
    from bitsandbytes import optim

    settings = {key: value for key, value in kwargs.items() if key not in _TORCHS_OWN}
    return getattr(optim, f"{kind.__name__}8bit")(*args, **settings)
