"""Compare two results or baselines. Exits with 1 on a regression, and 2 on bad input."""

import argparse
import sys
from pathlib import Path

from memkit.cli.options import add_policy_options
from memkit.gate.baseline import read_contents
from memkit.gate.comparison import FAILING, compare
from memkit.gate.policy import parse_policy
from memkit.report.comparison import add_to_job_summary, render_markdown, render_text


def configure(parser: argparse.ArgumentParser) -> None:
    files = "a baseline, pytest-benchmark's JSON, or that of `memkit run --json`"
    parser.add_argument("old", type=Path, metavar="OLD", help=files)
    parser.add_argument("new", type=Path, metavar="NEW", help="the same")
    add_policy_options(parser)
    parser.add_argument("--format", choices=("text", "markdown"), default="text")


def run(options: argparse.Namespace) -> int:
    policy = parse_policy(options.tolerance, options.gate)
    comparison = compare(read_contents(options.old), read_contents(options.new), policy)
    print((render_markdown if options.format == "markdown" else render_text)(comparison))
    try:
        add_to_job_summary(comparison)
    except OSError as error:
        print(f"memkit compare: no job summary was written: {error}", file=sys.stderr)
    if comparison.count("missing"):
        advice = (
            "to add entries to a baseline, run pytest with --memkit-baseline=FILE --memkit-update"
        )
        print(f"memkit compare: {advice}", file=sys.stderr)
    if comparison.count("refused") or comparison.is_empty:
        return 2
    return 1 if comparison.count(*FAILING) else 0
