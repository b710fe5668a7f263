"""What `memkit verify` runs, and its file: a real card, and each case on it and on null."""

from __future__ import annotations

import itertools
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from memkit.backends.installed import library_versions
from memkit.catalog.gpus import GpuProfile
from memkit.common.errors import BadFileError
from memkit.common.reading import read_json
from memkit.common.writing import write_atomically
from memkit.records.case import Case
from memkit.records.measurement import Measurement
from memkit.records.results_file import convert

SCHEMA = 1
if TYPE_CHECKING:
    import torch

    from memkit.run.runs import Workload

_MODEL = "transformer-500m:layers=4"


@dataclass(frozen=True, kw_only=True)
class Verification:
    """`cases`, `cuda` and `null` are in the same order."""

    schema: int = SCHEMA
    card: GpuProfile
    driver_cuda: int | None  # the newest CUDA that the driver supports: 13000 is 13.0
    unfinished: tuple[str, ...]
    cases: tuple[str, ...]
    cuda: tuple[Measurement, ...]
    null: tuple[Measurement, ...]


def unused_file(card: GpuProfile) -> Path:
    """In the current folder. A run on a real card is too rare to write over."""
    stem = "memkit-verify-" + "-".join(re.findall(r"[a-z0-9]+", card.name.lower()))
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(path for end in endings if not (path := Path(f"{stem}{end}.json")).exists())


def write_verification(path: Path, found: Verification) -> None:
    """Without the folders that tracebacks name, so that the file can be published."""
    sides = {"cuda": found.cuda, "null": found.null}
    record = asdict(found) | {name: [r.to_dict() for r in side] for name, side in sides.items()}
    text = json.dumps(record, indent=1)
    checkout = Path(__file__).absolute().parents[2]
    folders = {checkout: "<packages>", Path(sys.prefix): "<python>", Path.home(): "~"}
    for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
        if folder != folder.parent:
            escaped = re.escape(json.dumps(str(folder))[1:-1])
            text = re.sub(rf"(?<![\w/]){escaped}(?=[/\\])", folders[folder], text)
    write_atomically(path, f"{text}\n".encode())


def read_verification(path: Path) -> Verification:
    data = read_json(path)
    if not isinstance(data, dict) or not {"card", "cases"} <= data.keys():
        raise BadFileError(f"{path}: it names no card and cases; write it with `memkit verify`")
    found = convert(data, Verification, SCHEMA, path)
    if not len(found.cases) == len(found.cuda) == len(found.null):
        raise BadFileError(f"{path}: its cases and results differ in number; write it again")
    return found


def _library_step(name: str, device: torch.device) -> Callable[[], None]:
    # Imported in the worker, since the caller's side needs no torch.
    from memkit.workloads.library_steps import STEPS

    return STEPS[name](device)


def _library_steps(*names: str) -> dict[str, Workload]:
    return {name: partial(_library_step, name) for name in names}


# One of each kind comes first, in case the time runs out.
CASES: dict[str, Workload] = {
    "adamw-fp32": Case(_MODEL, "adamw", "fp32"),
    **_library_steps("conv2d", "lstm", "attention-causal", "compiled"),
    **_library_steps("conv2d-channels-last", "conv3d", "gru", "rnn", "lstm-packed"),
    **_library_steps("attention-masked", "fft", "eigh", "sparse-product"),
    "adamw-foreach-bf16": Case(_MODEL, "adamw-foreach", "bf16"),
    "adamw-fused-amp": Case(_MODEL, "adamw-fused", "amp-fp16", batch=4, seq=1024),
    "checkpointing": Case(_MODEL, "adamw", "bf16", checkpointing=True, batch=4, seq=1024),
    "adamconvrot8-fused": Case(_MODEL, "adamconvrot8-fused", "bf16"),
    "lora-offload": Case(_MODEL, "adamw", "bf16", lora_rank=16, offload=1),
    "gpt-sgd": Case("gpt-tiny", "sgd", "fp32"),
    "adamw8bit": Case(_MODEL, "adamw8bit", "bf16"),
    "lora-nf4": Case(_MODEL, "adamw", "bf16", "nf4", lora_rank=16),
}
_OPTIONAL_PACKAGES = {"adamw8bit": "bitsandbytes", "lora-nf4": "bitsandbytes"}


def missing_package(name: str) -> str | None:
    package = _OPTIONAL_PACKAGES.get(name)
    return package if package and library_versions()[package] is None else None
