"""Run an unmodified training command and report its GPU memory. Exits as the command does."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from memkit.cli.options import add_backend_options, price
from memkit.common.errors import check_count
from memkit.common.words import printable
from memkit.common.writing import check_writable, write_atomically
from memkit.records.command import EXTENSIONS, Command
from memkit.records.measurement import Measurement, Verdict

if TYPE_CHECKING:
    from memkit.run.runs import Run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memkit run [options] [--] COMMAND..."
    add_backend_options(parser)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="stop after N optimizer steps (default: never)")
    add("--every-step", action="store_true", help="skip no call on null; slow for a long job")
    add(
        "--price", type=price, metavar="DOLLARS", help="of one card for an hour, for the job's cost"
    )
    add("--world-size", type=int, metavar="N", help="run as one of N ranks, as under torchrun")
    add("--ranks", metavar="0,7|all", help="which ranks run on null (default: the first)")
    add(
        "--allow-writes",
        action="append",
        default=[],
        metavar="DIR",
        help="changes beneath DIR are real, made-up weights too; may be repeated",
    )
    add(
        "--allow-network",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="requests to HOST are real, whatever they change; may be repeated",
    )
    add(
        "--with",
        dest="extensions",
        action="append",
        default=[],
        metavar="NAME,...",
        help=f"the GPU machine has these, so stand in for them here: {', '.join(EXTENSIONS)}",
    )
    add("--real-weights", action="store_true", help="download and read weights on null too")
    add("--advise", action="store_true", help="try changes, and report what each saves")
    add("-v", "--verbose", action="store_true", help="report every table and every caveat")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="end it after this long, with the figures so far",
    )
    add("--json", type=Path, metavar="FILE", help="write the Measurement there")
    add("--snapshot", metavar="FILE", help="write the peak's step for pytorch.org/memory_viz")
    add("--no-attribution", action="store_true", help="skip the breakdown, which takes time")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, as with python -m")
    add(
        "words",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="a script, or any command: python, torchrun, accelerate launch, a shell script",
    )


def run(options: argparse.Namespace) -> int:
    from memkit.backends.selection import select_backend
    from memkit.run.progress import BottomLine, job_text
    from memkit.run.results import to_measurement
    from memkit.run.runs import Run, Schedule
    from memkit.worker.protocol import Job, Script

    command, own_rank = _command(options), os.environ.get("RANK")
    if options.steps is not None:
        check_count("steps", options.steps)
    output: Path | None = options.json
    if output is not None:
        output = output.with_suffix(f".rank{own_rank}{output.suffix}") if own_rank else output
        check_writable(output, "a result", b"{")
    backend = select_backend(options.backend, options.gpu)
    attribute = not options.no_attribution
    schedule = Schedule(
        timeout=options.timeout,
        attribute=attribute,
        snapshot=options.snapshot,
        advise=options.advise,
    )
    if backend.is_fallback:
        _say(f"memkit measures the CPU, not a GPU: {backend.reason}")
    script = Script(command, options.steps, is_repeated=options.advise)
    running = Run(script, schedule, say=lambda text: _say(f"memkit: {text}"))
    if not Job(script, backend).is_sandboxed:
        _say(
            f"memkit: on {backend.name} and without --steps, this is your real job: its writes "
            "and uploads are real"
        )
    with _signals_going_to(running):
        if running.start(backend).is_waiting:
            _say("memkit: waiting for this machine's GPUs, which another run of memkit has")
        with BottomLine(lambda _: job_text(running.progress)).shown() as draw:
            outcome = running.wait(meanwhile=draw)
        worst = _with_cost(running.result(), options.price)
        ranks = {each.rank or 0: to_measurement(running.job, each) for each in outcome.ranks}
        does_not_fit = worst.verdict is Verdict.DOES_NOT_FIT
        try:
            _report(worst, outcome.rank, ranks, options.verbose)
            if does_not_fit and not options.advise:
                again = shlex.join(["memkit", "run", "--advise", *options.arguments[1:]])
                _say(f"\nTo find changes with which it fits:\n  {printable(again)}")
        finally:
            if output is not None:
                write_atomically(output, json.dumps(worst.to_dict(), indent=1).encode() + b"\n")
    # Neither is a success, even if the script saw nothing wrong.
    return outcome.exit_status or int(does_not_fit or worst.status != "ok")


def _with_cost(result: Measurement, price: float | None) -> Measurement:
    if price is None or result.estimated_job_seconds is None:
        return result
    card_hours = result.environment.world_size * result.estimated_job_seconds / 3600
    return replace(result, estimated_job_dollars=price * card_hours)


def _command(options: argparse.Namespace) -> Command:
    words = [*(options.module or ()), *options.words]
    if words and words[0] == "--":
        del words[0]
    if not words:
        raise ValueError("name a script, as in `memkit run --gpu rtx4090 train.py`")
    return Command(
        words if options.module is None else ["-m", *words],
        world_size=options.world_size,
        ranks=None if options.ranks is None else _parse_ranks(options.ranks),
        allow_writes=options.allow_writes,
        allow_network=options.allow_network,
        real_weights=options.real_weights,
        every_step=options.every_step,
        extensions=options.extensions,
    )


def _parse_ranks(text: str) -> list[int] | Literal["all"]:
    if text.strip().lower() == "all":
        return "all"
    spans = [
        re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part) for part in text.replace(",", " ").split()
    ]
    ranks = [r for span in spans if span for r in range(int(span[1]), int(span[2] or span[1]) + 1)]
    if not (ranks and all(spans)):
        raise ValueError(f"--ranks takes numbers, as in 0,7 or 0-3, or `all`; not {text!r}")
    return ranks


@contextmanager
def _signals_going_to(running: Run) -> Iterator[None]:
    """memkit itself goes on, in order to clear up and to report."""
    before = {}
    with suppress(ValueError):  # only the main thread gets signals
        for number in (signal.SIGINT, signal.SIGTERM):
            before[number] = signal.signal(number, lambda n, _: running.pass_on(signal.Signals(n)))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _report(
    worst: Measurement, rank: int | None, ranks: dict[int, Measurement], verbose: bool
) -> None:
    from memkit.report.measurement import render_measurement, size_text
    from memkit.report.terminal import render_table
    from memkit.report.verdicts import peak_text

    with redirect_stdout(sys.stderr):  # so that the tables fit the terminal that they go to
        shown = os.environ.get("RANK") or rank
        title = f"memkit, rank {shown}" if shown else "memkit"
        if len(ranks) > 1:
            rows = [[str(n), peak_text(r), size_text(r.peak_reserved)] for n, r in ranks.items()]
            header = ["rank", "peak allocated", "peak reserved"]
            _say("\n" + render_table("memkit: each rank", header, rows))
            title = f"memkit, the worst rank ({rank or 0})"
        _say("\n" + render_measurement(worst, title, verbose))


def _say(text: str) -> None:
    """Standard output stays the script's own. The reader of the report may have gone."""
    try:
        print(text, file=sys.stderr, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
