"""Optimizer, dtype, offload and checkpointing together, under LoRA of rank 128."""

import pytest

from memkit.catalog.optimizers import OPTIMIZERS
from memkit.records.case import DTYPES

TELLING = [
    {"optimizer": optimizer, "dtype": dtype, "offload": offload, "checkpointing": checkpointing}
    for optimizer, dtype, offload, checkpointing in [
        # The start, then one axis at a time.
        ("adamw", "fp32", 0, False),
        ("adamw8bit", "fp32", 0, False),
        ("adamw", "bf16", 0, False),
        ("adamw", "fp32", 1, False),
        ("adamw", "fp32", 0, True),
        # Autocast keeps a half-precision copy of each resident weight, but of no streamed one.
        ("adamw", "amp-bf16", 0, False),
        ("adamw", "amp-bf16", 1, False),
        # Each saving makes the next one count for more.
        ("adamw", "bf16", 0, True),
        ("adamw", "bf16", 1, True),
        ("adamw8bit", "bf16", 1, True),
        ("adamconvrot4-fused", "bf16", 1, True),
        # Cannot work, and says why.
        ("automagic2", "amp-fp16", 1, True),
    ]
]


@pytest.mark.matrix(
    model="transformer-500m",
    lora_rank=128,
    batch=2,
    seq=512,
    optimizer=list(OPTIMIZERS),
    dtype=list(DTYPES),
    offload=[0, 1],
    checkpointing=[False, True],
    default=TELLING,
)
def test_crossed(case, memory_benchmark):
    memory_benchmark(case, allow_oom=True)
