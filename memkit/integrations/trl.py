"""TRL."""

from memkit.integrations import Launcher, Library
from memkit.integrations.settings import Dialect
from memkit.records.advice import Change

_LORA = {"use_peft": True, "lora_target_modules": ["all-linear"]}
_DIALECT = Dialect(
    "TRL",
    {Change.LORA: _LORA, Change.QLORA: _LORA | {"load_in_4bit": True}},
    is_made=lambda change, given: change is Change.LORA and bool(given.get("use_peft")),
)
LIBRARY = Library(
    name="trl",
    tested="1.20",
    launcher=Launcher(("trl", "trl.cli"), may_train=True),
    dialect=_DIALECT,
)
