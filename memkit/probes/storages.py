"""The memory behind a tensor, whatever it is wrapped in."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from memkit.compat.tensors import coo_parts, storage_identity
from memkit.integrations import libraries

_COMPRESSED_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_ATTACHED = [name for library in libraries() for name in library.attached_tensors]


def tensors_in(value: Any, _seen: set[int] | None = None) -> Iterator[Tensor]:
    """The tensors in nested containers and in the attributes of plain objects."""
    seen = set() if _seen is None else _seen
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not callable(value):
        seen.add(id(value))
        if isinstance(value, dict):
            members: Iterable[Any] = value.values()
        elif isinstance(value, Iterable) and type(value).__module__ in ("builtins", "collections"):
            members = () if isinstance(value, str | bytes | Iterator) else value
        elif isinstance(value, tuple | list):
            members = value
        else:
            members = (
                () if isinstance(value, type(torch)) else getattr(value, "__dict__", {}).values()
            )
        for member in members:
            if type(member) is Tensor:  # as in most of an optimizer's state
                yield member
            else:
                yield from tensors_in(member, seen)


def plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """The dense tensors that hold this one's data: itself, or its codes, scales or indices."""
    parts: Iterable[Tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        parts = [part for part in inner if isinstance(part, Tensor)]  # DTensor lists its mesh too
    elif tensor.layout is torch.sparse_coo:
        parts = coo_parts(tensor.detach())
    elif tensor.layout in _COMPRESSED_PARTS:
        parts = [getattr(tensor.detach(), name)() for name in _COMPRESSED_PARTS[tensor.layout]]
    elif _is_wrapper(tensor):
        parts = tensors_in(vars(tensor))
    else:
        yield tensor
        parts = tensors_in([getattr(tensor, name, None) for name in _ATTACHED])
    for part in parts:
        yield from plain_tensors(part)


def _is_wrapper(tensor: Tensor) -> bool:
    """True for a subclass that has no memory of its own."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    try:
        return tensor.data_ptr() == 0
    except RuntimeError:
        return True


def storage_key(tensor: Tensor) -> tuple[torch.device, int]:
    """Equal for tensors that share memory. A meta storage has no address, only an identity."""
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr() or storage_identity(storage)


def storage_bytes(plain: Iterable[Tensor]) -> int:
    """The whole size of each distinct storage, however little of it a view shows."""
    sizes: dict[tuple[torch.device, int], int] = {}
    for tensor in plain:
        key = storage_key(tensor)
        sizes[key] = max(sizes.get(key, 0), tensor.untyped_storage().nbytes())
    return sum(sizes.values())


def span(tensor: Tensor) -> int:
    """How many elements lie from the first of a view to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
