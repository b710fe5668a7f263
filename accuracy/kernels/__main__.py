"""Fits the kernels' curves, and scores them on Vidur's kernels, which no fit sees.

FOLDER holds checkouts of the three projects that docs/cost.md names, under their own names.
Exits with 1 if the target is missed.
"""

import argparse
import sys
from pathlib import Path

import numpy

from accuracy.kernels import tables, vidur
from accuracy.kernels.tables import Table
from memkit.common.writing import write_atomically
from memkit.report.terminal import render_table
from memkit.timing import curves
from memkit.timing.curves import Curve

MEDIAN_ERROR = 0.15
HEADING = """\
# Written by `make kernel-curves`; curves.py has the formulas, and docs/cost.md the method.
# Fitted to the measurements of aiconfigurator (NVIDIA, Apache-2.0) and NeuSight (SITAR lab, MIT).
"""
_ROUNDS, _NUDGE, _DAMPING, _TYPICAL_MISS = 60, 0.01, 1e-3, 0.1


def fit(table: Table) -> Curve:
    """Gauss-Newton on the logarithms. Large misses weigh less, since some rows are outliers."""

    def curve(logs: numpy.ndarray) -> Curve:
        return Curve(**dict(zip(table.start, map(float, numpy.exp(logs)), strict=True)))

    def misses(logs: numpy.ndarray) -> numpy.ndarray:
        return numpy.log(table.estimate(curve(logs)) / table.seconds)

    logs, unit = numpy.log(list(table.start.values())), numpy.eye(len(table.start))
    # A step's time is mostly that of its long kernels.
    importance = numpy.minimum(table.seconds / 1e-4, 1)
    for _ in range(_ROUNDS):
        now = misses(logs)
        weights = importance / numpy.hypot(now, _TYPICAL_MISS) / importance.sum()
        slopes = numpy.array([(misses(logs + _NUDGE * axis) - now) / _NUDGE for axis in unit])
        curvature = (slopes * weights) @ slopes.T + _DAMPING * unit
        logs -= numpy.linalg.solve(curvature, (slopes * weights) @ now).clip(-0.5, 0.5)
    return curve(logs)


def median_error(estimates: numpy.ndarray, seconds: numpy.ndarray) -> float:
    return float(numpy.median(abs(estimates / seconds - 1)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    for name in ("aiconfigurator", "NeuSight", "vidur"):
        if not (folder / name).is_dir():
            parser.error(f"{folder} has no {name}; docs/cost.md says where to get it")
    kinds: dict[str, list[str]] = {}
    rows = []
    for table in tables.read_all(folder):
        curve = fit(table)
        numbers = ", ".join(f"{name} = {getattr(curve, name):.3g}" for name in table.start)
        kinds.setdefault(table.kind, []).append(f"{table.card} = {{ {numbers} }}\n")
        error = median_error(table.estimate(curve), table.seconds)
        rows.append([table.kind, table.card, str(len(table.seconds)), f"{error:.1%}"])
    text = HEADING + "".join(f"\n[{kind}]\n{''.join(lines)}" for kind, lines in kinds.items())
    write_atomically(Path(curves.__file__).with_suffix(".toml"), text.encode())
    print(render_table("fitted", ["kernels", "card", "rows", "median error"], rows, left=(0, 1)))
    tests = list(vidur.estimates(folder / "vidur"))
    rows = [[name, str(len(real)), f"{median_error(ours, real):.1%}"] for name, ours, real in tests]
    print(render_table("left out: Vidur", ["kernels", "rows", "median error"], rows))
    error = median_error(*(numpy.concatenate([test[side] for test in tests]) for side in (1, 2)))
    print(f"median error of them all: {error:.1%}" + (" MISSED" if error > MEDIAN_ERROR else ""))
    return int(error > MEDIAN_ERROR)


if __name__ == "__main__":
    sys.exit(main())
