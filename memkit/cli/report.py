"""Write a file of results as one HTML page that works offline."""

import argparse
from pathlib import Path

from memkit.cli.options import add_policy_options
from memkit.common.reading import read_json
from memkit.common.writing import check_writable, write_atomically
from memkit.gate.baseline import Contents, entries_of, read_contents
from memkit.gate.comparison import compare
from memkit.gate.policy import parse_policy
from memkit.records.results_file import parse_results, parse_unmeasured


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="from `pytest --benchmark-json` or `memkit run --json`",
    )
    add("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    add("--baseline", type=Path, metavar="FILE", help="compare with this baseline or result")
    add_policy_options(parser)


def run(options: argparse.Namespace) -> int:
    from memkit.report.page import render_page

    check_writable(options.output, "a report", b"<")
    policy = parse_policy(options.tolerance, options.gate)
    data = read_json(options.file)
    results = parse_results(data, options.file)
    comparison = None
    if options.baseline:
        new = Contents(entries_of(results), unmeasured=parse_unmeasured(data, options.file))
        comparison = compare(read_contents(options.baseline), new, policy)
    page = render_page(options.file.name, results, comparison)
    write_atomically(options.output, page.encode(errors="backslashreplace"))
    print(f"Wrote {options.output}")
    return 0
