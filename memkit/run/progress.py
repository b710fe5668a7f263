"""A progress bar with the time left, for long work in a terminal."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2  # short work shows none
_BAR_WIDTH = 24
# The bar stands on the line beneath the cursor, which leaves a line alone that pytest is filling.
_TO_THE_LINE_BENEATH = "\x1bD\x1b[A\x1b7\x1b[B\r"  # scroll if at the bottom, and save the cursor
_BACK = "\x1b[K\r\x1b8"
_ERASE = "\x1b[J"


class ProgressBar:
    """`count_done` says how many of the `total` pieces of work are done by now."""

    def __init__(self, total: int, count_done: Callable[[], int]) -> None:
        self._total, self._count_done = total, count_done
        self._start = time.monotonic()
        self._drawn: str | None = None

    @contextmanager
    def shown(self) -> Iterator[Callable[[], None]]:
        """Gives the function that draws it, and erases it at the end. Print nothing in between."""
        try:
            yield self._draw
        finally:
            if self._drawn is not None:
                print(_ERASE, end="", file=sys.stderr, flush=True)
                self._drawn = None

    def _draw(self) -> None:
        elapsed = int(time.monotonic() - self._start)
        # A single piece gives nothing to tell the time left from.
        if self._total > 1 and elapsed >= _QUIET_SECONDS and _is_a_terminal():
            text = progress_text(self._count_done(), self._total, elapsed)
            line = text[: shutil.get_terminal_size().columns - 1]
            if line != self._drawn:
                print(_TO_THE_LINE_BENEATH + line + _BACK, end="", file=sys.stderr, flush=True)
                self._drawn = line


def progress_text(done: int, total: int, elapsed: float) -> str:
    total = max(total, done + 1)  # something is still being waited for
    filled = _BAR_WIDTH * done // total
    text = f"memkit [{'#' * filled:.<{_BAR_WIDTH}}] {done}/{total}, {_clock(elapsed)} so far"
    if not done:
        return text
    return f"{text}, about {_clock(elapsed * (total - done) / done)} left"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}"


def _is_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
