"""Pictures of records, with matplotlib. pyplot's global state is left alone."""

import io
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from memkit.common.errors import missing_package
from memkit.common.sizes import format_bytes
from memkit.records.attribution import Attribution, kind_name
from memkit.records.measurement import Measurement
from memkit.records.plan import Plan
from memkit.records.prediction import Prediction
from memkit.report import palette, tradeoffs
from memkit.report.measurement import moment_text, names_of, title_of, usable_memory
from memkit.report.plan import configuration, plan_title
from memkit.report.prediction import COMPONENT_NAMES, prediction_title
from memkit.report.timeline import lay_out, unit_for
from memkit.report.verdicts import peak_text

with missing_package("matplotlib", needed_by="a plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH = 9.5
_FARTHEST_LIMIT = 3  # times the peak; a line farther off would flatten the picture
_MOST_LABELLED_PHASES = 13


class _Figure(Figure):
    def __init__(self, height: float) -> None:
        super().__init__(figsize=(_WIDTH, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        """Shows in a notebook that has not imported pyplot."""
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(
            f"cannot draw to {path}; name a .png, .svg or .pdf in a folder that exists"
        )
    figure.savefig(path)


def plot_measurement(result: Measurement, kind: str) -> Figure:
    _check_kind(kind, "timeline", "breakdown")
    if result.attribution is None:
        reason = (
            "attribution, on the cuda or null backend"
            if result.status == "ok"
            else f"a run that ended ok, not {result.status}"
        )
        raise ValueError(f"there is nothing to draw: a {kind} needs {reason}")
    figure = _Figure(4.6 if kind == "timeline" else 3.4)
    axes = _axes(figure, title_of(result))
    if kind == "timeline":
        _draw_timeline(axes, result, result.attribution)
        return figure
    kinds = sorted(result.attribution.peak.kinds.items(), key=lambda item: -item[1])
    bars = [
        (kind_name(k), size, format_bytes(size), palette.KIND_COLOURS[k])
        for k, size in kinds
        if size
    ]
    peak = _peak_label(result).replace(":", " of")
    _draw_bars(axes, bars, f"alive at the {peak} ({moment_text(result.attribution)})")
    return figure


def plot_sweep(results: Sequence[Measurement], kind: str) -> Figure:
    _check_kind(kind, "bars", "time")
    if not results:
        raise ValueError("there is nothing to draw: the sweep is empty")
    shared, names = names_of(results)
    title = f"{shared} ({results[0].environment.label})"
    if kind == "time":
        return _plot_against_time(results, names, title)
    return _plot_peaks(sorted(zip(names, results, strict=True), key=_by_peak), title)


def plot_plan(plan: Plan) -> Figure:
    rows = [(f"{configuration(f.measurement)}: batch {f.max_batch:,}", f.measurement) for f in plan]
    if not rows:
        raise ValueError(f"there is nothing to draw. {plan!r}")
    return _plot_peaks(rows, f"{plan_title(plan)} (null backend)")


def plot_prediction(prediction: Prediction, kind: str) -> Figure:
    _check_kind(kind, "both", "breakdown", "timeline")
    drawings = {"breakdown": _draw_components, "timeline": _draw_phases}
    chosen = [draw for name, draw in drawings.items() if kind in (name, "both")]
    figure = _Figure(3.6 * len(chosen))
    figure.suptitle(f"{prediction_title(prediction)}: peak {format_bytes(prediction.peak)}")
    for draw, panel in zip(chosen, figure.subfigures(len(chosen), squeeze=False).flat, strict=True):
        axes = panel.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, prediction)
    return figure


def _draw_timeline(axes: Axes, result: Measurement, attribution: Attribution) -> None:
    layout, peak = lay_out(attribution.timeline), sum(attribution.peak.kinds.values())
    unit, unit_name = unit_for(peak)
    for kind, sizes in layout.layers.items():
        floor = layout.floor_of(kind)
        top = [(low + size) / unit for low, size in zip(floor, sizes, strict=True)]
        style = {"color": palette.KIND_COLOURS[kind], "label": kind_name(kind), "linewidth": 0}
        axes.fill_between(layout.xs, [low / unit for low in floor], top, **style)  # type: ignore[arg-type]
    at = layout.xs[layout.totals.index(max(layout.totals))]
    axes.plot(
        at,
        peak / unit,
        "kv",
        label=_peak_label(result).replace(" (", "\n("),
        clip_on=False,
    )
    highest = _mark_limit(axes, result, peak, unit, vertical=False)
    axes.set(
        xlim=(0, layout.xs[-1]),
        ylim=(0, 1.08 * max(highest, 1) / unit),
        ylabel=f"allocated ({unit_name})",
    )
    labelled = layout.phases if len(layout.phases) <= _MOST_LABELLED_PHASES else []
    axes.set_xticks(
        [(s.start + s.end) / 2 for s in labelled], [s.label for s in labelled], fontsize=7.5
    )
    axes.tick_params(axis="x", length=0)
    steps = axes.secondary_xaxis(-0.06)
    steps.set_xticks([(s.start + s.end) / 2 for s in layout.steps], [s.label for s in layout.steps])
    steps.tick_params(length=0)
    steps.spines["bottom"].set_visible(False)
    steps.set_xlabel("in order of allocation, not to scale in time")
    for span in layout.steps[1:]:
        axes.axvline(span.start, color="black", linewidth=0.6, alpha=0.5)
    _legend(axes)


def _peak_label(result: Measurement) -> str:
    if result.status == "oom":
        return f"need: {format_bytes(result.needed_allocated or 0)} (out of memory)"
    return f"peak: {peak_text(result)}"


def _plot_peaks(rows: Sequence[tuple[str, Measurement]], title: str) -> Figure:
    figure = _Figure(1.7 + 0.36 * len(rows))
    axes = _axes(figure, title)
    bars = [(name, r.peak_allocated or 0, peak_text(r), palette.BLUE) for name, r in rows]
    peak = max(size for _, size, _, _ in bars)
    unit = _draw_bars(axes, bars, "peak allocated")
    highest = _mark_limit(axes, rows[0][1], peak, unit, vertical=True)
    axes.set_xlim(0, max(axes.get_xlim()[1], 1.05 * highest / unit))
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower right", frameon=False)
    return figure


def _plot_against_time(results: Sequence[Measurement], names: list[str], title: str) -> Figure:
    numbered = {str(number): result for number, result in enumerate(results)}
    if not (costs := tradeoffs.costs_of(numbered)):
        raise ValueError("there is nothing to draw: no result has both a peak and a step time")
    figure = _Figure(max(4.5, 0.25 * len(costs)))
    axes = _axes(figure, title)
    unit, unit_name = unit_for(max(cost.memory for cost in costs.values()))
    points = {key: (1000 * cost.seconds, cost.memory / unit) for key, cost in costs.items()}
    for index, (key, point) in enumerate(points.items()):
        axes.plot(*point, "osD^v"[index // 10 % 5], label=_literal(names[int(key)]))
    label = "no other beats these on both"
    for alike in tradeoffs.comparable_sets(numbered):
        if frontier := sorted(points[key] for key in tradeoffs.unbeaten(alike)):
            style: dict[str, Any] = {"markersize": 12, "fillstyle": "none", "color": palette.DARK}
            axes.plot(*zip(*frontier, strict=True), "o-", label=label, linewidth=0.8, **style)
            label = ""
    kind = "estimated" if any(map(tradeoffs.is_estimated, results)) else "median"
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set(xlabel=f"{kind} step (ms)", ylabel=f"peak allocated ({unit_name})")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    return figure


def _draw_components(axes: Axes, prediction: Prediction) -> None:
    parts = zip(asdict(prediction.components).items(), palette.COMPONENT_COLOURS, strict=True)
    bars = [
        (COMPONENT_NAMES[name], size, format_bytes(size), colour) for (name, size), colour in parts
    ]
    _draw_bars(axes, bars, "each at its largest")


def _draw_phases(axes: Axes, prediction: Prediction) -> None:
    unit, unit_name = unit_for(prediction.peak)
    timeline = prediction.timeline
    labels = [name.replace(" ", "\n").replace("/", "/\n") for name in timeline]
    columns = zip(*map(astuple, timeline.values()), strict=True)
    floor = [0.0] * len(labels)
    for name, colour, sizes in zip(
        COMPONENT_NAMES.values(), palette.COMPONENT_COLOURS, columns, strict=True
    ):
        if any(sizes):
            heights = [size / unit for size in sizes]
            bars = axes.bar(labels, heights, bottom=floor, color=colour, label=name)
            floor = [low + height for low, height in zip(floor, heights, strict=True)]
    axes.bar_label(bars, [format_bytes(phase.peak) for phase in timeline.values()], padding=2)
    axes.set(ylabel=f"without overhead ({unit_name})", ylim=(0, 1.12 * max(floor)))
    _legend(axes)


def _draw_bars(axes: Axes, bars: Sequence[tuple[str, int, str, str]], what: str) -> int:
    """Each bar is (name, bytes, label, colour). Returns the axis's unit."""
    names, sizes, labels, colours = zip(*bars, strict=True) if bars else ((), (), (), ())
    largest = max([*sizes, 1])
    unit, unit_name = unit_for(largest)
    drawn = axes.barh(range(len(bars)), [size / unit for size in sizes], color=list(colours))
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(drawn, labels, padding=4, fontsize=9, bbox=backing)
    axes.set_yticks(range(len(bars)), [_literal(name) for name in names])
    axes.invert_yaxis()
    room = 1.05 + 0.02 * max(map(len, labels), default=0)
    axes.set(xlim=(0, room * largest / unit), xlabel=f"{what}, in {unit_name}")
    return unit


def _mark_limit(axes: Axes, result: Measurement, peak: int, unit: int, vertical: bool) -> int:
    """Returns how far the axis must reach."""
    if (limit := usable_memory(result)) is None:
        return peak
    label = f"card less context:{' ' if vertical else chr(10)}{format_bytes(limit)}"
    if limit > _FARTHEST_LIMIT * peak:
        axes.plot([], [], "k--", label=f"{label}, off the chart")
        return peak
    (axes.axvline if vertical else axes.axhline)(
        limit / unit, color="black", linestyle="--", label=label
    )
    return max(peak, limit)


def _axes(figure: Figure, title: str) -> Axes:
    figure.suptitle(_literal(title), fontsize=11, wrap=True)
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _legend(axes: Axes) -> None:
    """In the order of the stack."""
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, reverse=True, fontsize=9)


def _by_peak(row: tuple[str, Measurement]) -> tuple[bool, int]:
    return row[1].peak_allocated is None, row[1].peak_allocated or 0


def _literal(text: str) -> str:
    """matplotlib takes what stands between dollar signs for a formula."""
    return text.replace("$", r"\$")


def _check_kind(kind: str, *kinds: str) -> None:
    if kind not in kinds:
        raise ValueError(f"cannot draw {kind!r}; choose from {', '.join(kinds)}")
