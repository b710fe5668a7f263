"""Reads and writes the values of device tensors, which on the null device are host memory."""

import ctypes

import torch
from torch import Tensor

from memkit.backends.null.runtime import Runtime
from memkit.common.sizes import MOST_FLOATS, MOST_INTEGERS
from memkit.compat.tensors import address_of, negated_view
from memkit.probes.storages import span

# Whether a tensor's bytes are what a GPU's would be. MADE_UP ones derive from unknown data.
# Keep in step with `enum certainty` in csrc/null.h.
UNKNOWN, MADE_UP, EXACT = 0, 1, 2

CODES = (torch.uint8, torch.int8)  # quantized weights and pixels, which count as floats


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_small(tensor: Tensor) -> bool:
    numeric = is_float(tensor) or tensor.dtype in CODES
    return tensor.numel() <= (MOST_FLOATS if numeric else MOST_INTEGERS)


def extent(tensor: Tensor) -> tuple[int, int]:
    """Address and length in bytes. The address is 0 for a tensor that has no plain memory."""
    try:
        if tensor.is_contiguous():
            return address_of(tensor), tensor.nbytes
        return address_of(tensor), span(tensor) * tensor.itemsize
    except RuntimeError:  # sparse
        return 0, 1


def _on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the very bytes of a device tensor."""
    address, size = extent(tensor)
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=tensor.dtype)
    view = flat.as_strided(tensor.shape, tensor.stride())
    # torch conjugates and negates lazily, by a flag on the tensor.
    view = view.conj() if tensor.is_conj() else view
    return negated_view(view) if tensor.is_neg() else view


def has_gaps(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != expected:
            return True
        expected *= size
    return False


class ValueStore:
    def __init__(self, runtime: Runtime) -> None:
        self._certainty, self._set_certainty = runtime.certainty, runtime.set_certainty
        self._has_room = runtime.has_room

    def certainty(self, tensor: Tensor) -> int:
        if tensor.numel() > MOST_INTEGERS:
            return UNKNOWN
        return self._certainty(*extent(tensor)) if tensor.is_cuda else EXACT

    def read(self, tensor: Tensor) -> Tensor:
        """The value of a tensor that is not UNKNOWN. It is a copy, for a device tensor."""
        if not tensor.is_cuda:
            return tensor
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return _on_host(tensor).clone()

    def can_hold(self, tensor: Tensor) -> bool:
        address, size = extent(tensor)
        if not (address and tensor.is_cuda and is_small(tensor)):
            return False
        # Certainty is kept by range, so a view with gaps can only update a range that is known.
        if has_gaps(tensor):
            return self._certainty(address, size) != UNKNOWN
        return bool(self._has_room(size))

    def write(self, tensor: Tensor, value: Tensor, certainty: int) -> None:
        if not self.can_hold(tensor):
            return self.forget(tensor)
        address, size = extent(tensor)
        if has_gaps(tensor):
            certainty = min(certainty, self._certainty(address, size))
        _on_host(tensor).copy_(value)
        self._set_certainty(address, size, certainty)

    def mark_as_made_up(self, tensor: Tensor) -> None:
        if tensor.is_cuda and self.certainty(tensor) == EXACT:
            self._set_certainty(*extent(tensor), MADE_UP)
        elif tensor.is_cuda and self.certainty(tensor) == UNKNOWN:
            self.forget(tensor)  # with its recipe

    def forget(self, tensor: Tensor) -> None:
        self._set_certainty(*extent(tensor), UNKNOWN)
