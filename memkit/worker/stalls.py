"""Tells a loop that waits on a made-up value, and so never ends, from one that only takes long."""

import ast
import linecache
import time
from collections.abc import Callable
from contextlib import suppress

from memkit.backends.null.device import NullDevice
from memkit.common.words import say
from memkit.records.caveats import Caveat

# How long a script may go on reading one such value, with no pause and no step.
LONGEST_STALL = 300
_CHECKS = 30
# A loop that waits reads its value far more often than steps and logging do.
_READS_OF_A_WAITING_LOOP = 1000


def waiting_loop(device: NullDevice, seconds: float) -> str | None:
    """Names the line that seems to have waited on a made-up value for that long, if one has."""
    read = device.most_read_value()
    if read is None or read.count < min(_READS_OF_A_WAITING_LOOP, max(3, seconds / 2)):
        return None
    return (
        f"the likely cause is a loop that waits on a value: {read.place} read it "
        f"{read.count:,} times, and it is made up, so it never changes; bound that loop by a count"
    )


def wait_for_a_stall(device: NullDevice, steps: Callable[[], int]) -> None:
    """Returns only for a `while` that asks one. Any other loop may be bounded by a count."""
    checks, before, steps_before = 0, None, 0
    while True:
        time.sleep(LONGEST_STALL / _CHECKS)
        read = device.most_read_value()
        is_reading = read is not None and read != before and steps() == steps_before
        checks, before, steps_before = checks + 1 if is_reading else 0, read, steps()
        if read is None or not (cause := waiting_loop(device, LONGEST_STALL)):
            continue
        if checks >= _CHECKS and is_condition_of_a_loop(read):
            return
        if checks == _CHECKS:
            say(f"if this never ends, {cause}")


def is_condition_of_a_loop(read: Caveat) -> bool:
    file, _, number = (read.through or read.source or "").rpartition(":")
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            test = node.test if isinstance(node, ast.While) else None
            if test and test.lineno <= int(number) <= (test.end_lineno or test.lineno):
                return True
    return False
