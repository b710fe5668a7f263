"""The model as it was named: its config, or the command that measures it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

from memkit.catalog.hub_configs import read_config
from memkit.catalog.models import HUB_PREFIX, is_from_hub, model_key
from memkit.formula.configs import NotDescribedError


def config_of(source: object) -> Mapping[str, Any]:
    if isinstance(source, Mapping | None):
        return source or {}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"config is a dict, a path or a model's name, not {type(source).__name__}")
    key = _key(source)
    if not is_from_hub(key):
        raise NotDescribedError(f"the formula needs a Hugging Face config, and {key} has none")
    return read_config(key.removeprefix(HUB_PREFIX))


def bench_advice(
    source: object, batch: int, seq: int | None, checkpointing: bool, dtype: str | None = None
) -> str:
    is_named = isinstance(source, str | os.PathLike)
    command = ["memkit", "bench", _key(source) if is_named else "config.json"]
    command += ["--batch", str(batch)]
    if seq is not None:
        command += ["--seq", str(seq)]
    if checkpointing:
        command += ["--checkpointing", "on"]
    if dtype:
        command += ["--dtype", dtype]
    first = "" if is_named else "save its config as config.json and "
    return f"To measure it instead, {first}run: {shlex.join(command)}"


def _key(source: Any) -> str:
    """A name that is neither a preset nor a function, such as "gpt2", is looked for on the hub."""
    text = os.fspath(source)
    try:
        return model_key(text)
    except ValueError:
        if not text.strip().removeprefix(HUB_PREFIX) or text.partition(":")[0].endswith(".py"):
            raise
        return HUB_PREFIX + text
