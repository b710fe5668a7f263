"""DeepSpeed."""

from memkit.integrations import (
    Hint,
    Launcher,
    Library,
)
from memkit.integrations.torch import NO_NVCC

LIBRARY = Library(
    name="deepspeed",
    tested="0.20",
    launcher=Launcher(
        ("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch")
    ),
    hints=(
        Hint(
            (NO_NVCC, r"fused_adam"),
            "DeepSpeed compiles its FusedAdam, which takes the CUDA toolkit with nvcc. Install "
            'that, or set "torch_adam": true and "fused": true in the optimizer\'s params: that '
            "keeps the same state, and makes no temporaries either",
        ),
    ),
    bookkeeping=("applied_pre_backward_ref_cnt", "ds_grads_remaining"),
    wrappers=("DeepSpeedEngine",),
    parallelism={"DeepSpeedEngine": "DeepSpeed"},
)


def zero_stage(module: object) -> int | None:
    stage = getattr(module, "zero_optimization_stage", None)
    return int(stage()) if stage else None
