"""transformers, with its Trainer."""

import copy
import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    Hint,
    Library,
    Process,
    arguments,
    trainer,
)
from memkit.integrations.pretrained import PURPOSE, Layout, load_model
from memkit.integrations.torch import DISTRIBUTED_TENSORS
from memkit.records.caveats import Caveat, CaveatKind

LOAD_MODEL = Patch(PURPOSE, "transformers.modeling_utils.PreTrainedModel.from_pretrained")
WARM_UP = Patch(
    "keeps a loader from reserving room for dense experts, within quantizing_experts",
    "transformers.modeling_utils.caching_allocator_warmup",
    is_required=False,
)
USE_KERNELS = Patch(
    "goes on with torch's own operators where the hub's kernels cannot be had",
    "transformers.modeling_utils.PreTrainedModel.set_use_kernels",
    is_required=False,
)
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the newer name first


def _install(process: Process) -> None:
    layout = Layout("model", _saved_tensors, _set_origin)
    LOAD_MODEL.apply_on_import(partial(load_model, process, layout))
    trainer.install(process)
    if process.null_command:
        USE_KERNELS.apply_on_import(partial(_use_kernels, process))
    if process.trial or process.training:
        arguments.install(process)


LIBRARY = Library(
    name="transformers",
    tested="5.24 to 5.27",
    patches=(LOAD_MODEL, WARM_UP, *arguments.PATCHES, *trainer.PATCHES, USE_KERNELS),
    install=_install,
    only_glances=True,
    loading_files=("transformers/core_model_loading.py",),
    hints=(
        Hint(
            (r"hub_kernels\.py", r"get_kernel"),
            "transformers could not fetch the kernels that it uses on a GPU from the hub. With "
            "USE_HUB_KERNELS=0 it takes torch's own operators, which may keep more tensors",
        ),
    ),
    checkpointing={f"{name}_enable": "gradient_checkpointing" for name in _CHECKPOINTING},
    preloads=(DISTRIBUTED_TENSORS, f"{__name__}:prepare"),
)


def prepare() -> None:
    """Imports what all its models share.

    Its quantizers would import a part of torchao that starts CUDA. A Case uses none of them.
    """
    torchao = sys.modules.get("torchao")
    sys.modules["torchao"] = None  # type: ignore[assignment]
    try:
        for name in ("models.auto.modeling_auto", "modeling_layers", "processing_utils"):
            importlib.import_module(f"transformers.{name}")
    finally:
        del sys.modules["torchao"]
        if torchao:
            sys.modules["torchao"] = torchao


def checkpointing_method(model: Any) -> str:
    return next(method for method in LIBRARY.checkpointing if hasattr(model, method))


def without_warm_up() -> ExitStack:
    """Else it takes one block for the whole dense model, which then fragments the card."""
    return WARM_UP.apply(lambda *_, **__: None)


def can_build(auto_class: Any, config: Any) -> bool:
    """Whether an AutoModelFor... class has a model for this config, without remote code."""
    return type(config) in auto_class._model_mapping


def weight_initializer(model: Any) -> Callable[[Any], None] | None:
    """How a model of transformers initialises one of its modules. None for any other module."""
    return getattr(model, "_init_weights", None) if hasattr(model, "config") else None


def _use_kernels(process: Process, use: Call, model: Any, *args: Any, **kwargs: Any) -> None:
    """`from_pretrained` fetches some by default, and fails where the hub is out of reach."""
    try:
        use(model, *args, **kwargs)
    except Exception as error:
        if not isinstance(error.__cause__ or error, OSError):  # as the hub's errors are
            raise
        use(model, False)
        message = (
            "transformers could not get the kernels that it takes from the hub on a GPU, so "
            "torch's own operators were measured, which may keep more tensors"
        )
        process.caveats.append(Caveat(CaveatKind.HUB_KERNELS, message))


def _saved_tensors(kind: Any, folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Under a checkpoint's names and in its layout, which has each expert of a layer apart."""
    import torch
    from transformers.core_model_loading import revert_weight_conversion

    config = copy.deepcopy(options.get("config"))
    if not hasattr(config, "to_dict"):
        config = kind.config_class.from_pretrained(config or folder)
        for name, value in options.items():
            if isinstance(value, int) and hasattr(config, name):  # as `num_labels`
                setattr(config, name, value)
    # The file's own, since the loader's arguments may have changed the config's.
    saved = json.loads((folder / "config.json").read_bytes())
    dtype = getattr(torch, saved_dtype(saved))
    model = kind(config)
    model.tie_weights()
    tensors = revert_weight_conversion(model, _untied(model))
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}


def saved_dtype(config: dict[str, Any]) -> str:
    return next(_dtypes_in(config), "float32")


def _dtypes_in(config: dict[str, Any]) -> Iterator[str]:
    """A model of several parts may state it only for those. The language model's comes first."""
    stated = (config.get(key) for key in ("dtype", "torch_dtype"))
    yield from (name.removeprefix("torch.") for name in stated if isinstance(name, str))
    parts = [key for key in config if key.endswith(("_config", "coder")) and "quantiz" not in key]
    for key in sorted(parts, key=lambda key: not re.match("text|llm|language|decoder", key)):
        yield from _dtypes_in(config[key]) if isinstance(config[key], dict) else ()


def _untied(model: Any) -> dict[str, Any]:
    """A checkpoint has a tied weight once, under its first name."""
    first_names: dict[int, tuple[str, Any]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def _set_origin(model: Any, name: str) -> None:
    model.name_or_path = model.config._name_or_path = name
