"""A baseline's history as tables."""

from memkit.common.words import printable
from memkit.gate.baseline import Entry
from memkit.gate.comparison import Change
from memkit.gate.history import History, Point, Series
from memkit.gate.likeness import differences, why_unlike
from memkit.gate.policy import ALWAYS_GATED
from memkit.report.comparison import change_text, signed
from memkit.report.measurement import size_text
from memkit.report.terminal import ABSENT, render_table, wrap

_HEADER = ("commit", "date", "peak", "change", "subject")


def render_history(history: History) -> str:
    parts = [_table(series) for series in history.series]
    if history.notes:
        parts.append(wrap("\n".join(map(printable, history.notes))))
    return "\n\n".join(parts)


def series_title(series: Series) -> str:
    return printable(f"{series.name} ({series.device})")


def point_text(point: Point) -> str:
    if point.entry is None:
        return "removed"
    if point.entry.status == "oom":
        return "OOM" if point.size is None else f"OOM ({size_text(point.size)})"
    return (">=" if point.entry.lower_bound else "") + size_text(point.size)


def _table(series: Series) -> str:
    rows = []
    for before, point in zip((None, *series.points), series.points, strict=False):
        change, subject = ABSENT, point.commit.subject
        if before and before.size is not None and point.size is not None:
            change = change_text(Change("peak", before.size, point.size, 0))
        if before and before.entry and point.entry and (also := _also(before.entry, point.entry)):
            subject += f" [{'; '.join(also)}]"
        rows.append([point.commit.id, point.commit.date, point_text(point), change, subject])
    return render_table(series_title(series), _HEADER, rows, left=(0, 1, 4))


def _also(old: Entry, new: Entry) -> list[str]:
    """What changed besides the peak."""
    notes = why_unlike(old, new)
    peak_change = new.sizes.get("peak_allocated", 0) - old.sizes.get("peak_allocated", 0)
    for figure in ALWAYS_GATED:
        if figure in old.sizes and figure in new.sizes:
            change = new.sizes[figure] - old.sizes[figure]
            if change not in (0, peak_change):
                notes.append(f"{figure} {signed(change)}")
    return notes + differences(old.versions, new.versions, old.versions.keys() & new.versions)
