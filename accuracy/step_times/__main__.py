"""Rebuilds published step times on null, and scores the estimate on sources left out of its fit.

Exits with 1 if a step cannot be rebuilt, or if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import pickle
import pkgutil
import statistics
import sys
from functools import partial
from pathlib import Path

from accuracy.step_times import fitting
from accuracy.step_times.fitting import Sample
from memkit.backends.selection import select_backend
from memkit.catalog.gpus import find_gpu
from memkit.records.work import StepTrace
from memkit.report.terminal import render_table
from memkit.run.pickling import pickle_workload
from memkit.run.runs import run_job
from memkit.timing.durations import FITTED
from memkit.worker.protocol import Job, Loop

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text("utf-8"))
MEDIAN_ERROR, PAIRS_IN_ORDER, IN_RANGE = 0.12, 0.95, 0.8
TIMEOUT = 1800


def trace_of(row: dict, folder: Path | None) -> StepTrace:
    kept = folder / f"{row['name']}.pickle" if folder else None
    if kept and kept.exists():
        return pickle.loads(kept.read_bytes())
    print(f"rebuilding {row['name']}", file=sys.stderr, flush=True)
    build = pkgutil.resolve_name(f"{__package__}.{row['workload']}")
    loop = Loop(pickle_workload(partial(build, **row["arguments"])), warmup=1, steps=1)
    # With room to spare, since the source's versions of the libraries may have needed less.
    backend = select_backend("null", f"{row['gpu']}:1TiB")
    job = Job(loop, backend, TIMEOUT, skip_unused_work=True, import_path=tuple(sys.path))
    result = run_job(job)
    if result.trace is None:
        raise RuntimeError(result.message or "its work was not counted; see `memkit doctor`")
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(pickle.dumps(result.trace))
    return result.trace


def rebuild(rows: list[dict], folder: Path | None) -> list[Sample]:
    samples = []
    for row in rows:
        try:
            facts = row["name"], row["source"], row["seconds"], row["baseline"]
            samples.append(Sample(*facts, find_gpu(row["gpu"]), trace_of(row, folder)))
        except RuntimeError as error:
            print(f"{row['name']} failed: {error}")
    return samples


def errors_of(samples: list[Sample], estimates: dict[str, float]) -> list[float]:
    return [estimates[sample.name] / sample.seconds - 1 for sample in samples]


def median_error(samples: list[Sample], estimates: dict[str, float]) -> float:
    return statistics.median(map(abs, errors_of(samples, estimates)))


def times_table(samples: list[Sample], blind: dict[str, float], shipped: dict[str, float]) -> str:
    ratios, rows = fitting.pair_ratios(samples, blind), []
    for each in samples:
        errors = [f"{errors_of([each], estimates)[0]:+.0%}" for estimates in (blind, shipped)]
        pair = ratios.get(each.name)
        order = "" if pair is None or fitting.is_in_order(*pair) else "wrong order"
        shown = [f"{ratio:.3f}" for ratio in pair] if pair else ["", ""]
        rows.append([each.name, f"{each.seconds:.3g} s", *errors, *shown, order])
    header = ["step", "published", "error, left out", "as shipped", "ratio", "estimated", ""]
    return render_table("against published times", header, rows)


def sources_table(samples: list[Sample], blind: dict[str, float]) -> str:
    """For docs/accuracy.md."""
    lines = ["| Source | Cards | Confidence | Times | Median error | Range | Pairs in order |"]
    lines.append("|---|---|---|--:|--:|--:|--:|")
    for source, address in PUBLISHED["sources"].items():
        if not (own := [sample for sample in samples if sample.source == source]):
            continue
        errors, pairs = errors_of(own, blind), fitting.pair_ratios(own, blind).values()
        labels = [row["confidence"] for row in PUBLISHED["times"] if row["source"] == source]
        span = " to ".join(dict.fromkeys(f"{end:+.0%}" for end in (min(errors), max(errors))))
        cells = [
            f"[{source}]({address})",
            ", ".join(dict.fromkeys(sample.gpu.key for sample in own)),
            ", ".join(dict.fromkeys(labels)),
            str(len(own)),
            f"{median_error(own, blind):.0%}",
            span.replace("-", "\N{MINUS SIGN}"),
            f"{sum(fitting.is_in_order(*pair) for pair in pairs)} of {len(pairs)}" if pairs else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def verdicts(samples: list[Sample], blind: dict[str, float]) -> list[tuple[str, bool]]:
    error = median_error(samples, blind)
    found = [
        (f"median error of {len(samples)} times, left out: {error:.1%}", error <= MEDIAN_ERROR)
    ]
    (low, high), inside = fitting.range_of(samples, blind), fitting.share_in_range(samples, blind)
    text = f"range: {low:.2f} to {high:.2f} of the estimate; the others' range holds {inside:.0%}"
    found.append((text, inside >= IN_RANGE))
    if pairs := fitting.pair_ratios(samples, blind).values():
        right = sum(fitting.is_in_order(*pair) for pair in pairs)
        miss = statistics.median(abs(ours / theirs - 1) for theirs, ours in pairs)
        text = f"pairs in order: {right} of {len(pairs)}; median error of their ratios: {miss:.1%}"
        found.append((text, right >= PAIRS_IN_ORDER * len(pairs)))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the steps whose names start so")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="keep and reuse traces there")
    parser.add_argument("--markdown", action="store_true", help="print the docs' table too")
    options = parser.parse_args()
    rows = [row for row in PUBLISHED["times"] if row["name"].startswith((*options.names,) or "")]
    if len({row["source"] for row in rows}) < 2:
        parser.error("to leave a source out, choose steps of at least two")
    samples = rebuild(rows, options.traces)
    if len({sample.source for sample in samples}) < 2:
        return 1
    blind = fitting.blind_estimates(samples)
    shipped = {sample.name: fitting.estimate(sample, FITTED) for sample in samples}
    print(times_table(samples, blind, shipped))
    fitted = ", ".join(f"{k} {v:.2g}" for k, v in vars(fitting.fit(samples)).items())
    print(f"fitted to all of them: {fitted}")
    print(f"median error with the shipped efficiencies: {median_error(samples, shipped):.1%}")
    for text, is_met in (checked := verdicts(samples, blind)):
        print(text if is_met else f"{text} MISSED")
    if options.markdown:
        print("\n" + sources_table(samples, blind))
    return 0 if len(samples) == len(rows) and all(is_met for _, is_met in checked) else 1


if __name__ == "__main__":
    sys.exit(main())
