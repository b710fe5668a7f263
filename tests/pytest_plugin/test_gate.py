"""The gate, end to end, in a project of its own."""

import json
import re

import pytest

pytestmark = pytest.mark.slow

MODEL = """
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        wide = 4 * width
        mlp = lambda: nn.Sequential(nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))
        self.blocks = nn.ModuleList(mlp() for _ in range(4))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def workload(device, width=256, tokens=8192, vocabulary=256):
    with device:
        model = Net(width, vocabulary).bfloat16()
        x, labels = torch.randn(tokens, width).bfloat16(), torch.zeros(tokens, dtype=torch.long)
    model.blocks[1:].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    history = {}

    def step():
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            history["validation"] = model(x).square().mean()

    return step
"""
WEIGHTS = {"width": 2048, "tokens": 8}
# The edit, a workload in which it matters, and the kind and line that must be named first.
PLANTED = {
    "checkpointing": (
        ("checkpoint(block, x, use_reentrant=False)", "block(x)"),
        {},
        ("activations", "x = x + block(x)"),
    ),
    "logits": (
        ("model(x), labels", "model(x).float(), labels"),
        {"vocabulary": 32000},
        (None, ".float()"),
    ),
    "evaluation": (
        ("torch.no_grad()", "torch.enable_grad()"),
        {"vocabulary": 8000},
        ("activations", "validation"),
    ),
    "foreach": (
        (", foreach=False", ""),
        WEIGHTS | {"vocabulary": 8192},
        ("temporaries", "optimizer.step()"),
    ),
    "unfrozen": (
        ("requires_grad_(False)", "requires_grad_(True)"),
        WEIGHTS,
        ("optimizer state", "optimizer.step()"),
    ),
}
TESTS = f"""
from functools import partial
import importlib, pytest

SIZES = { {name: planted[1] for name, planted in PLANTED.items()} }

@pytest.mark.parametrize("name", SIZES)
def test_step(memory_benchmark, name):
    memory_benchmark(partial(importlib.import_module(name).workload, **SIZES[name]))
"""
CONFIGURATION = '[tool.pytest.ini_options]\nmemkit_gpu = "rtx4090"\nmemkit_baseline = "vram.json"\n'


@pytest.fixture
def run_pytest(python):
    def run(*arguments, **variables):
        plugins = ["-p", "memkit.pytest_plugin", "-p", "no:cacheprovider"]
        return python("-B", "-m", "pytest", *plugins, *arguments, check=False, **variables)

    return run


def test_each_planted_regression_fails_with_its_cause_first(null, run_pytest, tmp_path):
    (tmp_path / "pyproject.toml").write_text(CONFIGURATION)
    (tmp_path / "test_memory.py").write_text(TESTS)
    for name in PLANTED:
        (tmp_path / f"{name}.py").write_text(MODEL)
    assert run_pytest("--memkit-update").returncode == 0
    baseline = (tmp_path / "vram.json").read_bytes()

    for name, (edit, _, _) in PLANTED.items():
        (tmp_path / f"{name}.py").write_text("# every line has moved\n" + MODEL.replace(*edit))
    done = run_pytest(GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"))
    assert "5 failed" in done.stdout and (tmp_path / "vram.json").read_bytes() == baseline
    for name, (_, _, (kind, code)) in PLANTED.items():
        failure = done.stdout.partition(f"_ test_step[{name}] _")[2]
        first = {what: re.search(rf"^  {what} .*", failure, re.M)[0] for what in ("kind", "line")}
        assert first["kind"].endswith(kind or "") and code in first["line"], failure
    assert "5 regressed" in (tmp_path / "summary.md").read_text()


@pytest.mark.slow
def test_twenty_reruns_pass_with_no_tolerance_under_xdist_too(null, run_pytest, tmp_path):
    pytest.importorskip("xdist")
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "test_memory.py").write_text(
        "import model, pytest\n@pytest.mark.parametrize('n', range(20))\n"
        "def test_step(memory_benchmark, n): memory_benchmark(model.workload, warmup=1, steps=2)"
    )
    gate = "--memkit-gpu=t4", "--memkit-baseline=vram.json", "--memkit-tolerance=0"
    assert run_pytest(*gate, "--memkit-update", "--benchmark-json=serial.json").returncode == 0
    entries = json.loads((tmp_path / "vram.json").read_text())["entries"]
    assert len(entries) == 20 and len({json.dumps(entry) for entry in entries.values()}) == 1
    done = run_pytest(*gate, "--memkit-gate=phases,reserved", "-n2", "--benchmark-json=spread.json")
    assert done.returncode == 0 and "20 same" in done.stdout and "disabled" not in done.stderr

    def rows(name):
        found = json.loads((tmp_path / name).read_text())["benchmarks"]
        for row in found:
            row["stats"] = sorted(row["stats"])
            del row["extra_info"]["memkit"]["worker_seconds"]
        return found

    assert rows("spread.json") == rows("serial.json")


