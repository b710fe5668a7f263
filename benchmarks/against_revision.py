"""Runs the suite at another revision and here, from cold caches: `make bench-against REV=main`.

Prints the ratio of their times, and exits with 1 if any peak or breakdown differs by a byte.
Without arguments for pytest, it also times two large jobs on both sides, with warm caches.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.overheads import alternate, command, one_rank_of_70b, plan_for_8b

ROOT = Path(__file__).absolute().parent.parent
CACHES = ("MEMKIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
PEAKS = (
    *("status", "peak_allocated", "peak_reserved", "steady_peak_allocated", "phase_peaks"),
    *("peak_pinned", "peak_managed", "workspace_allowance"),
)


def run_suite(checkout, arguments):
    """Its seconds, and each row's result."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "benchmark.json")
        variables = {name: str(Path(scratch, name)) for name in CACHES}
        variables |= {"PYTHONPATH": str(checkout)}
        command = [sys.executable, "-m", "pytest", "benchmarks", f"--benchmark-json={file}"]
        start = time.perf_counter()
        subprocess.run([*command, *arguments], cwd=checkout, env=os.environ | variables, check=True)
        seconds = time.perf_counter() - start
        rows = json.loads(file.read_text())["benchmarks"]
    return seconds, {row["name"]: row["extra_info"]["memkit"] for row in rows}


def time_large_jobs(other, revision):
    def timed(checkout, code):
        with mock.patch.dict(os.environ, PYTHONPATH=str(checkout)):
            return command("-P", "-c", code)

    with tempfile.TemporaryDirectory() as scratch:
        for what, job in (("One rank of a 70B", one_rank_of_70b), ("fit for an 8B", plan_for_8b)):
            sides = (partial(timed, checkout, job(Path(scratch))) for checkout in (other, ROOT))
            old, new = alternate(*sides, 3)
            yield f"{what}: {revision} took {old:.1f} s, and this {new:.1f} s: {old / new:.2f}x."


def peaks(result):
    return {figure: result[figure] for figure in PEAKS}


def breakdown(result):
    """Without empty kinds, since a revision may not know them."""
    return {kind: size for kind, size in (result["breakdown"] or {}).items() if size}


def count_differences(figures, old, new, revision):
    """Prints the rows whose `figures` differ, or that only one side has."""
    old, new = ({name: figures(result) for name, result in side.items()} for side in (old, new))
    different = [name for name in old | new if old.get(name) != new.get(name)]
    for name in different:
        print(f"{name}\n  {revision}: {old.get(name)}\n  here: {new.get(name)}")
    return len(different)


def main(revision, *arguments):
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.run(
            ["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x", "-C", other], input=archive.stdout, check=True)
        old_seconds, old = run_suite(other, arguments)
        new_seconds, new = run_suite(ROOT, arguments)
        large_jobs = [] if arguments else list(time_large_jobs(other, revision))
    in_breakdown = count_differences(breakdown, old, new, revision)
    in_peaks = count_differences(peaks, old, new, revision)
    print(f"Of {len(old | new)} rows, {in_peaks} differ in peaks and {in_breakdown} in breakdown.")
    ratio = old_seconds / new_seconds
    print(f"{revision} took {old_seconds:.0f} s, and this {new_seconds:.0f} s: {ratio:.2f}x.")
    print(*large_jobs, sep="\n")
    return 1 if in_peaks or in_breakdown else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
