"""One self-contained HTML page for a file of results."""

import base64
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib import resources

import jinja2

from memkit._version import __version__
from memkit.backends.capabilities import capabilities_of
from memkit.common.sizes import format_bytes
from memkit.common.words import printable
from memkit.gate.comparison import FAILING, Comparison, Judgement
from memkit.records.attribution import Attribution, kind_name
from memkit.records.case import Case
from memkit.records.measurement import Measurement
from memkit.report import comparison as comparisons
from memkit.report import measurement, tradeoffs
from memkit.report.notes import advice_notes
from memkit.report.palette import KIND_COLOURS
from memkit.report.timeline import Span, lay_out
from memkit.report.tradeoff_picture import tradeoff_pictures

_LEFT, _TOP, _WIDTH, _HEIGHT = 78, 12, 810, 190  # the plot's area in the SVG
_NARROWEST_LABEL = 56


@dataclass(frozen=True)
class _Chart:
    polygons: list[tuple[str, str]]  # kind, points
    peak_at: float
    ticks: list[tuple[float, str]]
    phases: list[Span]
    steps: list[Span]


def render_page(
    title: str, results: Mapping[str, Measurement], comparison: Comparison | None
) -> str:
    folder = resources.files("memkit.report") / "templates"
    script, style, page = (
        (folder / f"report.{end}").read_text("utf-8") for end in ("js", "css", "html")
    )
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "size": measurement.size_text,
        "kind_name": kind_name,
        "printable": printable,
    }
    verdicts = {v.name: v for v in comparisons.ranked(comparison)} if comparison else {}
    rows = _rows(results, verdicts)
    links = {name: f"case-{number}" for number, (name, _, _) in enumerate(rows, 1)}
    sets = tradeoffs.comparable_sets(results)
    baselines = [(alike, tradeoffs.baseline_of(alike)) for alike in sets]
    return environment.from_string(page).render(
        title=title,
        version=__version__,
        rows=rows,
        pictures=tradeoff_pictures(results, links),
        axes=_axis_columns(results),
        unbeaten={name for alike in sets for name in tradeoffs.unbeaten(alike)},
        bases={name: alike[base] for alike, base in baselines if base for name in alike},
        counted=any(result.work for result in results.values()),
        estimated=any(map(tradeoffs.is_estimated, results.values())),
        tradeoffs=tradeoffs,
        paged=any(result.peak_managed for result in results.values()),
        methods=list(dict.fromkeys(map(_method, results.values()))),
        timed=any(map(tradeoffs.step_time, results.values())),
        comparison=comparison,
        advice_notes=advice_notes,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
        colours=KIND_COLOURS,
        area=(_LEFT, _TOP, _LEFT + _WIDTH, _TOP + _HEIGHT),
        chart=_chart,
        measurement=measurement,
        comparisons=comparisons,
    )


def _rows(
    results: Mapping[str, Measurement], verdicts: Mapping[str, Judgement]
) -> list[tuple[str, Measurement | None, Judgement | None]]:
    """Regressions come first, the worst at the top. An entry that went unchecked has no result."""

    def urgency(name: str) -> tuple[int, float]:
        verdict = verdicts.get(name)
        if verdict and verdict.ruling == "regressed":
            return 0, -verdict.changes[0].difference if verdict.changes else -math.inf
        if verdict and verdict.ruling in FAILING:
            return 1, 0
        return (2 if name in results and results[name].status != "ok" else 3), 0

    names = sorted(verdicts or results, key=urgency)
    return [(name, results.get(name), verdicts.get(name)) for name in names]


def _axis_columns(results: Mapping[str, Measurement]) -> dict[str, dict[str, str]]:
    """For each axis on which the cases differ, its value by test."""
    cases = {name: result.case for name, result in results.items() if result.case}
    columns = {"benchmark": {name: tradeoffs.benchmark_of(name) for name in results if cases}}
    for axis in fields(Case):
        values = {name: _axis_text(getattr(case, axis.name)) for name, case in cases.items()}
        columns[axis.name.replace("_", " ")] = values
    return {axis: values for axis, values in columns.items() if len(set(values.values())) > 1}


def _axis_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else printable(str(value))


def _method(result: Measurement) -> str:
    environment = result.environment
    played = ""
    if capabilities_of(environment.backend).plays_cards:
        played = " (torch's allocator on a null device, not a GPU)"
    return f"{environment.label}{played}, torch {environment.torch}"


def _chart(attribution: Attribution) -> _Chart:
    layout = lay_out(attribution.timeline)
    peak, scale = max(*layout.totals, 1), _WIDTH / max(layout.xs[-1], 1)

    def y(size: float) -> float:
        return round(_TOP + _HEIGHT * (1 - size / peak), 1)

    def placed(spans: list[Span]) -> list[Span]:
        return [
            Span(s.label, round(_LEFT + scale * s.start), round(_LEFT + scale * s.end))
            for s in spans
        ]

    xs = [round(_LEFT + scale * x, 1) for x in layout.xs]
    polygons = []
    for kind, sizes in reversed(layout.layers.items()):  # each covers the foot of the one before
        tops = [low + size for low, size in zip(layout.floor_of(kind), sizes, strict=True)]
        points = [*zip(xs, map(y, tops), strict=True), (xs[-1], y(0))]
        polygons.append((kind, " ".join(f"{x:g},{height:g}" for x, height in points)))
    return _Chart(
        polygons,
        xs[layout.totals.index(max(layout.totals))],
        [(y(size), format_bytes(size)) for size in (0, peak // 2, peak)],
        placed(layout.phases) if scale >= _NARROWEST_LABEL else [],
        placed(layout.steps),
    )
