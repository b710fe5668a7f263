"""Makes `from_pretrained` read no large weight, and need no more than a config."""

from __future__ import annotations

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memkit.backends.null.weights.files import copy_as_stand_in, write_checkpoint
from memkit.backends.null.weights.hub import HubHeaders, NoHeader
from memkit.common.errors import UnsupportedError
from memkit.compat.patches import Patch
from memkit.compat.transformers import as_saved, set_origin

Call = Callable[..., Any]

_WEIGHTS = re.compile(r"(diffusion_)?(pytorch_)?model[.-](.*\.)?(safetensors|bin)")
_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")
_HUB_OPTIONS = ("subfolder", "revision", "cache_dir", "token", "local_files_only")
_FILE_OPTIONS = ("subfolder", "variant", "use_safetensors")
_LFS_POINTER = b"version https://git-lfs"


class WeightLoaders:
    def __init__(self, folder: Path, on_skip: Callable[[], None]) -> None:
        self._folder, self._on_skip = folder / "weights", on_skip
        self._hub = HubHeaders(self._folder, on_skip)
        self._stand_ins: dict[tuple[int, int, int], str] = {}
        Patch.LOAD_TRANSFORMER.apply_on_import(partial(self._load_model, _TransformersModel))
        Patch.LOAD_DIFFUSER.apply_on_import(partial(self._load_model, _DiffusersModel))
        Patch.LOAD_PIPELINE.apply_on_import(self._load_pipeline)
        Patch.OPEN_SAFETENSORS.apply_on_import(self._open)

    def _open(self, open_file: Call, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """Any other file of tensors may be the script's data."""
        source = Path(filename)
        if self._hub.loading_model and source.is_file() and self._folder not in source.parents:
            status = source.stat()
            key = status.st_ino, status.st_size, status.st_mtime_ns
            if key not in self._stand_ins:
                target = self._new_folder() / source.name
                is_written = copy_as_stand_in(source, target)
                self._stand_ins[key] = str(target if is_written else source)
                if is_written:
                    self._on_skip()
            filename = self._stand_ins[key]
        return open_file(filename, *args, **kwargs)

    def _load_pipeline(self, load: Call, *args: Any, **kwargs: Any) -> Any:
        before, self._hub.loading_pipeline = self._hub.loading_pipeline, True
        try:
            return load(*args, **kwargs)
        finally:
            self._hub.loading_pipeline = before

    def _load_model(self, library: Any, load: Call, kind: Any, *args: Any, **kwargs: Any) -> Any:
        source, *args = args or [kwargs.pop("pretrained_model_name_or_path")]  # type: ignore[assignment]
        if source is None or kwargs.get("gguf_file"):
            return load(kind, source, *args, **kwargs)
        before, self._hub.loading_model = self._hub.loading_model, True
        try:
            folder = Path(source, kwargs.get("subfolder") or "")
            if not _lacks_weights(folder):
                try:
                    return load(kind, source, *args, **kwargs)
                except NoHeader:
                    folder = _download_config(str(source), kwargs)
            options = {key: value for key, value in kwargs.items() if key not in _FILE_OPTIONS}
            model = load(kind, self._complete(folder, library(kind, kwargs)), *args, **options)
            set_origin(model[0] if isinstance(model, tuple) else model, str(source))
            return model
        finally:
            self._hub.loading_model = before

    def _complete(self, folder: Path, library: _TransformersModel | _DiffusersModel) -> str:
        """A copy of the folder that has weights too, in the shapes that its config implies."""
        if json.loads((folder / "config.json").read_bytes()).get("quantization_config"):
            raise UnsupportedError(
                f"{folder} is a quantized model without its weights, whose layout a config does "
                "not give; load it by its name on the hub, or put its safetensors files there"
            )
        whole = self._new_folder()
        for file in folder.iterdir():
            if not (_WEIGHTS.fullmatch(file.name) or _INDEX.fullmatch(file.name)):
                (whole / file.name).symlink_to(file.absolute())
        with torch.device("meta"):
            write_checkpoint(whole, library.stem, library.saved_tensors(folder))
        self._on_skip()
        return str(whole)

    def _new_folder(self) -> Path:
        self._folder.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._folder))


class _TransformersModel:
    stem = "model"

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        self._kind, self._options = kind, options

    def saved_tensors(self, folder: Path) -> dict[str, Tensor]:
        config = copy.deepcopy(self._options.get("config"))
        if not hasattr(config, "to_dict"):
            config = self._kind.config_class.from_pretrained(config or folder)
            for name, value in self._options.items():
                if isinstance(value, int) and hasattr(config, name):  # as `num_labels`
                    setattr(config, name, value)
        # The file's own, since the loader's arguments may have changed the config's.
        saved = json.loads((folder / "config.json").read_bytes())
        dtype = getattr(torch, saved.get("dtype") or saved.get("torch_dtype") or "float32")
        model = self._kind(config)
        model.tie_weights()
        tensors = as_saved(model, _untied(model))
        return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}


class _DiffusersModel:
    stem = "diffusion_pytorch_model"

    def __init__(self, kind: Any, _: dict[str, Any]) -> None:
        self._kind = kind

    def saved_tensors(self, folder: Path) -> dict[str, Tensor]:
        return dict(self._kind.from_config(self._kind.load_config(folder)).state_dict())


def _untied(model: nn.Module) -> dict[str, Tensor]:
    """A checkpoint has a tied weight once, under its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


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
