"""`from_pretrained`, of transformers and diffusers alike.

It notices layers that spill to the host. Under a command on null, it reads no large weight, and
needs no more than a config.
"""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from memkit.common.errors import UnsupportedError
from memkit.compat.patching import Call
from memkit.integrations import (
    Loading,
    Process,
)
from memkit.integrations.hub import NoHeader
from memkit.integrations.weight_files import new_folder, outline_for, write_with_holes
from memkit.records.caveats import Caveat, CaveatKind

PURPOSE = "notices layers that spill to the CPU, and does without weights"
_WEIGHTS = re.compile(r"(diffusion_)?(pytorch_)?model[.-](.*\.)?(safetensors|bin)")
_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")
_HUB_OPTIONS = ("subfolder", "revision", "cache_dir", "token", "local_files_only")
_FILE_OPTIONS = ("subfolder", "variant", "use_safetensors")
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
# How loaders refuse a spill: transformers for a quantized model, and accelerate for the disk.
_REFUSALS = ("dispatched on the CPU or the disk", "offload_folder", "whole model to the disk")
_LFS_POINTER = b"version https://git-lfs"


class Layout(NamedTuple):
    """How a library saves a model."""

    stem: str  # of its files
    saved_tensors: Callable[[Any, Path, dict[str, Any]], dict[str, Any]]  # class, folder, options
    set_origin: Callable[[Any, str], None]  # trainers load its tokenizer from there


def load_model(
    process: Process, layout: Layout, load: Call, kind: Any, *args: Any, **kwargs: Any
) -> Any:
    import torch

    command, is_automatic = process.null_command, kwargs.get("device_map") in _AUTOMATIC_MAPS
    try:
        if command and command.stand_ins:
            loaded = _load_without_weights(process, layout, partial(load, kind), kind, args, kwargs)
        else:
            loaded = load(kind, *args, **kwargs)
    except ValueError as error:
        if is_automatic and any(words in str(error) for words in _REFUSALS):
            raise error from torch.OutOfMemoryError(
                "the card is too small for the model, so the loader would have spilled layers to "
                "the CPU, and it refuses that"
            )
        raise
    places = getattr(_model_in(loaded), "hf_device_map", None) or {}
    if command:
        command.count_mapped_weights(_model_in(loaded), is_spilled="cpu" in places.values())
    spilled = [name or "all" for name, place in places.items() if place in ("cpu", "disk")]
    if is_automatic and spilled:
        message = (
            f"the loader spilled {len(spilled)} of its {len(places)} parts to the CPU or the disk, "
            f"from {spilled[0]} on, and the figures are those of the rest"
        )
        process.caveats.append(Caveat(CaveatKind.SPILLED, message))
    return loaded


def _model_in(loaded: Any) -> Any:
    """With `output_loading_info`, it is the first of a pair."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _load_without_weights(
    process: Process, layout: Layout, load: Call, kind: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    import torch

    command = process.null_command
    assert command and command.stand_ins
    source, *args = args or [kwargs.pop("pretrained_model_name_or_path")]
    if source is None or kwargs.get("gguf_file"):
        return load(source, *args, **kwargs)
    with process.loading_a(Loading.MODEL):
        folder = Path(source, kwargs.get("subfolder") or "")
        if not _lacks_weights(folder):
            try:
                return load(source, *args, **kwargs)
            except NoHeader:
                folder = _download_config(str(source), kwargs)
        whole = _without_weights(folder, command.stand_ins)
        with torch.device("meta"):  # weights in the shapes that its config implies
            tensors = layout.saved_tensors(kind, folder, kwargs)
        write_with_holes(whole / f"{layout.stem}.safetensors", outline_for(tensors))
        command.note_unread_file()
        options = {key: value for key, value in kwargs.items() if key not in _FILE_OPTIONS}
        loaded = load(str(whole), *args, **options)
        layout.set_origin(_model_in(loaded), str(source))
        return loaded


def _without_weights(folder: Path, stand_ins: Path) -> Path:
    """A new folder with links to the others of its files."""
    if json.loads((folder / "config.json").read_bytes()).get("quantization_config"):
        raise UnsupportedError(
            f"{folder} is a quantized model without its weights, whose layout a config does "
            "not give; load it by its name on the hub, or get the folder with `memkit stand-ins`"
        )
    copy = new_folder(stand_ins)
    for file in folder.iterdir():
        if not (_WEIGHTS.fullmatch(file.name) or _INDEX.fullmatch(file.name)):
            (copy / file.name).symlink_to(file.absolute())
    return copy


def _lacks_weights(folder: Path) -> bool:
    """As after a clone without Git LFS, which leaves a short text in each one's place."""
    if not (folder / "config.json").is_file():
        return False
    for file in folder.iterdir():
        if _WEIGHTS.fullmatch(file.name) and file.is_file():
            with file.open("rb") as opened:
                if opened.read(len(_LFS_POINTER)) not in (_LFS_POINTER, b""):
                    return False
    return True


def _download_config(name: str, options: dict[str, Any]) -> Path:
    import huggingface_hub

    where = {key: options[key] for key in _HUB_OPTIONS if options.get(key)}
    return Path(os.path.dirname(huggingface_hub.hf_hub_download(name, "config.json", **where)))
