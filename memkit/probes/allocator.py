"""The peak and the net change of allocated memory over a block of code."""

from dataclasses import dataclass
from typing import Self

import torch

from memkit.common.errors import BackendUnavailableError
from memkit.probes.cpu_ledger import cpu_ledger
from memkit.probes.cuda_ledger import cuda_ledger
from memkit.probes.ledger import Ledger, Window


@dataclass(frozen=True)
class Delta:
    """Bytes relative to entry: the net change, the highest rise, and all that came and went."""

    current: int
    peak: int
    allocated: int
    freed: int


def ledger_for(device: torch.device) -> Ledger:
    if device.type == "cpu":
        return cpu_ledger()
    if device.type != "cuda":
        raise ValueError(f"memory can be measured on 'cuda' and 'cpu' devices, not {device.type!r}")
    if not torch.cuda.is_available():
        raise BackendUnavailableError(
            "this process has no CUDA device; memkit.measure(workload) runs CUDA code without one"
        )
    return cuda_ledger(torch.cuda.current_device() if device.index is None else device.index)


class AllocatorProbe:
    """Watches torch's allocator on one device (by default CUDA's if there is one). Probes nest.

    On CUDA the constructor runs one tiny matrix product, so that cuBLAS's one-off workspace is not
    charged to the block. On the CPU, totals count from the entry of the outermost probe.
    """

    def __init__(self, device: torch.device | str | int | None = None) -> None:
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(device)
        self._ledger = ledger_for(self.device)
        self._window: Window | None = None
        self._is_open = False
        if self.device.type == "cuda":
            square = torch.zeros(8, 8, device=self.device)
            torch.nn.functional.linear(square, square, square[0])

    def __enter__(self) -> Self:
        if self._is_open:
            raise RuntimeError("this AllocatorProbe is already open; nest a second one instead")
        self._ledger = ledger_for(self.device)
        self._window = self._ledger.open()
        self._is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._window is not None
        self._is_open = False
        self._ledger.close(self._window)

    @property
    def peak_allocated(self) -> int:
        return self._so_far().peak_allocated

    @property
    def peak_reserved(self) -> int | None:
        """None on the CPU, where torch keeps no cache."""
        return self._so_far().peak_reserved

    @property
    def delta(self) -> Delta:
        window = self._so_far()
        first, last = window.first, window.last
        return Delta(
            current=last.current - first.current,
            peak=window.peak_allocated - first.current,
            allocated=last.allocated - first.allocated,
            freed=last.freed - first.freed,
        )

    def _so_far(self) -> Window:
        if self._window is None:
            raise RuntimeError("nothing was measured yet; use `with AllocatorProbe(...) as probe:`")
        if self._is_open:
            self._ledger.update()
        return self._window
