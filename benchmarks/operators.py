"""Runs torch's own samples of each operator on the null device, forward and backward.

    python -m benchmarks.operators [NAME ...]

Exits with 1 if any crashes, or raises without naming a call that the null device lacks.
"""

from __future__ import annotations

import itertools
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import memkit
from benchmarks.compat.operator_samples import operators
from memkit.probes.storages import tensors_in
from memkit.worker.session import process_device

SAMPLES = 4  # of each operator
DTYPES = (torch.float32, torch.complex64, torch.int64, torch.bfloat16, torch.bool, torch.uint8)


def unknown_calls() -> Counter[str]:
    counts: Counter[str] = Counter()
    for caveat in process_device("null").caveats(failed=True):
        if caveat.kind == "unknown-call":
            counts[caveat.message.split()[-1]] += caveat.count
    return counts


def run_samples(operator: Any, device: torch.device) -> None:
    supported = operator.supported_dtypes("cuda")
    dtype = next((each for each in DTYPES if each in supported), None)
    if dtype is None:  # torch itself has no CUDA kernel for it
        return
    trains = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cuda")
    samples = operator.sample_inputs(device, dtype, requires_grad=trains)
    for sample in itertools.islice(samples, SAMPLES):
        result = operator(sample.input, *sample.args, **sample.kwargs)
        for output in tensors_in([result]):
            if output.requires_grad:
                dense = output if output.layout is torch.strided else output.to_dense()
                dense.abs().sum().backward(retain_graph=True)


def sweep(log: Path, names: list[str], device: torch.device) -> Callable[[], None]:
    """Goes on after the operator at which an earlier worker has crashed."""
    warnings.simplefilter("ignore")
    chosen = [each for each in operators() if not names or each.full_name in names]
    for operator in chosen[len(log.read_text().splitlines()) :]:
        with log.open("a", buffering=1) as file:
            print(operator.full_name, end="\t", file=file, flush=True)
            before = unknown_calls()
            try:
                run_samples(operator, device)
                outcome = "runs\t"
            except Exception as error:
                lacking = ", ".join(unknown_calls() - before)
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
                if isinstance(error, NotImplementedError) and "Could not run" in reason:
                    lacking = "torch has no CUDA kernel for it"
                outcome = f"unsupported\t{lacking}" if lacking else f"fails\t{reason}"
            print(outcome, file=file)
    return lambda: None


def main(names: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        settings: dict[str, Any] = {"warmup": 0, "steps": 1, "timeout": 3600, "attribute": False}
        work = partial(sweep, log, names)
        while (result := memkit.measure(work, gpu="a100-80gb", **settings)).status != "ok":
            if not log.read_text().endswith("\t"):
                sys.exit(f"the sweep itself failed: {result.message}")
            with log.open("a") as file:
                print("fails", (result.message or "").partition("\n")[0], sep="\t", file=file)
        rows = [line.split("\t") for line in log.read_text().splitlines()]
    for name, outcome, reason in rows:
        if outcome != "runs":
            print(f"{name}: {outcome}: {reason}")
    counts = Counter(outcome for _, outcome, _ in rows)
    print(", ".join(f"{name}: {counts[name]}" for name in ("runs", "unsupported", "fails")))
    return 1 if counts["fails"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
