"""Run an unmodified training command and report its GPU memory. Exits as the command does."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from memkit.catalog.gpus import LARGEST_MEMORY
from memkit.cli.options import add_backend_options
from memkit.common.errors import check_count, check_timeout
from memkit.common.writing import check_writable, write_atomically
from memkit.records.command import Command
from memkit.records.measurement import Measurement

if TYPE_CHECKING:
    from memkit.run.scripts import ScriptRun
    from memkit.worker.protocol import Job


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memkit run [options] [--] COMMAND..."
    add_backend_options(parser)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="stop after N optimizer steps")
    add("--world-size", type=int, metavar="N", help="run as one of N ranks, as under torchrun")
    add("--ranks", metavar="0,7|all", help="which ranks run on null (default: the first)")
    add(
        "--allow-writes",
        action="append",
        default=[],
        metavar="DIR",
        help="on null, changes beneath DIR are real, made-up weights too; may be repeated",
    )
    add("--real-weights", action="store_true", help="download and read weights on null too")
    add("--advise", action="store_true", help="try changes, and report what each saves")
    add("-v", "--verbose", action="store_true", help="report every table and every caveat")
    add("--timeout", type=float, metavar="SECONDS", help="give up after this long")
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
    from memkit.run.advice import check_advisable
    from memkit.run.launch.environment import describe_script_run, worker_variables
    from memkit.run.results import check_snapshot, to_measurement
    from memkit.run.scripts import ScriptRun
    from memkit.worker.protocol import Job, Script

    command, own_rank = _command(options), os.environ.get("RANK")
    if options.steps is not None:
        check_count("steps", options.steps)
    check_timeout(options.timeout)
    output: Path | None = options.json
    if output is not None:
        output = output.with_suffix(f".rank{own_rank}{output.suffix}") if own_rank else output
        check_writable(output, "a result", b"{")
    backend, attribute = select_backend(options.backend, options.gpu), not options.no_attribution
    check_snapshot(options.snapshot, attribute and backend.capabilities.has_history)
    script, snapshot = Script(command, options.steps), options.snapshot is not None
    if options.advise:
        check_advisable(backend)
    job = Job(script, backend, options.timeout, attribute=attribute, snapshot=snapshot)
    job = replace(job, advise=options.advise)
    running = ScriptRun(job, worker_variables(backend), has_terminal=True)
    if backend.is_fallback:
        _say(f"memkit measures the CPU, not a GPU: {backend.reason}")
    with _signals_going_to(running):
        outcome = running.run(_announce)
        environment = describe_script_run(job, outcome.worst)
        worst = to_measurement(outcome.worst, backend, environment, options.snapshot)
        ranks = {r.rank or 0: to_measurement(r, backend, environment, None) for r in outcome.ranks}
        try:
            _report(worst, outcome.worst.rank, ranks, options.verbose)
            if worst.status == "oom" and not options.advise and backend.card is not None:
                again = shlex.join(["memkit", "run", "--advise", *options.arguments[1:]])
                _say(f"\nTo find changes with which it fits:\n  {again}")
        finally:
            if output is not None:
                write_atomically(output, json.dumps(worst.to_dict(), indent=1).encode() + b"\n")
    if outcome.exit_status == 0 and worst.status != "ok":
        return 1  # a run that gave no figure is no success, even if the script had none to give
    return outcome.exit_status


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
        real_weights=options.real_weights,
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
def _signals_going_to(running: ScriptRun) -> Iterator[None]:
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


def _announce(jobs: Sequence[Job]) -> None:
    if jobs[0].changes:
        sets = (" and ".join(change.title for change in job.changes) for job in jobs)
        _say(f"memkit: trying {'; '.join(sets)}")
    elif jobs[0].backend.gpu_memory == LARGEST_MEMORY:
        _say(
            "\nmemkit: out of memory; running its first steps again on a null card without a limit"
        )
    else:
        _say(f"memkit: running it again on a null {jobs[0].backend.gpu_name}")


def _report(
    worst: Measurement, rank: int | None, ranks: dict[int, Measurement], verbose: bool
) -> None:
    from memkit.report.measurement import peak_text, render_measurement, size_text
    from memkit.report.terminal import render_table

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
