"""Axolotl."""

from functools import partial
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Library, Process
from memkit.integrations.settings import LORA_RANK, Dialect, Keys, Style, make_changes
from memkit.records.advice import Change

READ_CONFIG = Patch(
    "tries its own settings, for --advise", "axolotl.cli.config.prepare_plugins", is_required=False
)
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_ADAPTER = {"lora_r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "lora_target_linear": True}


def _dialect(config: Any) -> Dialect:
    plugins = list(dict.fromkeys([*(config.get("plugins") or ()), _LIGER]))
    adapter = {} if config.get("adapter") else _ADAPTER
    eight_bits = {"load_in_8bit": False} if config.get("load_in_8bit") else {}
    keys: dict[Change, Keys] = {
        Change.FUSED_LOSS: {"plugins": plugins, "liger_fused_linear_cross_entropy": True},
        Change.CHECKPOINTING: {"gradient_checkpointing": True},
        Change.OFFLOAD: {"gradient_checkpointing": True, "activation_offloading": True},
        Change.LORA: {"adapter": config.get("adapter") or "lora", **adapter},
        Change.QLORA: {"adapter": "qlora", "load_in_4bit": True, **eight_bits, **adapter},
    }
    return Dialect("Axolotl", keys, "micro_batch_size", "sequence_len", "optimizer")


def _read_config(process: Process, prepare: Call, config: Any) -> Any:
    """Its first use of the config, before any key is checked."""
    dialect = _dialect(config)
    known = [key for keys in dialect.keys.values() for key in keys]
    given = dict.fromkeys([*known, "sequence_len", "bf16"]) | {"gradient_accumulation_steps": 1}
    config.update(make_changes(process, dialect, given | dict(config), Style.YAML))
    return prepare(config)


def _install(process: Process) -> None:
    if process.training:
        READ_CONFIG.apply_on_import(partial(_read_config, process))


LIBRARY = Library(name="axolotl", tested="0.19", patches=(READ_CONFIG,), install=_install)
