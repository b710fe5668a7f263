"""accelerate."""

import sys
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Launcher, Library, Process


def has_autocast() -> bool:
    """It turns that on inside the model's forward. Its public state would start up if asked."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return state is not None and state._shared_state.get("_mixed_precision", "no") != "no"


CLIP = Patch(
    "clips no gradients in a step that is skipped",
    "accelerate.accelerator.Accelerator.clip_grad_norm_",
    is_required=False,
)


def _install(process: Process) -> None:
    if not (process.null_command and (training := process.training)):
        return
    kinds: list[dict[str, Any]] = []  # of the last norm, if it was a plain tensor

    def clip(run: Call, *args: Any, **kwargs: Any) -> Any:
        import torch

        if kinds and training.has_skipped_the_step:
            return torch.empty((), **kinds[0])
        norm = run(*args, **kwargs)
        is_plain = type(norm) is torch.Tensor and norm.is_cuda
        kinds[:] = [{"dtype": norm.dtype, "device": norm.device}] if is_plain else []
        return norm

    CLIP.apply_on_import(clip)


_MODULES = "accelerate.commands.launch", "accelerate.commands.accelerate_cli"
LIBRARY = Library(
    name="accelerate",
    tested="1.16",
    patches=(CLIP,),
    install=_install,
    loading_files=("accelerate/utils/modeling.py",),
    launcher=Launcher(("accelerate", "accelerate-launch", *_MODULES)),
)
