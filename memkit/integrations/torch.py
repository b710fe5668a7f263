"""torch's own launcher, wrappers and cache. Its patches are in compat/patches.py."""

from memkit.compat import patches
from memkit.compat.patching import Patch
from memkit.integrations import (
    Cache,
    Flops,
    Hint,
    Holds,
    Launcher,
    Library,
)

NO_NVCC = r"CUDA_HOME|nvcc|Error building extension"
INDUCTOR = "memkit.compat.compiler:import_inductor"
DISTRIBUTED_TENSORS = "memkit.compat.distributed:import_distributed_tensors"

LIBRARY = Library(
    name="torch",
    tested="2.9 to 2.16",
    patches=tuple(each for each in vars(patches).values() if isinstance(each, Patch)),
    launcher=Launcher(
        ("torchrun", "torch.distributed.run", "torch.distributed.launch"), counts_cards=False
    ),
    hints=(
        Hint(
            (NO_NVCC, r"cpp_extension|op_builder"),
            "the script compiles a CUDA extension, which takes the CUDA toolkit with nvcc, also "
            "without a GPU. Install that, or choose the library's plain torch implementation",
        ),
    ),
    caches=(
        Cache("TORCH_HOME", "{XDG_CACHE_HOME}/torch", Holds.ANYTHING),
        Cache("", "{TORCH_HOME}/hub", Holds.DOWNLOADS),
        Cache("TORCHINDUCTOR_CACHE_DIR", "{TMPDIR}/torchinductor_{USER}", Holds.KERNELS),
    ),
    flops={r"aten::_(flash|efficient)_attention_(for|back)ward": Flops.ATTENTION},
    attention={
        r"aten::_scaled_dot_product_flash_attention\w*": "SDPA flash",
        r"aten::_scaled_dot_product_efficient_attention\w*": "SDPA memory-efficient",
        r"aten::_scaled_dot_product_cudnn_attention\w*": "SDPA cuDNN",
        r"aten::_scaled_dot_product_attention_math\w*": "SDPA math",
        r"aten::_flash_attention_forward\w*": "torch's flash",
        r"aten::_efficient_attention_forward": "torch's memory-efficient",
        r"aten::_cudnn_attention_forward": "torch's cuDNN",
        r"aten::_(native_multi_head_attention|transformer_encoder_layer_fwd)": "torch's fast path",
        r"triton:kernel:\w*flex_(attention|decoding)\w*": "FlexAttention",
    },
    wrappers=("DistributedDataParallel",),
    steady_optimizers=("torch.optim.",),
    parallelism={
        "DistributedDataParallel": "DDP",
        "DataParallel": "DataParallel",
        "FullyShardedDataParallel": "FSDP",
        "FSDPModule": "FSDP2",
    },
    scratch_files=("_remote_module_non_scriptable.py",),  # torch 2.9
    storing_files=("torch/serialization.py",),
)
