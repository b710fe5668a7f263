"""`memkit verify` over the C library as its driver. No GPU takes part."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

import memkit
from memkit.catalog.gpus import find_gpu
from memkit.cli import main, verify, verify_file
from memkit.cli.verify_file import Verification, read_verification, unused_file, write_verification
from memkit.records.measurement import Environment
from memkit.workloads.library_steps import STEPS
from tests.conftest import ROOT

FILE = "memkit-verify-nvidia-a100-sxm4-80gb.json"


@pytest.fixture
def on_a_card(pretend_cuda, monkeypatch, tmp_path):
    for name, value in (pretend_cuda | {"COLUMNS": "80"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def result():
    path = ROOT / "tests" / "data" / "measurement-schema-1.json"
    environment = Environment(**json.loads(path.read_text())["environment"])
    return memkit.Measurement(status="ok", environment=environment, worker_seconds=1)


@pytest.mark.slow
def test_the_file_has_both_sides_and_is_replayed_without_the_card(on_a_card, capsys):
    assert main(["verify", "--only", "attention-causal"]) == 0
    output = capsys.readouterr().out
    assert "1 of 1 cases agree" in output
    assert max(len(line) for line in output.splitlines() if "ms" in line.split()) <= 80
    found = read_verification(Path(FILE))
    assert found.cases == ("attention-causal",) and found.card.capability == "8.0"
    assert found.cuda[0].peak_allocated == found.null[0].peak_allocated > 0
    assert len(found.cuda[0].step_seconds) == 10 and found.null[0].step_seconds is None

    doubled = replace(found.cuda[0], peak_allocated=2 * found.cuda[0].peak_allocated)
    write_verification(Path(FILE), replace(found, cuda=(doubled,)))
    assert main(["verify", "--against", FILE]) == 1
    assert "-50.000%" in capsys.readouterr().out


@pytest.mark.slow
def test_it_ends_on_time_and_names_what_is_left(on_a_card, monkeypatch, capsys):
    monkeypatch.setattr(verify, "CASES", {"stuck": lambda device: time.sleep(600)})
    monkeypatch.setattr(verify, "SECONDS", 1.0)
    start = time.monotonic()
    assert main(["verify"]) == 1
    assert time.monotonic() - start < 60
    assert "memkit verify --only stuck" in capsys.readouterr().out
    assert read_verification(Path(FILE)).unfinished == ("stuck",)


def test_every_library_step_is_a_case():
    functions = {n for n, case in verify_file.CASES.items() if not isinstance(case, memkit.Case)}
    assert functions == STEPS.keys()


def test_only_bitsandbytes_cases_are_left_out_without_optional_packages(monkeypatch):
    monkeypatch.setattr(verify_file, "library_versions", lambda: {"bitsandbytes": None})
    assert list(filter(verify_file.missing_package, verify.CASES)) == ["adamw8bit", "lora-nf4"]


@pytest.mark.parametrize(
    ("peak", "allowance", "expected"),
    [
        (998, None, "agrees"),
        (900, None, "DIFFERS"),
        (900, 100, "in range"),
        (900, 90, "DIFFERS"),
        (1100, 500, "DIFFERS"),
        (None, None, "FAILED"),
    ],
)
def test_a_range_agrees_only_if_it_holds_the_real_peak(result, peak, allowance, expected):
    played = replace(result, peak_allocated=peak, workspace_allowance=allowance)
    assert verify.verdict(replace(result, peak_allocated=1000), played) == expected


def test_the_file_hides_the_home_folder_and_replaces_no_earlier_one(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    failed = replace(result, status="error", message='File "/home/someone/a.py"')
    card, sides = find_gpu("a100-80gb"), {"cuda": (failed,), "null": (failed,)}
    found = Verification(card=card, driver_cuda=13000, unfinished=(), cases=("fft",), **sides)
    write_verification(unused_file(card), found)
    assert read_verification(Path(FILE)).cuda[0].message == 'File "~/a.py"'
    assert unused_file(card).name == FILE.replace(".json", "-2.json")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "resnet"], "unknown case 'resnet'; choose from"),
        (["--against", str(ROOT / "tests/data/measurement-schema-1.json")], "names no card"),
        (["--json", str(ROOT / "README.md")], "would be lost"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, words, capsys):
    assert main(["verify", *arguments]) == 2
    assert words in capsys.readouterr().err
