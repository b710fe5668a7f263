"""Keeps the made-up values of a function under `measure` out of the user's checkpoints.

What would be written goes to a scratch folder, from which the same run can load it again. A
checkpoint that was there before the run is neither overwritten, replaced nor deleted.
"""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from memkit.backends.null.caveats import CaveatLog
from memkit.common.sizes import MIB
from memkit.common.words import printable, say
from memkit.compat import patches
from memkit.probes.storages import tensors_in
from memkit.records.caveats import Caveat, CaveatKind
from memkit.sandbox.function_guard import is_checkpoint, is_named_as_checkpoint

Call = Callable[..., Any]

_MOST_WRITTEN = 256 * MIB  # beyond this the tensors' bytes are left out


class CheckpointGuard:
    def __init__(self, log: CaveatLog, scratch: Path) -> None:
        self._log, self._scratch, self.since = log, scratch, time.time()
        self._moved: dict[str, str] = {}
        self._buffered = False  # a save went to memory, on its way to a file
        patches.TORCH_SAVE.apply(self._torch_save)
        patches.TORCH_LOAD.apply(self._torch_load)
        patches.OPEN.apply(self._open)
        patches.RENAME.apply(self._rename)
        patches.REMOVE.apply(self._remove)
        patches.REMOVE_TREE.apply(self._remove_tree)
        patches.CHMOD.apply(self._chmod)

    def caveats(self) -> list[Caveat]:
        if not self._moved:
            return []
        first = os.path.relpath(next(iter(self._moved)))
        message = f"values are made up here, so checkpoints were not written, such as {first}"
        return [Caveat(CaveatKind.CHECKPOINT, message, count=len(self._moved))]

    def _torch_save(self, save: Call, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        made_up, too_large = self._inspect(obj)
        path = _path(f) or _path(getattr(f, "name", None))
        if not (made_up or (_path(f) and self._is_earlier_checkpoint(path))):
            return save(obj, f, *args, **kwargs)  # type: ignore[no-any-return]
        zipped = kwargs.get("_use_new_zipfile_serialization", True)
        if path is None and zipped:
            self._buffered = True
        with torch.serialization.skip_data() if too_large and zipped and path else nullcontext():
            save(obj, self._redirect(path) if path else f, *args, **kwargs)

    def _torch_load(self, load: Call, f: Any, *args: Any, **kwargs: Any) -> Any:
        return load(self.place_to_load(f), *args, **kwargs)

    def place_to_save(self, tensors: Any, file: Any) -> Any | None:
        """For a format that cannot leave their bytes out. None if they are too large to write."""
        made_up, too_large = self._inspect(tensors)
        if (path := _path(file)) and (made_up or self._is_earlier_checkpoint(path)):
            file = self._redirect(path)
        return None if made_up and too_large else file

    def _open(self, open_file: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "b" in mode and (path := _path(file)):
            if "w" in mode and self._is_off_limits(path):
                file = self._redirect(path)
            elif "r" in mode:
                file = self._moved.get(path, file)
        return open_file(file, mode, *args, **kwargs)

    def _rename(self, rename: Call, src: Any, dst: Any, **folders: Any) -> None:
        source, target = _path(src), _path(dst)
        if source and target and not any(folders.values()):
            if source in self._moved:
                self._redirect(target)
                self._moved[target] = self._moved.pop(source)
                return self._remove(os.remove, source, missing_ok=True)
            if self._is_earlier_checkpoint(source):  # making way for a new one
                return self._spare(source)
            if self._is_off_limits(target):
                shutil.move(source, self._redirect(target))
                return None
        rename(src, dst, **folders)

    def _remove(self, remove: Call, path: Any, *, missing_ok: bool = False, **folder: Any) -> None:
        full = None if any(folder.values()) else _path(path)
        if full and self._is_earlier_checkpoint(full):
            return self._spare(full)
        with suppress(FileNotFoundError) if missing_ok or full in self._moved else nullcontext():
            remove(path, **folder)

    def _chmod(self, chmod: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        chmod(self.place_to_load(path), *args, **kwargs)

    def _remove_tree(self, remove: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        files = (os.path.join(at, name) for at, _, names in os.walk(path) for name in names)
        if earlier := next(filter(self._is_earlier_checkpoint, map(_path, files)), None):
            return self._spare(earlier)
        remove(path, *args, **kwargs)

    def _inspect(self, saved: Any) -> tuple[bool, bool]:
        """Whether it may hold made-up values, and whether it is too large to write."""
        modules = [saved] if isinstance(saved, torch.nn.Module) else []
        modules += [v for v in _values(saved) if isinstance(v, torch.nn.Module)]
        tensors = list(tensors_in([saved, *(module.state_dict() for module in modules)]))
        on_device = any(tensor.is_cuda for tensor in tensors)
        made_up = on_device or (bool(tensors) and self._log.made_up_on_host)
        size = sum(t.numel() * t.element_size() for t in tensors if t.is_floating_point())
        return made_up, size > _MOST_WRITTEN

    def _is_off_limits(self, path: str) -> bool:
        if path.startswith(str(self._scratch)):
            return False
        return (self._buffered and is_named_as_checkpoint(path)) or self._is_earlier_checkpoint(
            path
        )

    def _is_earlier_checkpoint(self, path: str | None) -> bool:
        """True for a checkpoint from before this run, known by its name or its first bytes."""
        if not (path and os.path.isfile(path) and os.path.getctime(path) < self.since):
            return False
        with suppress(OSError):
            return is_checkpoint(Path(path))
        return False

    def _redirect(self, path: str) -> str:
        if path not in self._moved:
            if not os.path.isdir(os.path.dirname(path)):
                raise FileNotFoundError(f"the folder of {path} does not exist")
            say(f"{_shown(path)} is not written: values are made up on the null device")
            self._moved[path] = str(
                self._scratch / f"saved-{time.monotonic_ns()}{Path(path).suffix}"
            )
        return self._moved[path]

    def place_to_load(self, file: Any) -> Any:
        return self._moved.get(_path(file) or "", file)

    def _spare(self, path: str) -> None:
        say(f"{_shown(path)} is left where it is: this run makes nothing to replace it")


def _values(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else ()


def _path(file: Any) -> str | None:
    return (
        os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else None
    )


def _shown(path: str) -> str:
    return printable(os.path.relpath(path))
