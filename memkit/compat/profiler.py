"""The profiler's legacy interface, which unlike Kineto prints nothing and leaves CUDA alone."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_observers = threading.Event()
_stop_natively: Any = None


def read_events_with(extension: ctypes.PyDLL) -> None:
    """It has backends/csrc/cpu_events.cpp, which is several times as fast."""
    global _stop_natively
    _stop_natively = extension.memkit_stop_recording_cpu_memory
    _stop_natively.restype = ctypes.POINTER(ctypes.c_int64)


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def start_recording_cpu_memory() -> None:
    # The switches are for input shapes, memory, stacks, FLOPs and module names.
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch._C._autograd._enable_profiler_legacy(config)
    # It would record every operator too, which is most of its cost. Allocations come another way.
    torch._C._autograd._enable_record_function(_observers.is_set())


@contextmanager
def operators_observed() -> Iterator[None]:
    """The switch that keeps operators from the profiler keeps them from every other observer."""
    _observers.set()
    torch._C._autograd._enable_record_function(True)
    try:
        yield
    finally:
        _observers.clear()


def stop_recording_cpu_memory() -> list[int]:
    """Bytes allocated (positive) and freed (negative) since the start, in order."""
    torch._C._autograd._enable_record_function(True)
    count = ctypes.c_size_t()
    # It gives nothing if torch has raised, which the call below then does again.
    if _stop_natively and (changes := _stop_natively(ctypes.byref(count))):
        return list(changes[: count.value])
    threads: Any = torch._C._autograd._disable_profiler_legacy()  # its type stubs are out of date
    events = [event for thread in threads for event in thread]
    if len(threads) > 1:
        events.sort(key=lambda event: event.start_us())
    return [change for event in events if (change := event.cpu_memory_usage())]
