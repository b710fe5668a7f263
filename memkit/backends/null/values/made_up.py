"""What unknown data is taken to be: the values of a healthy training run.

Every read of one becomes a caveat, so these rules decide which branch is measured, never
whether the user is told.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memkit.backends.null.values.store import is_float

# These pick positions. On made-up values they spread evenly, as a balanced router does.
SELECTING = frozenset({"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"})
# These make masks. They run on made-up values only when their inputs are small.
COMPARING = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isposinf", "isneginf"})
# These have one likely answer, whatever the size of their inputs.
REDUCING = frozenset({"all", "any", "dot", "vdot"})

# Half precision's smallest normal number: near zero, but safe to divide by in any dtype.
_NEARLY_ZERO = torch.finfo(torch.float16).tiny
_STEPS_OF_A_FALL = 100  # by then a loss has lost 30%, and by step 10,000 it has lost 90%
_scalar = 1.0


def let_scalars_fall(steps: int) -> None:
    """As a healthy loss does, so that code which waits for it to improve goes on."""
    global _scalar
    _scalar = (1 + steps / _STEPS_OF_A_FALL) ** -0.5


def values_for(tensor: Tensor, seed: int = 0) -> Tensor:
    """Integers are 0, a float scalar starts at 1, and other floats lie in [0.5, 1.5).

    The same shape gets the same values, so a checkpointed region is recomputed as it first ran.
    """
    if not is_float(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.numel() == 1:
        return torch.full(tensor.shape, _scalar, dtype=tensor.dtype, device="cpu")
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.add_(0.5).to(tensor.dtype)


def likely_reduction(name: str, arguments: Sequence[Any]) -> float:
    if name == "all":  # all finite, all attended
        return True
    if name == "any":  # some weight is not zero, but no flag is raised
        return is_float(arguments[0])
    # Two different long vectors are nearly orthogonal. Calling their product as large as a norm
    # tells a step-size estimator (Prodigy, D-Adaptation) to grow until it overflows.
    return 1.0 if arguments[0].data_ptr() == arguments[1].data_ptr() else _NEARLY_ZERO


def is_weight(tensor: Tensor) -> bool:
    """Unlike random data, it is a parameter, or is drawn while a module is made or initialised."""
    if isinstance(tensor, nn.Parameter):
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        is_initialising = "init" in code.co_name or code.co_name in ("apply", "reset_parameters")
        # Only then, since asking for a frame's variables keeps their values alive.
        if is_initialising and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
    return False
