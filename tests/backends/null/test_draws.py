"""Weights that are not drawn leave the host's generator where a real run does."""

import pytest

pytestmark = [pytest.mark.usefixtures("null"), pytest.mark.slow]

SEEDED = """
import torch
from torch import nn
torch.manual_seed(0)  # which is also what memkit starts with
own = torch.Generator().manual_seed(1)
def weight(*shape, **options):
    return nn.Parameter(torch.empty(*shape, **options))
for make in [
    lambda: nn.Linear(1000, 777).weight,
    lambda: nn.Embedding(3001, 333).weight,
    lambda: nn.Embedding(3001, 333, dtype=torch.bfloat16).weight,
    lambda: nn.Linear(601, 603, dtype=torch.float64).weight,
    lambda: nn.init.normal_(weight(601, 603, dtype=torch.float64)),
    lambda: nn.init.normal_(nn.Parameter(torch.empty(601, 603).T)),
    lambda: nn.init.uniform_(weight(601, 603), generator=own),
    lambda: nn.init.trunc_normal_(weight(601, 603), std=0.02),
    lambda: nn.init.trunc_normal_(weight(601, 603), std=1),
]:
    is_drawn = make().any().item()
    print(is_drawn, torch.randperm(9).tolist(), torch.rand(1, generator=own).item())
"""


def test_a_seeded_script_shuffles_as_with_real_weights(run, python):
    played = run(SEEDED)[0].stdout
    real = python("train.py").stdout
    assert real.count("True") == 9
    assert played == real.replace("True", "False")
