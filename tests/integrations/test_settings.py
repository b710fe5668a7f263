"""Advice in a trainer's own keys."""

import pytest

from memkit.integrations import Process, llamafactory, swift, trl
from memkit.integrations.settings import Dialect, Style, make_changes
from memkit.records.advice import Change

GIVEN = {
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 4,
    "optim": "adamw_torch",
    "gradient_checkpointing": True,
    **dict.fromkeys(("cutoff_len", "max_length", "finetuning_type", "tuner_type", "use_peft")),
    **dict.fromkeys(("quantization_bit", "lora_target_modules")),
}
TRAINER, FACTORY = Dialect("Trainer"), llamafactory.LIBRARY.dialect


class Trial:
    length_cap = 1024

    def __init__(self, change):
        self.applied = self.refused = lambda _, text: setattr(self, "text", text)
        self.take_over = lambda each: each is change


@pytest.mark.parametrize(
    ("change", "dialect", "style", "text"),
    [
        (
            Change.HALF_BATCH,
            FACTORY,
            Style.YAML,
            "per_device_train_batch_size: 3\ngradient_accumulation_steps: 8",
        ),
        (
            Change.BATCH_OF_ONE,
            swift.LIBRARY.dialect,
            Style.FLAGS,
            "--per_device_train_batch_size 1\n--gradient_accumulation_steps 24",
        ),
        (Change.LENGTH_CAP, FACTORY, Style.YAML, "cutoff_len: 1024"),
        (Change.QLORA, FACTORY, Style.YAML, "finetuning_type: lora\nquantization_bit: 4"),
        (
            Change.LORA,
            trl.LIBRARY.dialect,
            Style.FLAGS,
            "--use_peft true\n--lora_target_modules all-linear",
        ),
        (Change.FUSED_OPTIMIZER, TRAINER, Style.PYTHON, "Settings(optim='adamw_torch_fused')"),
        (Change.CHECKPOINTING, TRAINER, Style.PYTHON, "it is on already"),
        (Change.LORA, TRAINER, Style.PYTHON, "Trainer has no setting for it"),
        (Change.SHARDING, FACTORY, Style.YAML, "it runs on one card"),
    ],
)
def test_each_change_is_written_as_its_trainer_reads_it(change, dialect, style, text):
    process = Process(trial=Trial(change))
    make_changes(process, dialect, GIVEN, style, "Settings")
    assert process.trial.text == text
