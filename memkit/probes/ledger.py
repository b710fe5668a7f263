"""Shares one device's allocation counters between any number of overlapping observers.

A device has one peak counter. So whenever an observer starts or boundaries, the counter is read,
credited to every open window and started afresh.
"""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """Totals now, and the peaks since the previous reading."""

    current: int
    allocated: int
    freed: int
    peak_allocated: int
    peak_reserved: int | None
    events: int = 0  # allocations and frees so far, where the allocator counts them
    # Of CUDA's allocator alone:
    requested: int = 0  # without its padding
    peak_requested: int = 0
    blocks: int = 0
    retries: int = 0  # for each, it has emptied its cache
    resets: int = 0  # of the peaks, by the workload


@dataclass(eq=False)
class Window:
    """What happened between two readings."""

    first: Reading
    last: Reading
    peak_allocated: int = 0
    peak_reserved: int | None = None
    peak_requested: int = 0

    def extend(self, reading: Reading) -> None:
        self.last = reading
        self.peak_allocated = max(self.peak_allocated, reading.peak_allocated)
        self.peak_requested = max(self.peak_requested, reading.peak_requested)
        if reading.peak_reserved is not None:
            self.peak_reserved = max(self.peak_reserved or 0, reading.peak_reserved)


class Ledger(ABC):
    def __init__(self) -> None:
        self._windows: list[Window] = []
        self._lock = threading.RLock()

    @abstractmethod
    def _read(self) -> Reading:
        """Reads the counters and restarts their peaks."""

    def _start(self) -> None:  # noqa: B027
        """Called before the first window opens."""

    def _stop(self) -> None:  # noqa: B027
        """Called after the last window closes."""

    def update(self) -> Reading:
        with self._lock:
            reading = self._read()
            for window in self._windows:
                window.extend(reading)
            return reading

    def open(self) -> Window:
        with self._lock:
            if not self._windows:
                self._start()
            reading = self.update()
            self._windows.append(Window(reading, reading))
            return self._windows[-1]

    def close(self, window: Window) -> None:
        with self._lock:
            try:
                self.update()
            finally:
                self._windows.remove(window)
                if not self._windows:
                    self._stop()

    def reopen(self, window: Window) -> Window:
        """Closes the window and opens the next, with one reading for both."""
        with self._lock:
            reading = self.update()
            self._windows.remove(window)
            self._windows.append(Window(reading, reading))
            return self._windows[-1]
