"""A tensor's memory, below what torch shows of it."""

from typing import Any

import torch
from torch import Tensor

# `data_ptr` would give a copy-on-write tensor memory of its own. Older releases have nothing else.
address_of = getattr(torch._C.TensorBase, "const_data_ptr", torch._C.TensorBase.data_ptr)


def storage_identity(storage: torch.UntypedStorage) -> int:
    """The same for every Python object of one storage, also if it has no address."""
    return storage._cdata


def negated_view(tensor: Tensor) -> Tensor:
    """The same memory, read as its negative, as the imaginary part of a conjugate is."""
    return torch._neg_view(tensor)


def coo_parts(tensor: Tensor) -> list[Tensor]:
    """Indices and values. The public methods refuse a tensor that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def nested_leaves(container: Any) -> list[Any]:
    """What lists, dicts and the containers that libraries have registered with torch hold."""
    return torch.utils._pytree.tree_leaves(container)


def pytree_logger_name() -> str:
    return torch.utils._pytree.__name__


def is_a_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def users_of_tensor(tensor: Tensor) -> int:
    """It rises when autograd saves an input."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def users_of_storage(tensor: Tensor) -> int:
    """How many tensors have its storage, those that autograd has saved among them."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1
