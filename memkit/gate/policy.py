"""Which figures are gated, and by how much they may grow."""

import re
from dataclasses import dataclass
from fractions import Fraction

from memkit.common.sizes import KIB, format_bytes, parse_bytes
from memkit.records.measurement import RARE_PHASES
from memkit.records.results_file import FLOPS, TRANSFERS

DEFAULT_TOLERANCE = "1%,2MiB"
LEAK = "leak_per_step"
ALWAYS_GATED = (
    *("peak_allocated", "steady_peak_allocated"),
    *("peak_managed", "workspace_allowance", LEAK),  # memory that those peaks do not show
)
# A leak adds up over thousands of steps, so it cannot have the megabytes that a peak is allowed.
_MOST_NEW_LEAK = KIB
_PHASES = ("setup", "forward", "backward", "optimizer", *RARE_PHASES)
ON_REQUEST = {
    "phases": tuple(f"{phase}_peak" for phase in _PHASES),
    **{phase: (f"{phase}_peak",) for phase in _PHASES},
    "reserved": ("peak_reserved",),
    "host": ("peak_rss", "peak_pinned", "peak_host_tensors"),
    "flops": (FLOPS,),
    "transfers": (TRANSFERS,),
}
WORK = (FLOPS, TRANSFERS)
_A_TIME = re.compile(r"time|second|estimate|speed")


@dataclass(frozen=True)
class Policy:
    """A figure may grow by the larger of the relative and the absolute tolerance."""

    relative: Fraction
    absolute: int
    figures: tuple[str, ...] = ALWAYS_GATED

    def allowance(self, figure: str, old: int) -> int:
        if figure == FLOPS:  # the absolute tolerance is in bytes
            return int(self.relative * old)
        absolute = min(self.absolute, _MOST_NEW_LEAK) if figure == LEAK else self.absolute
        return max(int(self.relative * old), absolute)

    def __str__(self) -> str:
        percent, size = f"{float(100 * self.relative):g}%", format_bytes(self.absolute)
        if self.relative and self.absolute:
            return f"{percent} and at least {size}"
        return size if self.absolute else percent


def parse_policy(tolerance: str | None = None, gated: str | None = None) -> Policy:
    """`tolerance` is like "1%", "8MiB", "1%,8MiB" or "0". `gated` is like "phases,reserved"."""
    names = [name for name in re.split(r"[,\s]+", (gated or "").lower()) if name]
    if unknown := [name for name in names if name not in ON_REQUEST]:
        if _A_TIME.search(unknown[0]):
            raise ValueError(
                f"cannot gate {unknown[0]!r}: without a GPU, time is only a rough estimate; gate "
                "'flops,transfers', which are counted exactly"
            )
        raise ValueError(f"cannot gate {unknown[0]!r}; choose from {', '.join(ON_REQUEST)}")
    figures = [*ALWAYS_GATED, *(figure for name in names for figure in ON_REQUEST[name])]
    relative, absolute = _parse_tolerance(DEFAULT_TOLERANCE if tolerance is None else tolerance)
    return Policy(relative, absolute, tuple(dict.fromkeys(figures)))


def _parse_tolerance(text: str) -> tuple[Fraction, int]:
    parts = [part.strip() for part in re.split(r"[,+]", text)]
    if parts == ["0"]:
        return Fraction(0), 0
    percents = [part for part in parts if re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", part)]
    sizes = [part for part in parts if part[-1:].isalpha()]
    if len(percents) > 1 or len(sizes) > 1 or len(percents + sizes) < len(parts):
        raise ValueError(
            f"{text!r} is not a tolerance; write a percentage, a size with its unit, or both, "
            "as in '1%', '0.5%,8MiB' or '0'"
        )
    relative = Fraction(percents[0].rstrip("% ")) / 100 if percents else Fraction(0)
    return relative, parse_bytes(sizes[0]) if sizes else 0
