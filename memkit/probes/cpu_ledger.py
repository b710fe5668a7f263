"""The ledger of the CPU. torch keeps no totals there, but tells its profiler of each allocation."""

import sys
import threading
import warnings
from collections import defaultdict
from typing import Any

import torch

from memkit.compat import profiler
from memkit.probes.ledger import Ledger, Reading

_per_thread = threading.local()


class UncountedThreadWarning(RuntimeWarning):
    """A thread started inside a CPU probe; torch does not report what it allocates."""


class CpuLedger(Ledger):
    """Counts what this thread allocates from the opening of the first window on."""

    def _start(self) -> None:
        if profiler.is_profiling():
            raise RuntimeError(
                "CPU memory is measured through torch's profiler, which is already running; "
                "measure and profile in separate runs"
            )
        profiler.start_recording_cpu_memory()
        torch.empty(1, dtype=torch.uint8, device="cpu")
        if 1 not in profiler.stop_recording_cpu_memory():
            raise RuntimeError("torch reports no CPU allocations here; leave any fake-tensor mode")
        self._live: defaultdict[int, int] = defaultdict(int)
        self._allocated = self._freed = 0
        self._thread_started = False
        self._thread_profile = threading.getprofile()
        threading.setprofile(self._notice_thread)
        profiler.start_recording_cpu_memory()

    def _read(self) -> Reading:
        live, allocated, current = self._live, self._allocated, self._allocated - self._freed
        peak = current
        for change in profiler.stop_recording_cpu_memory():
            if change > 0:
                live[change] += 1
                allocated += change
                current += change
                peak = current if current > peak else peak  # `max` would double the loop's time
            # torch reports the release of some older tensors too, at times with a stale size.
            elif live[-change]:
                live[-change] -= 1
                current += change
        self._allocated, self._freed = allocated, allocated - current
        profiler.start_recording_cpu_memory()
        return Reading(current, allocated, self._freed, peak, None)

    def _stop(self) -> None:
        threading.setprofile(self._thread_profile)
        profiler.stop_recording_cpu_memory()
        if self._thread_started:
            warnings.warn(
                "a thread started while CPU memory was measured; what it allocated is not counted",
                UncountedThreadWarning,
                stacklevel=4,
            )

    def _notice_thread(self, *event: Any) -> None:
        if not threading.current_thread().name.startswith("memkit"):
            self._thread_started = True
        sys.setprofile(self._thread_profile)


def cpu_ledger() -> CpuLedger:
    if not hasattr(_per_thread, "ledger"):
        _per_thread.ledger = CpuLedger()
    ledger: CpuLedger = _per_thread.ledger
    return ledger
