"""Lays a timeline out, for matplotlib and for SVG alike. Its axis is order, not time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from memkit.common.sizes import GIB, KIB, MIB
from memkit.records.attribution import Moment
from memkit.report.palette import STACKING


@dataclass(frozen=True)
class Span:
    label: str
    start: float
    end: float


@dataclass(frozen=True)
class Layout:
    """Each phase gets a width of 1. `layers` has the bytes of each kind at each of `xs`."""

    xs: list[float]
    layers: dict[str, list[int]]
    totals: list[int]
    phases: list[Span]
    steps: list[Span]

    def floor_of(self, kind: str) -> list[int]:
        """The height of the layers beneath this one."""
        beneath = list(self.layers.values())[: list(self.layers).index(kind)]
        return [sum(sizes[index] for sizes in beneath) for index in range(len(self.xs))]


def lay_out(moments: Sequence[Moment]) -> Layout:
    xs, phases, owners = [0.0], [], []
    for start, ((step, phase), group) in enumerate(
        itertools.groupby(moments, lambda m: (m.step, m.phase))
    ):
        count = len(list(group))
        xs += [start + (index + 1) / count for index in range(count)]
        phases.append(Span(phase if step else "", start, start + 1))
        owners.append(step)
    steps = [
        Span(
            f"step {step}" if step else "set-up",
            owners.index(step),
            owners.index(step) + owners.count(step),
        )
        for step in dict.fromkeys(owners)
    ]
    layers = {kind: [0, *(moment.kinds.get(kind, 0) for moment in moments)] for kind in STACKING}
    totals = [sum(sizes) for sizes in zip(*layers.values(), strict=True)]
    return Layout(
        xs, {kind: sizes for kind, sizes in layers.items() if any(sizes)}, totals, phases, steps
    )


def unit_for(largest: float) -> tuple[int, str]:
    return (GIB, "GiB") if largest >= GIB else (MIB, "MiB") if largest >= MIB else (KIB, "KiB")
