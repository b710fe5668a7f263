"""What is not known of the workspaces of NVIDIA's libraries: how much, and what that rests on."""

from __future__ import annotations

import re

from memkit.common.sizes import format_bytes
from memkit.records.caveats import Caveat, CaveatKind

# By the name of the call; the first match decides. The sizes are worked out in csrc/.
_REASONS = (
    (
        r"cudnnGetRNNTempSpaceSizes",
        "what it keeps for backward is counted by a formula fitted to two reports of 2017, and "
        "its scratch space as 0; the allowance is as much again, or the size of the call's "
        "tensors if that is more, and is not a bound",
    ),
    (
        r"cusolverDnXsyevBatched_bufferSize",
        "it is counted as 70,000 elements a matrix and allowed 120,000; both ends are fitted to "
        "one report each, for 3 x 3 and 54 x 54 matrices",
    ),
    (
        r"cufftXtMakePlanMany",
        "it is counted as 0; the allowance is the worst case in cuFFT's manual",
    ),
    (
        r"cusparse\w+",
        "it is counted as 0; the allowance is one copy of the sparse operands, which is not a "
        "bound",
    ),
    (
        r"\w+",
        "it is counted as 0; the allowance is the size of the call's tensors, and not a bound",
    ),
)


def describe_workspace(call: str) -> str:
    reason = next(reason for pattern, reason in _REASONS if re.fullmatch(pattern, call))
    return f"the workspace of {call} is not known, so the peak is a lower bound: {reason}"


class TimedEngines:
    """How far the engines that `cudnn.benchmark` has timed are from those that are counted."""

    def __init__(self) -> None:
        self._most_below = self._most_above = 0

    def add(self, counted: int, candidate: int) -> None:
        self._most_below = max(self._most_below, counted - candidate)
        self._most_above = max(self._most_above, candidate - counted)

    def caveats(self) -> list[Caveat]:
        if not (self._most_below or self._most_above):
            return []
        message = (
            "with cudnn.benchmark, timing picks each convolution's engine. The trials are counted, "
            "and then cuDNN's first choice; over all candidates, the peak of a later step ranges "
            f"from {format_bytes(self._most_below)} less to {format_bytes(self._most_above)} more"
        )
        return [Caveat(CaveatKind.CUDNN_BENCHMARK, message)]
