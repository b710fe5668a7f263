"""Makes advice's changes in a trainer's own settings, as they are read.

So a trial is the job with the keys that the advice names, and with nothing else changed.
"""

import importlib.util
import json
import os
import shlex
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from memkit.integrations import Process
from memkit.records.advice import Change

Keys = dict[str, Any]
Edit = Keys | str  # or why there is none
ALREADY = "it is on already"
LORA_RANK = 16
_ADAMW = ("adamw_torch", "adamw_torch_fused")


class Style(Enum):
    YAML = auto()
    FLAGS = auto()
    PYTHON = auto()


class Dialect(NamedTuple):
    """A trainer's keys. The defaults are those of transformers' TrainingArguments."""

    name: str
    keys: Mapping[Change, Keys] = {}
    batch: str = "per_device_train_batch_size"
    length: str = "max_length"
    optimizer: str = "optim"
    # What it reads beside `keys`, to tell that a change is made already.
    is_made: Callable[[Change, Mapping[str, Any]], bool] = lambda *_: False


def zero_3(offload: bool) -> Keys:
    """Each "auto" is filled in by the trainer."""
    zero: Keys = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    for part in ("optimizer", "param") if offload else ():
        zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": True}
    automatic = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    halves = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return {
        "zero_optimization": zero,
        **halves,
        **dict.fromkeys((*automatic, "gradient_clipping"), "auto"),
    }


def make_changes(
    process: Process, dialect: Dialect, given: Mapping[str, Any], style: Style, owner: str = ""
) -> Keys:
    """The keys to set. `given` has every key that the trainer takes, and `owner` is their class."""
    process.trainer, keys = dialect.name, Keys()
    for change in Change:
        is_the_allocators = change is Change.EXPANDABLE_SEGMENTS
        if is_the_allocators or not (process.trial and process.trial.take_over(change)):
            continue
        edit = _edit(change, dialect, given, process.trial.length_cap)
        if isinstance(edit, str):
            process.trial.refused(change, edit)
        elif not (new := {key: value for key, value in edit.items() if given.get(key) != value}):
            process.trial.refused(change, ALREADY)
        else:
            keys |= new
            process.trial.applied(
                change, "\n".join(_written(*pair, style, owner) for pair in new.items())
            )
    return keys


def as_flags(keys: Keys) -> list[str]:
    return [word for key, value in keys.items() for word in (f"--{key}", *_words(value))]


def _words(value: Any) -> list[str]:
    if isinstance(value, list):
        return list(map(str, value))
    return [value if isinstance(value, str) else json.dumps(value)]


def _written(key: str, value: Any, style: Style, owner: str) -> str:
    if style is Style.PYTHON:
        return f"{owner}({key}={value!r})"
    if style is Style.FLAGS:
        return shlex.join(as_flags({key: value}))
    return f"{key}: {value if isinstance(value, str) else json.dumps(value)}"  # JSON is YAML


def _edit(change: Change, dialect: Dialect, given: Mapping[str, Any], cap: int) -> Edit:
    if dialect.is_made(change, given):
        return ALREADY
    for needing, package, name in _NEEDS:
        if change in needing and not importlib.util.find_spec(package):
            return f"it needs {name}: `pip install {name}`"
    if change in (Change.HALF_BATCH, Change.BATCH_OF_ONE):
        return _smaller_batch(change, dialect, given)
    if change in (Change.FUSED_OPTIMIZER, Change.EIGHT_BIT_OPTIMIZER):
        present = given.get(dialect.optimizer) or _ADAMW[1]
        if getattr(present, "value", present) not in _ADAMW:
            return "the optimizer is not torch's AdamW"
        return {
            dialect.optimizer: _ADAMW[1] if change is Change.FUSED_OPTIMIZER else "adamw_bnb_8bit"
        }
    if change is Change.SHARDING or (change is Change.OFFLOAD and world_size() > 1):
        return _more_sharding(given, offload=change is Change.OFFLOAD)
    if change is Change.BF16_AUTOCAST and (given.get("bf16") or given.get("fp16")):
        return "autocast is on already"
    edit = {dialect.length: cap} if change is Change.LENGTH_CAP else dialect.keys.get(change)
    if edit is None:  # the newer name first
        edit = next(({key: True} for key in _SWITCHES.get(change, ()) if key in given), None)
    return edit if edit and edit.keys() <= given.keys() else f"{dialect.name} has no setting for it"


_SWITCHES = {
    Change.CHECKPOINTING: ("activation_checkpointing", "gradient_checkpointing"),
    Change.FUSED_LOSS: ("use_liger_kernel",),
    Change.BF16_AUTOCAST: ("bf16",),
    Change.OFFLOAD: ("activation_offloading",),
}
_NEEDS = (
    ((Change.FUSED_LOSS,), "liger_kernel", "liger-kernel"),
    ((Change.EIGHT_BIT_OPTIMIZER, Change.QLORA), "bitsandbytes", "bitsandbytes"),
    ((Change.LORA, Change.QLORA), "peft", "peft"),
)


def _smaller_batch(change: Change, dialect: Dialect, given: Mapping[str, Any]) -> Edit:
    """With as much more accumulation, so that the global batch stays."""
    batch, passes = given.get(dialect.batch) or 1, given.get("gradient_accumulation_steps")
    if batch == 1:
        return "the micro-batch is 1"
    if not passes:
        return "the trainer chooses the accumulation; set gradient_accumulation_steps"
    half = max(size for size in range(1, batch // 2 + 1) if batch % size == 0)
    if change is Change.HALF_BATCH and half == 1:
        return "that is a micro-batch of one"
    size = half if change is Change.HALF_BATCH else 1
    return {dialect.batch: size, "gradient_accumulation_steps": passes * batch // size}


def _more_sharding(given: Mapping[str, Any], offload: bool) -> Edit:
    if world_size() == 1:
        return "it runs on one card"
    by_launcher = any(
        os.environ.get(f"ACCELERATE_USE_{x}") == "true" for x in ("FSDP", "DEEPSPEED")
    )
    if (
        given.get("fsdp")
        or given.get("fsdp_config")
        or (by_launcher and not given.get("deepspeed"))
    ):
        return "FSDP or the launcher's config shards it, which memkit does not change"
    if not importlib.util.find_spec("deepspeed"):
        return "it needs DeepSpeed: `pip install deepspeed`"
    return {"deepspeed": zero_3(offload)}


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
