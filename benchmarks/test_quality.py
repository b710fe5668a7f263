"""What a saving costs: the loss that each optimizer reaches, beside the size of its state.

The task is to predict the next character of Python's reference manual, which ships with Python.
Losses need real arithmetic, so this always runs on the CPU.
"""

import math
from functools import partial

import pytest

from memkit.catalog.optimizers import OPTIMIZERS

CONTEXT, WIDTH, ALPHABET, BATCH, UPDATES = 8, 256, 128, 128, 200
SETTINGS = {"backend": "cpu", "warmup": 0, "steps": 1, "is_timed": False}
# Not tuned for any one optimizer. SGD's and Prodigy's rates are on other scales than Adam's, and
# the optimizers that vote find their own from their default.
RATE, OTHER_RATES = 1e-3, {"sgd": 0.03, "prodigy": 1.0}
OTHER_RATES |= {key: 1e-6 for key in OPTIMIZERS if key.startswith(("automagic3", "automagic-"))}


def training(key, device):
    from pydoc_data.topics import topics

    import torch
    from torch import nn

    from memkit import memory_report
    from memkit.optim.registry import build_optimizer

    torch.set_num_threads(1)
    torch.compile = lambda function, **_: function  # torchao's arithmetic, without the wait
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # topics overlap
    text = torch.tensor(list("\n\n".join(paragraphs).encode("ascii", "ignore")))
    windows = text.unfold(0, CONTEXT + 1, 1)
    seen, held_out = windows[: -4096 - CONTEXT], windows[-4096:]
    model = nn.Sequential(
        *(nn.Embedding(ALPHABET, WIDTH // CONTEXT), nn.Flatten()),
        *(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, ALPHABET)),
    )
    optimizer = build_optimizer(key, model.parameters(), lr=OTHER_RATES.get(key, RATE))
    order = torch.Generator().manual_seed(0)

    def loss(rows):
        return nn.functional.cross_entropy(model(rows[:, :-1]), rows[:, -1])

    def train():
        for _ in range(UPDATES):
            optimizer.zero_grad()
            loss(seen[torch.randint(len(seen), (BATCH,), generator=order)]).backward()
            optimizer.step()
        report = memory_report(model, optimizer)
        with torch.no_grad():
            return {
                "held_out_loss": loss(held_out).item(),
                "state_bytes_per_parameter": report.optimizer_state_bytes / report.parameters,
            }

    return train


def workload_for(optimizer):
    return partial(training, optimizer)


# Paging needs a GPU, and changes no number.
@pytest.mark.parametrize("optimizer", [key for key in OPTIMIZERS if not key.startswith("paged")])
@pytest.mark.ahead(workload_for, **SETTINGS)
def test_quality(optimizer, small, memory_benchmark):
    if small:
        pytest.skip("a shorter training would say nothing; pass --memkit-size full -k test_quality")
    result = memory_benchmark(workload_for(optimizer), **SETTINGS)
    assert result.metrics["held_out_loss"] < math.log(ALPHABET)
