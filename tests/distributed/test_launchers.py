"""How many cards a launcher is to find."""

import pytest

from memkit.distributed.launchers import cards_named
from memkit.integrations import launcher_in, lightning


@pytest.mark.parametrize(
    ("line", "cards"),
    [
        ("python /bin/accelerate launch --num_processes 4 train.py", 4),
        ("python -u -m accelerate.commands.launch --num-processes=16 --num_machines 2 t.py", 8),
        ("accelerate launch --gpu_ids 0,5 train.py", 6),
        ("deepspeed --num_gpus 4 train.py", 4),
        ("deepspeed --include localhost:2,3 train.py", 4),
        ("trl sft --num_processes 2", 2),
        ("accelerate launch --num_processes many train.py", 0),
        ("torchrun --nproc-per-node 4 train.py --num_gpus 8", 0),
        ("python train.py --num_processes 4", 0),
    ],
)
def test_a_launchers_flags_name_its_cards(line, cards):
    assert cards_named(line.split()) == cards


@pytest.mark.parametrize(
    ("devices", "cards"), [(4, 4), ("4", 4), ([0, 3], 4), ("1,", 2), ("auto", 0)]
)
def test_lightnings_devices_are_a_count_or_a_list(devices, cards):
    assert lightning.cards_named(devices) == cards


def test_only_a_launcher_that_may_train_needs_a_session():
    assert [launcher_in([name]).may_train for name in ("torchrun", "ds", "trl")] == [
        False,
        False,
        True,
    ]
