"""DeepSpeed."""

import shutil
from functools import partial
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Launcher, Library, Process
from memkit.records.caveats import Caveat, CaveatKind

_BUILDER = "deepspeed.ops.op_builder.builder"
COMPILE = Patch(
    "stands in for FusedAdam and CPUAdam, which would be compiled",
    f"{_BUILDER}.OpBuilder.jit_load",
    f"{_BUILDER}.CUDAOpBuilder.jit_load",
    is_required=False,
)
TOOLKIT_VERSION = Patch(
    "lets it be imported without the CUDA toolkit",
    f"{_BUILDER}.installed_cuda_version",
    is_required=False,
)


class _FusedAdam:
    """It updates its four lists of tensors in place. Its optimizer's Python makes the state."""

    def multi_tensor_adam(self, chunk: int, flag: Any, lists: Any, *_: object) -> None:
        import torch

        gradients, weights, means, squares = lists
        # The same reads and writes, for the step's time. It allocates as little.
        steps = [flag.view(torch.float32)] * len(weights)
        settings: Any = {"lr": 0.0, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1.0}
        by_dtype = len({each[0].dtype for each in lists}) == 1
        if by_dtype and all(each.is_contiguous() for part in lists for each in part):
            torch._fused_adamw_(
                weights, gradients, means, squares, [], steps,
                amsgrad=False, maximize=False, **settings,
            )  # fmt: skip


class _CpuAdam:
    """It works in place too, on gradients that are made up. So nothing is computed."""

    def adam_block_numel(self) -> int:
        return 128  # of its AVX-512 build

    def __getattr__(self, name: str) -> Call:
        if not name.endswith("_adam") and not name.startswith("adam_"):
            raise AttributeError(f"memkit's stand-in for CPUAdam has no {name}")
        return lambda *_: name.endswith("_supported")


_STAND_INS = {
    "fused_adam": (_FusedAdam, "FusedAdam", "the CUDA toolkit, with nvcc"),
    "cpu_adam": (_CpuAdam, "CPUAdam", "a C++ compiler"),
}


def _compile(process: Process, build: Call, builder: Any, *args: Any, **kwargs: Any) -> Any:
    if builder.name not in _STAND_INS:
        return build(builder, *args, **kwargs)
    kind, title, need = _STAND_INS[builder.name]
    message = (
        f"memkit stood in for DeepSpeed's {title}; to compile it, the GPU machine needs {need}"
    )
    if (caveat := Caveat(CaveatKind.STAND_IN, message)) not in process.caveats:
        process.caveats.append(caveat)
    return kind()


def _toolkit_version(ask: Call, *args: Any) -> Any:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME and shutil.which("nvcc", path=f"{CUDA_HOME}/bin"):
        return ask(*args)
    return tuple(map(int, str(torch.version.cuda).split(".")[:2]))


def _install(process: Process) -> None:
    if process.null_command or process.checkpoints:
        COMPILE.apply_on_import(partial(_compile, process))
        TOOLKIT_VERSION.apply_on_import(_toolkit_version)


LIBRARY = Library(
    name="deepspeed",
    tested="0.20",
    patches=(COMPILE, TOOLKIT_VERSION),
    install=_install,
    launcher=Launcher(
        ("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch")
    ),
    bookkeeping=("applied_pre_backward_ref_cnt", "ds_grads_remaining"),
    wrappers=("DeepSpeedEngine",),
    parallelism={"DeepSpeedEngine": "DeepSpeed"},
)


def zero_stage(module: object) -> int | None:
    stage = getattr(module, "zero_optimization_stage", None)
    return int(stage()) if stage else None
