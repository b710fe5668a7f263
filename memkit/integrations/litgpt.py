"""LitGPT. It trains from a checkpoint of its own, which it converts from the hub's files."""

from functools import partial
from pathlib import Path
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Library, Process
from memkit.integrations.weight_files import new_folder, outline_of_sparse, write_stand_in

CHECK_FOLDER = Patch(
    "does without a converted checkpoint",
    "litgpt.utils.check_valid_checkpoint_dir",
    is_required=False,
)
_WEIGHTS, _CONFIG = "lit_model.pth", "model_config.yaml"


def _check_folder(stand_ins: Path, check: Call, folder: Path, *args: Any, **kwargs: Any) -> Any:
    if folder.is_dir() and not (folder / _WEIGHTS).exists():
        _provide_checkpoint(folder, new_folder(stand_ins) / _WEIGHTS)
    return check(folder, *args, **kwargs)


def _provide_checkpoint(folder: Path, scratch: Path) -> None:
    import torch
    from litgpt import GPT, Config
    from litgpt.utils import save_config

    try:
        config = Config.from_checkpoint(folder)  # by its file, or else by the folder's name
    except FileNotFoundError:
        return
    if not (folder / _CONFIG).exists():
        save_config(config, folder)
    with torch.device("meta"):
        shapes = GPT(config).state_dict()
    # Its loaders cast each tensor as they copy it, so no figure depends on this dtype.
    weights = {
        name: torch.empty(t.shape, dtype=torch.bfloat16, device="cpu") for name, t in shapes.items()
    }
    with torch.serialization.skip_data():
        torch.save(weights, scratch)
    write_stand_in(folder / _WEIGHTS, outline_of_sparse(scratch))


def _install(process: Process) -> None:
    if (command := process.null_command) and command.stand_ins:
        CHECK_FOLDER.apply_on_import(partial(_check_folder, command.stand_ins))


LIBRARY = Library(name="litgpt", tested="0.5", patches=(CHECK_FOLDER,), install=_install)
