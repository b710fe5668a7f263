"""torch's operators: their list, their schemas, and calling one from inside a kernel."""

from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Operator: TypeAlias = torch._ops.OpOverload
Mode = TorchDispatchMode

# Context managers. They are the classes themselves, since a wrapper would slow every operator.
without_torch_function = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowAutograd
without_autocast = torch._C._DisableAutocast


def aten_operator_names() -> Iterator[str]:
    """Sorted, and as in "aten::add.Tensor"."""
    names = sorted(torch._C._dispatch_get_all_op_names())
    return (name for name in names if name.startswith("aten::"))


def has_cuda_kernel(name: str) -> bool:
    """False for an operator that is composed of others."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")


def has_cpu_kernel(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")


def has_device_kernel(name: str) -> bool:
    return has_cuda_kernel(name) or has_cpu_kernel(name)


def find_schema(name: str, overload: str) -> torch.FunctionSchema:
    return torch._C._get_schema(name, overload)


def schema_of(operator: Operator) -> torch.FunctionSchema:
    return operator._schema


def takes_numbers_for_tensors(name: str) -> bool:
    """True for `add` and the like, which Python may call with a number in a tensor's place."""
    return torch._C._should_allow_numbers_as_tensors(name)


def unregister(library: torch.library.Library) -> None:
    """Takes back all kernels that were registered through the library."""
    library._destroy()
