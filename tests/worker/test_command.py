"""What is said of a script's steps, from end to end. test_steps.py has the logic."""

import pytest

from memkit.records.caveats import Caveat, CaveatKind
from memkit.worker import stalls

pytestmark = pytest.mark.usefixtures("null")
MIB = 2**20


def kinds(result):
    return {caveat["kind"] for caveat in result["caveats"]}


# As DeepSpeed does it: one optimizer, called for one part of the parameters after another.
IN_PARTS = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step in range(1, 9):
    print(step)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            model(torch.randn(step, 8, device="cuda")).sum().backward()
    for weight in model.parameters():
        optimizer.param_groups[0]["params"] = [weight]
        optimizer.step()
"""


@pytest.mark.slow
def test_a_step_is_the_frameworks_and_the_report_says_what_it_saw(run):
    done, result = run(IN_PARTS, "--gpu=l4", "--steps=3")
    assert done.stdout.split() == ["1", "2", "3"]
    assert result["observed"] == {
        "inputs": ["float32[3, 8]", "float32[2, 8]", "float32[1, 8]"],
        "largest_input": [{"dtype": "float32", "sizes": [3, 8]}],
        "shapes_varied": True,
        "autocast": "bfloat16",
        "parallelism": [],
        "optimizers": ["SGD"],
        "backward_passes": 2,
        "evaluation": False,
        "generation": False,
        "attention": [],
        "savings": [],
        "lengths": [],
    }
    assert kinds(result) == {"varied-shapes", "no-evaluation"}
    calls = {"run_calls": 6, "skipped_calls": 0}
    assert result["coverage"] == {"steps": 3, "total_steps": None, "ended_by": "steps", **calls}
    assert result["verdict"] == "fits-so-far"


BY_HAND = """
import torch
model = torch.nn.Embedding(16, 256).cuda()
ids = lambda count: torch.zeros(count, dtype=torch.long, device="cuda")

@torch.no_grad()
def generate():
    model(ids(2**13))

for step in range(1, 9):
    print(step)
    model.train()(ids(4)).sum().backward()
    with torch.no_grad():
        model.weight -= model.weight.grad
        model.eval()(ids(2**14))
    generate()
"""


@pytest.mark.slow
def test_steps_need_no_optimizer_and_evaluation_and_generation_have_phases(run):
    done, result = run(BY_HAND, "--gpu=l4", "--steps=2")
    assert done.stdout.split() == ["1", "2", "3"] and result["environment"]["steps"] == 1
    peaks = {phase: (size or 0) // MIB for phase, size in result["phase_peaks"].items()}
    assert (peaks["forward"], peaks["evaluation"], peaks["generation"]) == (0, 16, 8)
    assert kinds(result) == set()


CAUGHT = """
import sys, torch
try:
    torch.empty(2**40, dtype=torch.uint8, device="cuda")
except RuntimeError:
    {}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "status"),
    [
        ("print('failed')", "oom"),
        ("torch.ones(1, device=0); sys.exit(3)", "oom"),
        ("torch.ones(1, device=0)", "ok"),
    ],
)
def test_a_caught_oom_counts_unless_the_script_goes_on(run, handler, status):
    _, result = run(CAUGHT.format(handler), "--gpu=t4")
    need = 2**40 if status == "oom" else None
    assert (result["status"], result["needed_allocated"]) == (status, need)


TESTS = """
import torch

def test_values():
    x = torch.randn(2048, 2048, device="cuda")
    x = x @ x
    assert torch.allclose(x, x + 5)

def test_shape():
    assert torch.randn(4, device="cuda").shape == (4,)
"""


@pytest.mark.slow
def test_a_test_of_made_up_values_does_not_pass(run):
    done, result = run(TESTS, "--gpu=t4", target=["-m", "pytest", "-q", "-Werror", "train.py"])
    assert "1 passed, 1 skipped" in done.stdout
    assert "it has checked nothing" in result["caveats"][0]["message"]


def test_only_the_condition_of_a_while_can_be_a_stall(tmp_path):
    (script := tmp_path / "loops.py").write_text("for x in y:\n  x.item()\nwhile x.item():\n  pass")
    reads = [Caveat(CaveatKind.MADE_UP_VALUE, "", f"{script}:{number}") for number in (2, 3)]
    assert [stalls.is_condition_of_a_loop(read) for read in reads] == [False, True]
