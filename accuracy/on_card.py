"""Runs whole commands on this machine's GPU and on null, and writes both sides' figures.

The commands are the public cases of one card, and the drivers of tests/trainers. Exits with 1 if
one of them ran on the card, and null's allocated peak is not within what `memkit verify` allows.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from accuracy.figures import read_case
from memkit.cli.verify import verdict
from memkit.common.reading import read_json
from memkit.common.writing import write_atomically
from memkit.records.measurement import Measurement
from memkit.records.results_file import parse_results
from memkit.report.terminal import render_table

HERE = Path(__file__).absolute().parent
DRIVERS = HERE.parent / "tests/trainers/drivers"
TRAINERS = [
    *(f"with_{name}.py" for name in ("trainer", "accelerate", "timm", "pyg")),
    *(f"with_trl.py {method}" for method in ("sft", "qlora", "dpo", "grpo")),
    *(f"whole_job.py {kind}" for kind in ("plain", "two_models", "accelerate", "trainer")),
    *("whole_job.py trl", "whole_job.py lightning 1", "with_sentence_transformers.py"),
    *(f"torchrun --standalone whole_job.py {kind}" for kind in ("ddp", "fsdp2")),
]
WITH_WEIGHTS = (
    "import transformers as t; "
    "t.AutoModelForCausalLM.from_config(t.AutoConfig.from_pretrained('model'))"
    ".save_pretrained('model')"
)
TIMEOUT = 240
SHARED_PART = 0.7  # of the card, when commands share it


def commands() -> dict[str, list[str]]:
    cases = [read_case(file) for file in sorted((HERE / "cases").rglob("case.json"))]
    public = {case.name: list(case.command) for case in cases if case.world_size == 1}
    return {words: words.split() for words in TRAINERS} | public


def run(words: list[str], side: list[str], project: Path) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        folder, result = shutil.copytree(project, Path(scratch, "job")), Path(scratch, "out.json")
        memkit = [sys.executable, "-m", "memkit", "run", *side, f"--timeout={TIMEOUT}"]
        # The compiler allocates to time its kernels, unless its choice is in the cache. memkit's
        # lock on the card is in TMPDIR, and `--jobs` says how many share the card here.
        own = {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/compiled", "TMPDIR": scratch}
        done = subprocess.run(
            [*memkit, f"--json={result}", *words],
            cwd=folder,
            env=os.environ | own | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            print(*words, *side, done.stderr[-2500:], file=sys.stderr, flush=True)
        (measured,) = parse_results(read_json(result), result).values()
        return measured


class Room:
    """Keeps commands that share the card from running each other out of memory."""

    def __init__(self) -> None:
        self._taken, self._changed = 0.0, threading.Condition()

    def take(self, part: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + part <= SHARED_PART)
            self._taken += part

    def give_back(self, part: float) -> None:
        with self._changed:
            self._taken = max(round(self._taken - part, 9), 0)
            self._changed.notify_all()


def figures(result: Measurement) -> dict[str, object]:
    kept = ("status", "peak_allocated", "peak_reserved", "workspace_allowance")
    seconds = statistics.median(result.step_seconds) if result.step_seconds else None
    times = {"step_seconds": seconds, "estimated_seconds": result.estimated_step_seconds}
    return {name: getattr(result, name) for name in kept} | times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="where to write the figures")
    parser.add_argument("names", nargs="*", help="only the commands whose names hold one of these")
    parser.add_argument("--gpu", required=True, help="this machine's card, as `memkit gpus` has it")
    parser.add_argument("--jobs", type=int, default=1, help="above 1, step times mean nothing")
    parser.add_argument("--whole", type=Path, metavar="DIR", help="keep the whole results there")
    options = parser.parse_args()
    chosen = {
        name: words
        for name, words in commands().items()
        if any(part in name for part in options.names or [""])
    }
    room, rows, found = Room(), [], {}

    def compare(name: str) -> None:
        played = run(chosen[name], [f"--gpu={options.gpu}"], project)
        room.take(part := (played.peak_reserved or 0) / (played.environment.gpu_memory or 1))
        try:
            real = run(chosen[name], ["--backend=cuda"], project)
        finally:
            room.give_back(part)
        found[name] = {"cuda": figures(real), "null": figures(played)}
        peaks = [f"{each.peak_allocated or 0:,}" for each in (real, played)]
        rows.append([name, *peaks, verdict(real, played) if real.status == "ok" else "skipped"])
        write_atomically(options.json, json.dumps(dict(sorted(found.items())), indent=1).encode())
        if options.whole:
            both = {"cuda": real.to_dict(), "null": played.to_dict()}
            (options.whole / f"{name}.json").write_text(json.dumps(both), "utf-8")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        project = Path(shutil.copytree(DRIVERS, Path(scratch, "project")))
        for making in (["make_model.py", "model"], ["-c", WITH_WEIGHTS]):
            subprocess.run([sys.executable, *making], cwd=project, check=True)
        list(pool.map(compare, chosen))
    print(render_table("peak allocated", ["command", "on cuda", "on null", ""], sorted(rows)))
    return int(any(row[-1] in ("DIFFERS", "FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
