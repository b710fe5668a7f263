"""safetensors."""

from pathlib import Path
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    Library,
    Loading,
    NullCommand,
    Process,
)
from memkit.integrations.weight_files import new_folder, outline_on_disk, write_with_holes

OPEN = Patch("leaves a model's large weights unread", "safetensors.safe_open", is_required=False)
SAVE = Patch("diverts made-up checkpoints", "safetensors.torch.save_file")
LOAD = Patch("finds diverted checkpoints", "safetensors.torch.load_file")


def _install(process: Process) -> None:
    if (command := process.null_command) and command.stand_ins:
        OPEN.apply_on_import(_Opener(process, command, command.stand_ins).open)
    if guard := process.checkpoints:

        def save_file(save: Call, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
            if (place := guard.place_to_save(tensors, filename)) is not None:
                save(tensors, place, *args, **kwargs)

        def load_file(load: Call, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return load(guard.place_to_load(filename), *args, **kwargs)

        SAVE.apply_on_import(save_file)
        LOAD.apply_on_import(load_file)


class _Opener:
    def __init__(self, process: Process, command: NullCommand, folder: Path) -> None:
        self._process, self._command, self._folder = process, command, folder
        self._stand_ins: dict[tuple[int, int, int], str] = {}

    def open(self, open_file: Call, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """Any other file of tensors may be the script's data."""
        source, is_a_model = Path(filename), self._process.loading is Loading.MODEL
        if is_a_model and source.is_file() and self._folder not in source.parents:
            status = source.stat()
            key = status.st_ino, status.st_size, status.st_mtime_ns
            if key not in self._stand_ins:
                target = new_folder(self._folder) / source.name
                outline = outline_on_disk(source)
                self._stand_ins[key] = str(target if outline else source)
                if outline:
                    write_with_holes(target, outline)
                    self._command.note_unread_file()
            filename = self._stand_ins[key]
        return open_file(filename, *args, **kwargs)


LIBRARY = Library(
    name="safetensors",
    tested="0.8",
    patches=(OPEN, SAVE, LOAD),
    install=_install,
    storing_files=("safetensors/torch.py",),
)
