"""A short input, so that weights, gradients and optimizer state set the peak."""

import pytest

from memkit.catalog.optimizers import OPTIMIZERS


@pytest.mark.matrix(
    model="transformer-500m",
    optimizer=list(OPTIMIZERS),
    dtype=["fp32", "fp16", "bf16"],
    batch=1,
    seq=128,
)
def test_optimizer(case, memory_benchmark):
    memory_benchmark(case, allow_oom=True)