SMALL = """
import os, pytest

def holding(size):
    def workload(device):
        import torch
        return lambda: torch.empty(size, dtype=torch.uint8, device=device)
    return workload

@pytest.mark.vram_limit("2MiB")
def test_within(memory_benchmark):
    memory_benchmark(holding(2**21))

def test_interrupt():
    if "INTERRUPT" in os.environ:
        raise KeyboardInterrupt

@pytest.mark.vram_limit("1 MiB")
def test_over(memory_benchmark):
    memory_benchmark(holding(2**21))

@pytest.mark.vram_limit("1GiB")
def test_idle():
    pass
"""


def test_limits_and_a_missing_baseline_fail_and_an_interrupted_update_loses_nothing(
    null, run_pytest, tmp_path
):
    (tmp_path / "test_it.py").write_text(SMALL)
    gate = "--memkit-gpu=t4", "--memkit-baseline=vram.json"
    done = run_pytest(*gate)
    assert "vram.json does not exist" in done.stdout and "=vram.json --memkit-update" in done.stdout
    assert "the peak is 2.00 MiB, which is 1.00 MiB over the limit" in done.stdout
    assert "over the limit of 2.00 MiB" not in done.stdout
    assert "has a vram_limit, but measured nothing" in done.stdout
    assert not (tmp_path / "vram.json").exists()

    gone = {"null t4": {"status": "oom", "conditions": {"backend": "null", "gpu": "t4"}}}
    old = {"format": "memkit-baseline", "schema": 1, "entries": {"test_it.py::test_gone": gone}}
    (tmp_path / "vram.json").write_text(json.dumps(old))
    done = run_pytest(*gate, "--memkit-update", INTERRUPT="1")
    assert (
        done.returncode == pytest.ExitCode.INTERRUPTED
        and "only: test_it.py::test_gone" in done.stdout
    )
    entries = json.loads((tmp_path / "vram.json").read_text())["entries"]
    assert list(entries) == ["test_it.py::test_gone", "test_it.py::test_within"]


def test_a_run_that_compares_nothing_fails_and_a_broken_baseline_stops_it(run_pytest, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_plain(): pass")
    done = run_pytest("--memkit-baseline=vram.json")
    assert done.returncode == 1 and "no test was compared" in done.stdout
    (tmp_path / "vram.json").write_text("<<<<<<< HEAD\n")
    done = run_pytest("--memkit-baseline=vram.json", "--memkit-update")
    assert done.returncode == 2 and "merge-conflict" in done.stdout + done.stderr
    assert (tmp_path / "vram.json").read_text() == "<<<<<<< HEAD\n"


def test_a_limit_never_falls_back_to_the_cpu_unasked(run_pytest, tmp_path):
    (tmp_path / "test_it.py").write_text(SMALL)
    no_gpu = {
        "CC": "no-such-compiler",
        "CXX": "",
        "MEMKIT_CACHE_DIR": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = run_pytest("-k", "within", **no_gpu)
    assert done.returncode == 1 and "VRAM cannot be measured here" in done.stdout
