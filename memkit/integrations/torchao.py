"""torchao. It starts CUDA on import, so only the parts of torch that it uses can be preloaded."""

from memkit.integrations import (
    Library,
)
from memkit.integrations.torch import DISTRIBUTED_TENSORS, INDUCTOR

LIBRARY = Library(
    name="torchao", tested="0.18", preloads=(INDUCTOR, DISTRIBUTED_TENSORS, "torchao")
)
