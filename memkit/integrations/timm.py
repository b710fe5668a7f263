"""timm."""

from memkit.integrations import Library

_SWITCH = {"set_grad_checkpointing": "grad_checkpointing"}
LIBRARY = Library(name="timm", tested="1.0", checkpointing=_SWITCH)
