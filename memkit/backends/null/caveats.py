"""Collects each thing that the null device could not know, by source line."""

import itertools
import linecache
import re
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable

from memkit.backends.null.runtime import Note
from memkit.common.sizes import format_bytes
from memkit.integrations import libraries
from memkit.probes.attribution.origins import forward_origin
from memkit.probes.callers import TRAINER, authorship, running_site, running_sites, short_path
from memkit.records.caveats import Caveat, CaveatKind

CaveatKey = tuple[CaveatKind, str, str | None, str | None]  # kind, message, source and through

# What these copy to the host goes into a file or an optimizer's update, and decides no size.
_STORING = (
    *("memkit/techniques/transfers.py", "memkit/techniques/offload.py"),
    *(file for library in libraries() for file in library.storing_files),
)
_NEAREST_FRAMES = 12
# By the name of the call; the first match decides. The sizes are worked out in csrc/.
_REASONS = (
    (
        r"cudnnGetRNNTempSpaceSizes",
        "its scratch space depends on the kernel that cuDNN picks; the count and the allowance "
        "span what an H100 took",
    ),
    (
        r"cusolverDnXsyevBatched_bufferSize",
        "it is counted by a formula that an H100 bore out for up to 32 x 32 matrices",
    ),
    (
        r"cufftXtMakePlanMany",
        "the least that an H100 took is counted; the allowance is the worst case in cuFFT's manual",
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


def _is_only_stored() -> bool:
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _NEAREST_FRAMES)
    for file in (frame.f_code.co_filename for frame, _ in frames):
        if file.endswith(_STORING) or authorship(file):
            return file.endswith(_STORING)
    return False


class CaveatLog:
    def __init__(self) -> None:
        self.counts: Counter[CaveatKey] = Counter()
        self.workspace_calls = 0
        self.workspace_allowance: int | None = None
        self.timed_engines = TimedEngines()
        self.made_up_on_host = False  # so any CPU tensor may hold made-up values
        self.made_up_reads = 0
        self.known_reads: Counter[object] = (
            Counter()
        )  # of values that follow from the inputs, by dtype
        self.decided_sizes: deque[int] = deque(maxlen=8)  # of the latest masks and picks made up
        self.on_made_up_read: Callable[[], None] = lambda: None
        self.on_made_up_size: Callable[[], None] = lambda: None
        self.on_length_made_up: Callable[[int], None] = lambda length: None
        self.has_unread_weights = False  # so zeros that are moved to the device may be such
        self.on_download: Callable[[], None] = lambda: None  # of what may be weights
        self.on_stand_in_file: Callable[[], None] = lambda: None
        self.refusal: str | None = None  # why no figure of this run can be trusted

    def add_made_up_read(self) -> None:
        if _is_only_stored():
            self.made_up_reads += 1
            return
        site = running_site()
        self.on_made_up_read()
        if site and re.search(r"\bassert", linecache.getline(site.file, site.number)):
            message = "this assertion was decided by a made-up value, so it has checked nothing"
            return self.add(CaveatKind.UNCHECKED_ASSERTION, message)
        message = (
            "read a value that only a GPU can compute, and got a made-up one; this matters only "
            "if what is allocated depends on it"
        )
        self.add(CaveatKind.MADE_UP_VALUE, message)

    def add_made_up_shape(self) -> None:
        self.add(
            CaveatKind.MADE_UP_SHAPE,
            "a tensor's size depends on values that only a GPU can compute",
        )

    def add_note(self, note: Note, call: str, counted: int, possible: int) -> None:
        if note is Note.WORKSPACE:
            self.workspace_calls += 1
            self.allow_workspace(possible - counted)
            self.add(CaveatKind.WORKSPACE, describe_workspace(call))
        elif note is Note.TIMED_ENGINE:
            self.timed_engines.add(counted, possible)
        elif note is Note.MADE_UP_SHAPE:
            self.add_made_up_shape()
        elif note is Note.STAND_IN_FILE:
            self.on_stand_in_file()
        elif note is Note.STATIC_RUNTIME:
            self.refusal = (
                f"{short_path(call)} has its own copy of the CUDA runtime and no table of symbols, "
                "so the null device cannot run it; build it with `nvcc -cudart shared`, or do not "
                "strip it"
            )
        elif note is Note.NATIVE_READ:
            message = "native code read a device value that is not known; a size may depend on it"
            self.add(CaveatKind.MADE_UP_VALUE, message)
        else:
            self.add(CaveatKind.UNKNOWN_CALL, f"the null device does not implement {call}")

    def allow_workspace(self, operand_bytes: int) -> None:
        """A workspace mostly holds one call's operands, in another layout or precision."""
        self.workspace_allowance = max(self.workspace_allowance or 0, operand_bytes)

    def caveats(self) -> list[Caveat]:
        """Backward has forward lines only while attribution runs; its other steps add nothing."""
        counts = dict(self.counts)
        placed = {message for _, message, source, _ in counts if source}
        return [
            Caveat(kind, message, source, count, through)
            for (kind, message, source, through), count in counts.items()
            if source or message not in placed
        ]

    def add(self, kind: CaveatKind, message: str) -> None:
        if kind in (
            CaveatKind.MADE_UP_VALUE,
            CaveatKind.MADE_UP_SHAPE,
            CaveatKind.UNCHECKED_ASSERTION,
        ):
            self.made_up_reads += 1
        site, innermost = running_sites()
        if (
            site is None or authorship(site.file) < TRAINER
        ):  # autograd's thread has no user's frames
            forward = forward_origin().site
            if forward and (site is None or authorship(forward.file) >= TRAINER):
                site = forward
        through = str(innermost) if innermost not in (None, site) else None
        self.counts[kind, message, str(site) if site else None, through] += 1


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
