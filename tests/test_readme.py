"""Runs each command of the README as it stands there, on small stand-ins for the user's files."""

import json
import re
import shlex

import pytest

from tests.pages import README, blocks, lines_not_printed

pytestmark = pytest.mark.usefixtures("null")
COMMANDS = [
    line.partition(" #")[0].strip()
    for language, text in blocks(README)
    for line in text.splitlines()
    if language == "sh" and line.startswith(("memkit", "pytest"))
]
RUN, BENCH, FIT_MODEL, LAUNCH, ADVISE, FIT_COMMAND, GATE = COMMANDS

# 4.5 GiB of weights, with their gradients, two moments and foreach's temporaries: 22.5 GiB.
# With a batch size, only 9 GiB for each sample.
TRAIN = """
import os, sys, torch
os.mkdir("logs")
if sys.argv[1:]:
    sys.exit(torch.empty(int(sys.argv[2]), 9 * 2**28, device="cuda") is None)
model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, False, "cuda") for _ in range(18)))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(1000):
    model(torch.randn(8, 8192, device="cuda")).sum().backward()
    optimizer.step()
"""
CONFIGS = {
    # Its true sizes, since the README prints its figures.
    "EleutherAI/pythia-1b": {
        "model_type": "gpt_neox",
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "vocab_size": 50304,
    },
    # In its place, one whose logits take 4 GiB for each sample. Backward holds three such tensors.
    "Qwen/Qwen2.5-7B": {
        "model_type": "qwen2",
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "vocab_size": 2**21,
    },
}


@pytest.fixture
def typed(python, tmp_path):
    """A folder comes before a name on the hub, so nothing is downloaded."""
    (tmp_path / "train.py").write_text(TRAIN)
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def call(command, status=0):
        done = python("-m", *shlex.split(command), check=False, USE_HUB_KERNELS="0")
        assert done.returncode == status, done.stdout + done.stderr
        return re.sub(" +", " ", done.stdout + done.stderr)

    return call


def test_run_says_that_a_script_fits(typed):
    assert "on rtx4090 (23.64 GiB), with a peak of 22.52 GiB" in typed(RUN)


def test_run_takes_a_launcher(typed):
    pytest.importorskip("accelerate")
    assert re.search(r"it fits .*on h100 .*with a peak of 22\.56 GiB", typed(LAUNCH))


def test_advice_on_a_command_finds_the_edit_with_which_it_fits(typed):
    report = typed(ADVISE, status=1)
    assert re.search(r"out of memory on l4 \(21.96 GiB\) at step 1 .*: it needs 22.52 GiB", report)
    assert "with a peak of 18.27 GiB, with fused optimizer" in report
    assert "Adam(..., fused=True)" in report and "not applied: gradient checkpointing" in report


def test_bench_prints_the_readmes_table(typed):
    pytest.importorskip("transformers")
    (table,) = (text for language, text in blocks(README) if language == "text")
    assert lines_not_printed(table, typed(BENCH)) == []


def test_fit_writes_a_script_that_runs_and_with_one_sample_more_would_not(typed, tmp_path):
    pytest.importorskip("peft")
    report = typed(FIT_MODEL)
    assert "Wrote go.py" in report and "batch 2: out of memory" in report
    assert re.search(r"1 adamw, fp32 1 \S+ 12\.\d\d GiB", report)
    assert {file.name for file in tmp_path.iterdir()} == {"EleutherAI", "Qwen", "train.py", "go.py"}


def test_fit_finds_a_commands_largest_batch_and_leaves_no_file(typed, tmp_path):
    report = typed(FIT_COMMAND)
    assert "1 your workload 2 " in report and "batch 3: out of memory" in report
    assert not (tmp_path / "logs").exists()


def test_the_gate_fails_a_test_that_has_grown(typed, tmp_path):
    test = "def test(memory_benchmark): memory_benchmark(memkit.Case('gpt-tiny', dtype={!r}))"
    (tmp_path / "test_step.py").write_text("import memkit\n" + test.format("bf16"))
    typed(f"{GATE} --memkit-update")
    (tmp_path / "test_step.py").write_text("import memkit\n" + test.format("fp32"))
    assert "peak_allocated grew from" in typed(GATE, status=1)
