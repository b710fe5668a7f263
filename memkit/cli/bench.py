"""Measure a model under each optimizer, dtype, offload and checkpointing, with what each costs."""

import argparse
import sys
from pathlib import Path

from memkit.backends.selection import Backend, select_backend
from memkit.catalog.hub_configs import read_config
from memkit.catalog.models import HUB_PREFIX, is_from_hub, model_key
from memkit.cli.options import (
    AXES,
    MODEL_HELP,
    TECHNIQUES,
    add_axis_options,
    add_backend_options,
    count,
    read_axes,
)
from memkit.common.writing import check_writable, write_atomically
from memkit.records.case import Case, with_input_size
from memkit.records.measurement import Measurement
from memkit.report.summary import render_matrix
from memkit.run.api import measure_all
from memkit.run.runs import STEPS, TIMEOUT, WARMUP, Schedule
from memkit.suite.matrix import case_id, cross, telling_rows

_FIRST_WITH_BF16 = 80  # Ampere
_START_OF_RESULTS = b'{"machine_info"'  # other JSON files, such as the model's config, are kept


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add_axis_options(parser, AXES)
    add_backend_options(parser)
    add(
        "--benchmark-json",
        type=Path,
        metavar="FILE",
        nargs="?",
        const=Path("benchmark.json"),
        help="write the results for `memkit report` and `memkit compare` (default: benchmark.json)",
    )
    add("--warmup", type=int, default=WARMUP, metavar="N", help="default: %(default)s")
    add("--steps", type=count, default=STEPS, metavar="N", help="default: %(default)s")
    add("--timeout", type=float, default=TIMEOUT, metavar="SECONDS", help="for each case")
    parser.epilog = (
        "The axes that are given are crossed, and the others are those of plain AdamW in fp32. "
        "With no axis but the input and the ranks, it runs the set-ups that people try first."
    )


def run(options: argparse.Namespace) -> int:
    model, axes = model_key(options.model), read_axes(options, AXES)
    schedule = Schedule(options.warmup, options.steps, options.timeout)
    if options.benchmark_json:
        check_writable(options.benchmark_json, "results", _START_OF_RESULTS)
    if is_from_hub(model):
        read_config(model.removeprefix(HUB_PREFIX))  # so that a mistake shows once, and at once
    backend = select_backend(options.backend, options.gpu)
    rows = [{}] if set(axes) & set(TECHNIQUES) else telling_rows(_half_precision_of(backend))
    cases = list({with_input_size(c): c for c in cross({"model": model, **axes}, rows)}.values())

    print(f"memkit bench: measuring {len(cases)} cases of {model}", file=sys.stderr)
    results = measure_all(
        cases, options.backend, options.gpu, schedule, keep_partial=False, quiet=True
    )
    failures = [result for result in results if result.status not in ("ok", "oom", "unsupported")]
    if not any(result.status in ("ok", "oom") for result in results):
        # With no figure at all there is no table, and an earlier file is worth more than this one.
        print(f"memkit bench: {(failures or results)[0].message}", file=sys.stderr)
        return 1 if failures else 2
    try:
        print(render_matrix(results))
    finally:  # also if the reader of the table has gone
        if options.benchmark_json:
            _write(options.benchmark_json, dict(zip(cases, results, strict=True)))
    if failures:
        print(f"\nmemkit bench: the first failure: {failures[0].message}", file=sys.stderr)
    return 1 if failures else 0


def _half_precision_of(backend: Backend) -> str:
    is_old = backend.card is not None and backend.card.sm < _FIRST_WITH_BF16
    return "fp16" if is_old else "bf16"


def _write(path: Path, results: dict[Case, Measurement]) -> None:
    from memkit.suite.benchmark_rows import benchmark_file  # it imports pytest

    named = {
        f"memkit::bench[{case_id(result.case or case)}]": result for case, result in results.items()
    }
    write_atomically(path, benchmark_file(named))
    print(f"Wrote {path}; `memkit report` draws it.", file=sys.stderr)
