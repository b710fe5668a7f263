"""ms-swift."""

from memkit.integrations import Library
from memkit.integrations.settings import Dialect
from memkit.records.advice import Change

_DIALECT = Dialect(
    "ms-swift",
    {
        Change.CHECKPOINTING: {"gradient_checkpointing": True},
        Change.LORA: {"tuner_type": "lora"},
        Change.QLORA: {"tuner_type": "lora", "quant_method": "bnb", "quant_bits": 4},
    },
)
LIBRARY = Library(name="ms-swift", package="swift", tested="4.6", dialect=_DIALECT)
