"""Check the null backend against this machine's GPU. Exits with 1 if they disagree."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from memkit.cli.verify_file import (
    CASES,
    Verification,
    missing_package,
    read_verification,
    unused_file,
    write_verification,
)
from memkit.common.writing import check_writable
from memkit.records.measurement import Measurement
from memkit.report.measurement import outcome_text, size_text
from memkit.report.terminal import ABSENT, render_table, wrap

if TYPE_CHECKING:
    from memkit.backends.selection import Backend

TOLERANCE = 0.0025
SECONDS = 540.0  # the tenth minute is for ending the workers and writing the file
_CASE_SECONDS = 180.0  # so that one case that hangs leaves time for the others
_POLL_SECONDS = 0.1


def configure(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="where to write both sets of results (default: a new memkit-verify-CARD.json)",
    )
    mode.add_argument(
        "--against",
        type=Path,
        metavar="FILE",
        help="with no GPU: check the null backend against a file that a real one has written",
    )
    parser.add_argument("--only", metavar="CASE,...", help=f"some of {', '.join(CASES)}")


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + SECONDS
    names = list(dict.fromkeys(options.only.split(","))) if options.only else list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        raise ValueError(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if options.against:
        return _report(_replay(options.against, names, deadline))
    found, path = _verify(options.json, names, deadline)
    try:
        write_verification(path, found)
    finally:
        status = _report(found)  # also on a full disk, or the run would be lost
    print(wrap(f"Both sides' bytes and the step times are in {path}."))
    return status


def _verify(path: Path | None, names: list[str], deadline: float) -> tuple[Verification, Path]:
    from memkit.backends.cards import survey_machine
    from memkit.backends.selection import on_null, select_backend

    if path:
        check_writable(path, "results", b"{")
    real = select_backend("cuda")
    assert real.card is not None
    if not path:
        check_writable(path := unused_file(real.card), "results", b"{")
    backends, names = (real, on_null(real)), _without_skipped(names)
    print(wrap(f"Running {len(names)} cases on {real.gpu_name} and on its null twin."), flush=True)
    results = _measure(names, backends, deadline)
    found = Verification(
        card=real.card,
        driver_cuda=survey_machine().driver_cuda,
        unfinished=tuple(name for name in names if name not in results),
        cases=tuple(results),
        cuda=tuple(on_card for on_card, _ in results.values()),
        null=tuple(on_null for _, on_null in results.values()),
    )
    return found, path


def _replay(path: Path, names: list[str], deadline: float) -> Verification:
    from memkit.backends.installed import installed_torch
    from memkit.backends.selection import Backend, on_null

    earlier = read_verification(path)
    on_card = dict(zip(earlier.cases, earlier.cuda, strict=True))
    if not (names := _without_skipped([name for name in names if name in on_card])):
        raise ValueError(f"{path} has none of these cases; it has {', '.join(on_card) or 'none'}")
    then, now = earlier.cuda[0].environment.torch, installed_torch().version
    if then != now:
        print(wrap(f"The card ran torch {then} and this is {now}, which may allocate otherwise."))
    results = _measure(names, [on_null(Backend("null", profile=earlier.card))], deadline)
    return Verification(
        card=earlier.card,
        driver_cuda=earlier.driver_cuda,
        unfinished=tuple(name for name in names if name not in results),
        cases=tuple(results),
        cuda=tuple(on_card[name] for name in results),
        null=tuple(on_null for (on_null,) in results.values()),
    )


def _without_skipped(names: list[str]) -> list[str]:
    for name in names:
        if package := missing_package(name):
            print(f"{name} is skipped: the optional {package} is not installed.")
    return [name for name in names if not missing_package(name)]


def _measure(
    names: list[str], backends: Sequence[Backend], deadline: float
) -> dict[str, list[Measurement]]:
    """The cases that have ended on every backend by the deadline."""
    from memkit.run.progress import ProgressBar
    from memkit.run.runs import Run, Schedule

    schedule = Schedule(timeout=_CASE_SECONDS, attribute=False, explain_oom=False)
    runs = {name: [Run(CASES[name], schedule) for _ in backends] for name in names}
    every = [each for sides in runs.values() for each in sides]
    try:
        for sides in runs.values():
            for each, backend in zip(sides, backends, strict=True):
                each.start(backend)
        with ProgressBar(len(every), lambda: sum(each.is_done for each in every)).shown() as draw:
            while time.monotonic() < deadline and not all(each.is_done for each in every):
                draw()
                time.sleep(_POLL_SECONDS)
        return {
            name: [each.result(quiet=True) for each in sides]
            for name, sides in runs.items()
            if all(each.is_done for each in sides)
        }
    finally:
        for each in reversed(every):  # from the queue's end, so that none starts meanwhile
            each.cancel()


def _report(found: Verification) -> int:
    pairs = dict(zip(found.cases, zip(found.cuda, found.null, strict=True), strict=True))
    header = ["case", "on cuda", "on null", "reserved", "step", "verdict"]
    rows = [[name, *_cells(*pair)] for name, pair in pairs.items()]
    title = f"peak allocated on {found.card.name}, and how far null's peaks are from the card's"
    print(render_table(title, header, rows, left=(0, 5)))
    for name, pair in pairs.items():
        for result in (result for result in pair if result.status != "ok"):
            print(wrap(f"{name} on {result.environment.backend}: {outcome_text(result)}"))
    verdicts = [verdict(*pair) for pair in pairs.values()]
    compared = len(verdicts) - verdicts.count("skipped")
    agreeing, in_range = verdicts.count("agrees"), verdicts.count("in range")
    print(f"{agreeing} of {compared} cases agree to within {TOLERANCE:.2%} of the peak.")
    if in_range:
        print(f"{in_range} more are within what null allows for a library's workspace.")
    if found.unfinished:
        left = ",".join(found.unfinished)
        print(wrap(f"The time ran out. For the rest, run `memkit verify --only {left}`."))
    return 0 if compared and agreeing + in_range == compared and not found.unfinished else 1


def verdict(real: Measurement, played: Measurement) -> str:
    if real.status == played.status and real.status in ("unsupported", "oom"):
        return "skipped"  # the card lacks bfloat16, say, or is too small
    if real.peak_allocated is None or played.peak_allocated is None:
        return "FAILED"
    missing, slack = real.peak_allocated - played.peak_allocated, TOLERANCE * real.peak_allocated
    if abs(missing) <= slack:
        return "agrees"
    return "in range" if 0 < missing <= (played.workspace_allowance or 0) + slack else "DIFFERS"


def _cells(real: Measurement, played: Measurement) -> list[str]:
    seconds = real.step_seconds
    return [
        size_text(real.peak_allocated) if real.status == "ok" else real.status.upper(),
        _difference(real.peak_allocated, played.peak_allocated),
        _difference(real.peak_reserved, played.peak_reserved),
        f"{1000 * statistics.median(seconds):,.1f} ms" if seconds else ABSENT,
        verdict(real, played),
    ]


def _difference(real: int | None, played: int | None) -> str:
    if not real or played is None:
        return ABSENT
    return "0" if played == real else f"{played / real - 1:+.3%}"
