"""Tells what cuDNN's workspaces did to a figure from what the measured code did."""

from __future__ import annotations

from memkit.common.sizes import MIB, format_bytes
from memkit.gate.baseline import Entry
from memkit.gate.policy import DEVICE_PEAKS

_BLOCK_ROUNDING = 2 * MIB  # a block can be larger than what was asked for
FALLBACK_REMARK = (
    "a convolution's workspace no longer fits, and torch took an engine that needs less; a lower "
    "peak is then no improvement"
)


def newly_counted(old: Entry, new: Entry) -> int:
    """The largest workspace that `new` counts, if `old` is from a memkit that counted none."""
    counted_none = old.lower_bound and "cudnn" not in old.versions
    return new.largest_workspace if counted_none else 0


def growth_from_memkit(figure: str, old: Entry, new: Entry, growth: int) -> int:
    """How much of a figure's growth the newly counted workspaces can explain."""
    if not (workspace := newly_counted(old, new)):
        return 0
    if figure == "peak_reserved":  # the allocator may keep a segment for each of their sizes
        return max(growth, 0)
    # One call's workspace is freed before the next.
    return workspace + _BLOCK_ROUNDING if figure in DEVICE_PEAKS else 0


def recount_remark(old: Entry, new: Entry) -> str:
    return (
        "the baseline is a lower bound from an earlier memkit, and library workspaces of up to "
        f"{format_bytes(newly_counted(old, new))} are now counted: memkit, not the code, moved the "
        "figure by up to that much. Smaller regressions can hide in it until --memkit-update"
    )
