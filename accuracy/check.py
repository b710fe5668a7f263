"""Runs each case of a folder through `memkit run`, and compares it with a real GPU's figures.

A case is a folder with a workload.py, whose last line of output is a JSON object of byte counts,
and a case.json that says what a real card gave. Exits with 1 if a case fails to run, or if the
high-confidence cases miss a target. A case that needs a missing package is skipped.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import tables
from figures import Figure, PublicCase, read_case

from memkit.common.writing import write_atomically
from memkit.run.progress import ProgressBar

HERE = Path(__file__).absolute().parent
MEDIAN_ALLOCATED, WORST_ALLOCATED, WORST_RESERVED = 0.0001, 0.0025, 0.05
TIMEOUT, TRACKER_TIMEOUT = 900, 120


def printed_figures(command: list[str], timeout: int, **variables: str) -> dict[str, int]:
    try:
        done = subprocess.run(
            [sys.executable, *command],
            cwd=HERE.parent,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"no result after {timeout} s") from None
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if re.search("Error|^memkit: ", line)]
        raise RuntimeError((lines or done.stderr.splitlines() or ["no message"])[-1].strip()[:200])
    figures: dict[str, int] = json.loads(done.stdout.splitlines()[-1])
    return figures


def run_case(case: PublicCase, with_tracker: bool) -> tuple[list[Figure], list[str]]:
    """Its figures, and what went wrong."""
    # A workload reads torch's counters itself, and a skipped call would not move them.
    run = ["-m", "memkit", "run", "--every-step", "--gpu", case.profile]
    if case.world_size > 1:
        run += ["--world-size", str(case.world_size)]
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        try:
            # The compiler allocates to time its kernels, unless its choice is in the cache.
            ours = printed_figures(
                [*run, "--json", str(result), *case.command],
                TIMEOUT,
                TORCHINDUCTOR_CACHE_DIR=str(Path(scratch, "compiled")),
            )
        except RuntimeError as error:
            return [], [f"{case.name} failed: {error}"]
        lacks_workspace = json.loads(result.read_text())["workspace_allowance"] is not None
    tracked: dict[str, int] = {}
    notes = []
    if with_tracker:
        try:
            tracker = ["-m", "accuracy.memtracker", case.profile, *case.command]
            tracked = printed_figures(tracker, TRACKER_TIMEOUT)
        except RuntimeError as error:
            notes.append(f"MemTracker cannot run {case.name}: {error}")
    return [
        Figure(
            case,
            real,
            ours[real.printed_as],
            lacks_workspace and real.counter != "allocated",
            None if real.is_reserved else tracked.get(real.printed_as),
        )
        for real in case.published
    ], notes


def verdicts(figures: list[Figure]) -> list[tuple[str, bool]]:
    sure = [figure for figure in figures if figure.case.confidence == "high"]
    allocated = [abs(f.error) for f in sure if not f.real.is_reserved]
    reserved = [abs(f.error) for f in sure if f.real.is_reserved]
    checks = [
        ("median", "allocated", statistics.median, allocated, MEDIAN_ALLOCATED),
        ("worst", "allocated", max, allocated, WORST_ALLOCATED),
        ("worst", "reserved", max, reserved, WORST_RESERVED),
    ]
    return [
        (
            f"{word} error of {len(errors)} high-confidence {counter} figures: "
            f"{pick(errors):.4%} (target {target:.2%})",
            pick(errors) <= target,
        )
        for word, counter, pick, errors, target in checks
        if errors
    ]


def find_cases(paths: list[Path], parser: argparse.ArgumentParser) -> list[PublicCase]:
    cases = []
    for path in paths:
        if not (files := sorted(path.rglob("case.json"))):
            parser.error(f"{path} holds no case.json")
        for file in files:
            try:
                cases.append(read_case(file))
            except KeyError as error:
                parser.error(f"{file} needs the key {error}")
            except ValueError as error:
                parser.error(f"{file}: {error}")
    return cases


def runnable(cases: list[PublicCase]) -> list[PublicCase]:
    """Says why each of the others is skipped."""
    found = []
    for case in cases:
        if missing := [name for name in case.needs if importlib.util.find_spec(name) is None]:
            print(f"{case.name} is skipped: it needs `pip install {' '.join(missing)}`")
        else:
            found.append(case)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="cases, or folders of them")
    parser.add_argument("--memtracker", action="store_true", help="run torch's MemTracker too")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="cases at a time")
    parser.add_argument("--markdown", action="store_true", help="print the docs' table too")
    parser.add_argument(
        "--update", type=Path, metavar="PAGE", help="replace these cases' rows in that page's table"
    )
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    page = options.update
    if page and not (page.is_file() and tables.HEADING in page.read_text("utf-8")):
        parser.error(f"{page} has no table of cases; docs/accuracy.md has one")
    cases = runnable(find_cases(options.paths or [HERE / "cases"], parser))
    if not cases:
        return 1
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [pool.submit(run_case, case, options.memtracker) for case in cases]
        with ProgressBar(len(runs), lambda: sum(run.done() for run in runs)).shown() as draw:
            while wait(runs, timeout=0.25).not_done:
                draw()
    results = [run.result() for run in runs]
    figures = [figure for found, _ in results for figure in found]
    print(tables.terminal_table(figures), *(n for _, notes in results for n in notes), sep="\n")
    for text, met in (checked := verdicts(figures)):
        print(text if met else f"{text} MISSED")
    if options.markdown:
        print("\n" + tables.markdown_table(figures), end="")
    if page:
        write_atomically(page, tables.with_table_updated(page.read_text("utf-8"), figures).encode())
    return 0 if all(found for found, _ in results) and all(met for _, met in checked) else 1


if __name__ == "__main__":
    sys.exit(main())
