"""How torch starts CUDA."""

import re
from collections.abc import Callable

import torch


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Calls back before the first allocation, or now if CUDA has started already."""
    torch.cuda._lazy_call(callback)


def started_cards() -> int:
    """As many as there were when torch first asked. `device_count` may have found more since."""
    return torch._C._cuda_getDeviceCount()


def was_started_before_fork() -> bool:
    """True in a fork of a process that has used CUDA. Such a fork cannot use it."""
    return bool(torch.cuda._is_in_bad_fork())


def load_cudnn() -> None:
    """The first attention would, to ask for its version. It does not start CUDA."""
    torch._C._cudnn.getVersionInt()


def built_architectures() -> list[int]:
    """Those that this torch has kernels for, as in 86. `get_arch_list` would start CUDA."""
    flags = torch._C._cuda_getArchFlags() or ""
    return [int(number) for number in re.findall(r"sm_(\d+)", flags)]
