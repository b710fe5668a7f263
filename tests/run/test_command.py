"""A Command as a workload."""

import pytest

import memkit
from memkit.run.launch import command
from memkit.run.launch.host_memory import HostMemory
from tests.conftest import ok

pytestmark = pytest.mark.usefixtures("null")
MIB = 2**20

ENDLESS = """
import sys, torch
model = torch.nn.Linear(int(sys.argv[1]), 1024, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(model.weight[:1]).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_sweep_of_commands_ends_each_after_its_steps(tmp_path):
    (script := tmp_path / "train.py").write_text(ENDLESS)
    commands = [memkit.Command([script, width]) for width in (1024, 2048)]
    results = [*map(ok, memkit.sweep(commands, gpu="l4", warmup=1, steps=2))]
    assert [result.breakdown["parameters"] for result in results] == [4 * MIB, 8 * MIB]
    assert {(r.environment.warmup, r.environment.steps) for r in results} == {(1, 2)}


GATED = """
import memkit, pytest

@pytest.mark.vram_limit("1MiB")
def test_script(memory_benchmark):
    memory_benchmark(memkit.Command(["python", "train.py", "1024"]), gpu="l4", warmup=1, steps=1)
"""


@pytest.mark.slow
def test_the_fixture_gates_a_script(python, tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    (tmp_path / "test_gated.py").write_text(GATED)
    done = python("-m", "pytest", "-q", check=False)
    assert done.returncode == 1 and "limit of 1.00 MiB" in " ".join(done.stdout.split())


def test_a_command_that_fills_the_ram_is_ended(monkeypatch):
    class Full(HostMemory):
        def __init__(self):
            super().__init__()
            self._reserve = 200 * MIB

        def _room(self):
            return 0

    monkeypatch.setattr(command, "HostMemory", Full)
    code = "import time; held = b'x' * 2**28; time.sleep(60)"
    result = memkit.measure(memkit.Command(["python", "-c", code]), gpu="l4")
    assert result.status == "error" and "RAM was about to run out" in result.message


@pytest.mark.parametrize(
    ("words", "options", "hint"),
    [
        ("python train.py", {}, r"\['python', 'train.py'\]"),
        ([], {}, "needs a script"),
        (["no-such-program"], {}, "there is no script or program"),
        (["python"], {"world_size": 2, "ranks": [2]}, "no rank 2 among 2"),
    ],
)
def test_a_bad_command_raises_before_anything_runs(words, options, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        memkit.measure(memkit.Command(words, **options), gpu="l4")
