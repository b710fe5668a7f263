"""A progress bar with the time left, for long work in a terminal."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from memkit.common.sizes import format_bytes
from memkit.worker.protocol import Result

_QUIET_SECONDS = 2  # short work shows none
_BAR_WIDTH = 24
# The bar stands on the line beneath the cursor, which leaves a line alone that pytest is filling.
_TO_THE_LINE_BENEATH = "\x1bD\x1b[A\x1b7\x1b[B\r"  # scroll if at the bottom, and save the cursor
_BACK = "\x1b[K\r\x1b8"
_ERASE = "\x1b[J"


class StatusLine:
    """`describe` gets the seconds so far, and gives the line's text, if there is any yet."""

    def __init__(self, describe: Callable[[int], str | None]) -> None:
        self._describe = describe
        self._start = time.monotonic()
        self._drawn: str | None = None

    @contextmanager
    def shown(self) -> Iterator[Callable[[], None]]:
        """Gives the function that draws it, and erases it at the end. Print nothing in between."""
        try:
            yield self._draw
        finally:
            if self._drawn is not None:
                print(self._erasing(), end="", file=sys.stderr, flush=True)
                self._drawn = None

    def _draw(self) -> None:
        elapsed = int(time.monotonic() - self._start)
        if elapsed >= _QUIET_SECONDS and _is_a_terminal() and (text := self._describe(elapsed)):
            line = text[: shutil.get_terminal_size().columns - 1]
            if line != self._drawn:
                print(self._drawing(line), end="", file=sys.stderr, flush=True)
                self._drawn = line

    def _drawing(self, line: str) -> str:
        return _TO_THE_LINE_BENEATH + line + _BACK

    def _erasing(self) -> str:
        return _ERASE


class BottomLine(StatusLine):
    """For a terminal that a command prints to meanwhile. Only the rows above it scroll."""

    def _drawing(self, line: str) -> str:
        rows = os.get_terminal_size(sys.stderr.fileno()).lines
        make_room = "\x1bD\x1b[A" if self._drawn is None else ""
        return f"{make_room}\x1b7\x1b[1;{rows - 1}r\x1b[{rows};1H{line}\x1b[K\x1b8" if rows else ""

    def _erasing(self) -> str:
        return "\x1b7\x1b[r\x1b8" + _ERASE


class ProgressBar(StatusLine):
    """`count_done` says how many of the `total` pieces of work are done by now."""

    def __init__(self, total: int, count_done: Callable[[], int]) -> None:
        # A single piece gives nothing to tell the time left from.
        super().__init__(lambda s: progress_text(count_done(), total, s) if total > 1 else None)


def job_text(so_far: Result | None) -> str | None:
    """How far a command's job has come."""
    if so_far is None or so_far.memory is None or (done := so_far.coverage) is None:
        return None
    total = f" of {done.total_steps:,}" if done.total_steps else ""
    text = f"memkit: step {done.steps:,}{total}, peak {format_bytes(so_far.memory.peak_allocated)}"
    seconds = so_far.lifetime[1] - so_far.lifetime[0]
    if not (done.total_steps and 0 < done.steps <= done.total_steps):
        return f"{text}, {_clock(seconds)} so far"
    return f"{text}, about {_clock(seconds * (done.total_steps - done.steps) / done.steps)} left"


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
