"""Peak memory against step time as an SVG picture, for the HTML page and for notebooks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from memkit.common.sizes import format_bytes
from memkit.common.words import printable
from memkit.records.measurement import Measurement
from memkit.report import palette, tradeoffs
from memkit.report.measurement import names_of, usable_memory
from memkit.report.timeline import unit_for

_LEFT, _TOP, _RIGHT, _BOTTOM = 58, 28, 470, 318
_LABEL_LEFT, _LABEL_HEIGHT, _MOST_LABELS = 496, 18, 16
_WIDEST_LINEAR_RANGE = 20  # beyond this ratio of times, the quick ones would fall on one spot
_FARTHEST_LIMIT = 1.5  # times the highest peak
_COLOURS = (palette.BLUE, palette.ORANGE, palette.GREEN, palette.PURPLE, palette.VERMILION)

Scale = Callable[[float], float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class _Point:
    name: str
    figures: str
    link: str | None
    x: float
    y: float
    colour: str
    is_unbeaten: bool


def tradeoff_pictures(
    results: Mapping[str, Measurement], links: Mapping[str, str] | None = None
) -> list[str]:
    """One for each set of comparable cases. `links` are the anchors that points lead to."""
    sets = tradeoffs.comparable_sets(results)
    return [_draw(each, links or {}) for each in sets if len(tradeoffs.costs_of(each)) > 1]


def _draw(results: dict[str, Measurement], links: Mapping[str, str]) -> str:
    costs, unbeaten = tradeoffs.costs_of(results), tradeoffs.unbeaten(results)
    shared, short_names = names_of(list(results.values()))
    names = dict(zip(results, short_names, strict=True))
    first_id, first = next(iter(results.items()))
    highest = max(cost.memory for cost in costs.values())
    limit = usable_memory(first)
    if limit is not None and limit > _FARTHEST_LIMIT * highest:
        limit = None
    x_of, x_ticks, x_unit = _time_axis([cost.seconds for cost in costs.values()])
    y_of, y_ticks, y_unit = _memory_axis(max(highest, limit or 0))
    dtypes = {test: result.case.dtype for test, result in results.items() if result.case}
    colours = dict(zip(dict.fromkeys(dtypes[test] for test in costs), _COLOURS, strict=False))
    points = [
        _Point(
            printable(names[test]),
            f"{'>=' if results[test].is_lower_bound else ''}{format_bytes(cost.memory)}, "
            f"{tradeoffs.time_text(results[test])}",
            links.get(test),
            x_of(cost.seconds),
            y_of(cost.memory),
            colours.get(dtypes[test], palette.DARK),
            test in unbeaten,
        )
        for test, cost in costs.items()
    ]
    is_estimated = any(map(tradeoffs.is_estimated, results.values()))
    source = (resources.files("memkit.report") / "templates" / "tradeoff.svg").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    benchmark = tradeoffs.benchmark_of(first_id)
    return template.render(
        title=printable(f"{benchmark}: {shared}" if benchmark else shared),
        backend=first.environment.label,
        area=(_LEFT, _TOP, _RIGHT, _BOTTOM),
        label_left=_LABEL_LEFT,
        points=sorted(points, key=lambda point: point.is_unbeaten),  # those are drawn on top
        frontier=sorted((point.x, point.y) for point in points if point.is_unbeaten),
        labels=_place_labels(points),
        x_ticks=x_ticks,
        y_ticks=y_ticks,
        x_title=f"{'estimated' if is_estimated else 'median'} step time ({x_unit})",
        y_title=f"peak allocated ({y_unit})",
        limit=None if limit is None else y_of(limit),
        colours=colours,
        out_of_memory=sum(result.status == "oom" for result in results.values()),
    )


def _place_labels(points: Sequence[_Point]) -> list[tuple[_Point, float]]:
    """In a column beside the plot, each as near its point's height as the others allow."""
    if len(points) > _MOST_LABELS:
        points = [point for point in points if point.is_unbeaten][:_MOST_LABELS]
    placed: list[tuple[_Point, float]] = []
    for number, point in enumerate(sorted(points, key=lambda point: point.y), 1):
        highest = placed[-1][1] + _LABEL_HEIGHT if placed else _TOP
        lowest = _BOTTOM - _LABEL_HEIGHT * (len(points) - number)
        placed.append((point, round(min(max(point.y, highest), lowest), 1)))
    return placed


def _memory_axis(highest: int) -> tuple[Scale, list[Tick], str]:
    unit, name = unit_for(highest)
    ticks = _round_steps(max(highest, 1) / unit)

    def y_of(size: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * size / unit / ticks[-1], 1)

    return y_of, [(y_of(tick * unit), f"{tick:g}") for tick in ticks], name


def _time_axis(seconds: Sequence[float]) -> tuple[Scale, list[Tick], str]:
    unit, name = (1.0, "s") if max(seconds) >= 1 else (0.001, "ms")
    least, most = min(seconds) / unit, max(seconds) / unit
    stretch: Scale = float
    ticks = _round_steps(most)
    if most > _WIDEST_LINEAR_RANGE * least:
        powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
        stretch, ticks, name = math.log10, [10.0**power for power in powers], f"{name}, log scale"
    start, end = stretch(ticks[0]), stretch(ticks[-1])

    def x_of(time: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (stretch(time / unit) - start) / (end - start), 1)

    return x_of, [(x_of(tick * unit), f"{tick:g}") for tick in ticks], name


def _round_steps(most: float) -> list[float]:
    """From 0 to beyond `most`, in a few steps of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if most / (power * factor) < 6)
    return [step * number for number in range(int(most / step) + 2)]
