"""A baseline's history as a picture: a panel for each entry, since their sizes differ widely."""

import math
import textwrap

from memkit.common.errors import missing_package
from memkit.gate.history import History, Series
from memkit.report import palette
from memkit.report.history import point_text, series_title
from memkit.report.timeline import unit_for

with missing_package("matplotlib", needed_by="a plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS, _MOST_TICKS, _MOST_LABELS, _TITLE_WIDTH = 12, 10, 8, 110


def plot_history(history: History, title: str) -> Figure:
    shown = sorted(history.series, key=_movement, reverse=True)[:_MOST_PANELS]
    if len(shown) < len(history.series):
        title += f": the {len(shown)} of {len(history.series):,} entries that changed most"
    figure = Figure(figsize=(9.5, 1.1 + 1.8 * len(shown)), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for axes, series in zip(panels, shown, strict=True):
        _draw(axes, series, history)
    count = len(history.commits)
    ticks = range(count - 1, -1, -math.ceil(count / _MOST_TICKS))
    labels = [f"{history.commits[i].id}\n{history.commits[i].date}" for i in ticks]
    panels[-1].set_xticks(ticks, labels, fontsize=8)
    panels[-1].set(xlim=(-0.5, count - 0.5), xlabel="the commits that changed the baseline")
    return figure


def _movement(series: Series) -> float:
    sizes = [point.size for point in series.points if point.size]
    return max(sizes) / min(sizes) if sizes else 0


def _draw(axes: Axes, series: Series, history: History) -> None:
    largest = max(point.size or 1 for point in series.points)
    unit, unit_name = unit_for(largest)
    xs = [history.commits.index(point.commit) for point in series.points]
    ys = [math.nan if point.size is None else point.size / unit for point in series.points]
    axes.step([*xs, len(history.commits) - 1], [*ys, ys[-1]], where="post", color=palette.BLUE)
    for x, point in zip(xs, series.points, strict=True):
        height = (point.size or 0) / unit
        is_ok = point.entry is not None and point.entry.status == "ok"
        colour = palette.BLUE if is_ok else palette.VERMILION if point.entry else palette.DARK
        axes.plot(x, height, "o" if is_ok else "X", color=colour, clip_on=False)
        if len(xs) <= _MOST_LABELS or x in (xs[0], xs[-1]):
            above = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
            axes.annotate(point_text(point), (x, height), fontsize=8, **above)  # type: ignore[arg-type]
    name = textwrap.fill(series_title(series), _TITLE_WIDTH)
    axes.set_title(name, loc="left", fontsize=9, parse_math=False)
    axes.set(ylim=(0, 1.25 * largest / unit), ylabel=f"peak ({unit_name})")
    axes.spines[["top", "right"]].set_visible(False)
