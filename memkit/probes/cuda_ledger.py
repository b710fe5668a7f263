"""The ledger of a CUDA device, read from torch's caching allocator."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from memkit.common.errors import UnsupportedError
from memkit.compat import allocator, patches
from memkit.probes.ledger import Ledger, Reading

_BYTE_COUNTERS = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")


class CudaLedger(Ledger):
    """Restarts torch's peak counters without anyone else noticing.

    Other code keeps seeing the peaks that it would have seen, and when it resets them itself, open
    windows are credited first.
    """

    def __init__(self, index: int) -> None:
        super().__init__()
        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
            raise UnsupportedError(
                "torch counts nothing under PYTORCH_NO_CUDA_MEMORY_CACHING; unset it"
            )
        if (chosen := torch.cuda.get_allocator_backend()) != "native":
            raise UnsupportedError(
                f"memkit reads torch's native allocator, not {chosen}; "
                "remove `backend:` from PYTORCH_CUDA_ALLOC_CONF"
            )
        torch.cuda.init()
        self._index = index
        self._erased: dict[tuple[str, str], int] = {}  # the peaks that our resets took away
        self._resets = 0
        patches.READ_STATISTICS.apply(self._read_for_others)
        patches.RESET_PEAKS.apply(self._reset_for_others)

    def _read(self) -> Reading:
        stats = allocator.read_statistics(self._index)
        allocator.reset_peaks(self._index)
        for counter in _BYTE_COUNTERS:
            for pool, values in stats[counter].items():
                self._erased[counter, pool] = max(
                    self._erased.get((counter, pool), 0), values["peak"]
                )
        totals = stats["allocated_bytes"]["all"]
        return Reading(
            current=totals["current"],
            allocated=totals["allocated"],
            freed=totals["freed"],
            peak_allocated=totals["peak"],
            peak_reserved=stats["reserved_bytes"]["all"]["peak"],
            events=stats["allocation"]["all"]["allocated"] + stats["allocation"]["all"]["freed"],
            requested=stats["requested_bytes"]["all"]["current"],
            peak_requested=stats["requested_bytes"]["all"]["peak"],
            blocks=stats["allocation"]["all"]["current"],
            retries=stats["num_alloc_retries"],
            resets=self._resets,
        )

    def _read_for_others(self, read: Callable[[int], Any], index: int) -> Any:
        stats = read(index)
        if index == self._index:
            for (counter, pool), peak in list(self._erased.items()):
                stats[counter][pool]["peak"] = max(stats[counter][pool]["peak"], peak)
        return stats

    def _reset_for_others(self, reset: Callable[[int], None], index: int) -> None:
        if index == self._index:
            self.update()
            self._erased.clear()
            self._resets += 1
        reset(index)


@functools.cache
def cuda_ledger(index: int) -> CudaLedger:
    return CudaLedger(index)
