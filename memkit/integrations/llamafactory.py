"""LLaMA-Factory."""

from memkit.integrations import Library
from memkit.integrations.settings import Dialect
from memkit.records.advice import Change

_DIALECT = Dialect(
    "LLaMA-Factory",
    {
        Change.FUSED_LOSS: {"enable_liger_kernel": True},
        Change.CHECKPOINTING: {"disable_gradient_checkpointing": False},
        Change.OFFLOAD: {"use_unsloth_gc": True},  # it keeps each block's input on the host
        Change.LORA: {"finetuning_type": "lora"},
        Change.QLORA: {"finetuning_type": "lora", "quantization_bit": 4},
    },
    length="cutoff_len",
)
LIBRARY = Library(name="llamafactory", tested="0.9.5", dialect=_DIALECT)
