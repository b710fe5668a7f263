"""What the workload needs of torch that has private names only."""

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

__all__ = ["ALWAYS_KEPT", "checkpoint_wrapper"]
ALWAYS_KEPT = (
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
)
