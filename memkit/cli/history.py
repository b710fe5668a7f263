"""Show each entry of a baseline over the commits that changed it. Nothing is measured."""

import argparse
from dataclasses import replace
from pathlib import Path

from memkit.gate.history import read_history
from memkit.report.history import render_history


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("baseline", type=Path, metavar="BASELINE", help="a baseline in a git repository")
    add("--match", default="", metavar="TEXT", help="only entries with this in their id or card")
    add("--plot", type=Path, metavar="FILE", help="also draw it, to a .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    history = read_history(options.baseline)
    wanted = options.match.lower()
    chosen = tuple(s for s in history.series if wanted in f"{s.name} {s.device}".lower())
    if not history.series:
        raise ValueError(
            f"{options.baseline} never had an entry; `pytest --memkit-update` adds them"
        )
    if not chosen:
        raise ValueError(f"no entry has {options.match!r} in it; leave out --match to see them all")
    history = replace(history, series=chosen)
    if options.plot:
        from memkit.report.history_plot import plot_history
        from memkit.report.plots import save_figure

        save_figure(plot_history(history, options.baseline.name), options.plot)
    print(render_history(history))
    return 0
