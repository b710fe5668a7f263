import json

import pytest

import memkit
from memkit.cli import main
from memkit.common.reading import read_json
from memkit.records.results_file import parse_results

MODEL = "transformer-small"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results(path):
    return list(parse_results(read_json(path), path).values())


@pytest.mark.slow
def test_axes_are_crossed_into_a_file_that_every_reader_opens(null, python, tmp_path, capsys):
    axes = ["--dtype", "float32,bf16", "--checkpointing", "off,on", "--seq", "1k", "--gpu", "4090"]
    assert main(["bench", MODEL, *axes, "--benchmark-json", "a.json"]) == 0
    table, found = capsys.readouterr().out, results(tmp_path / "a.json")
    assert [(r.case.dtype, r.case.checkpointing, r.case.seq) for r in found] == [
        (dtype, checkpointing, 1024)
        for dtype in ("fp32", "bf16")
        for checkpointing in (False, True)
    ]
    assert found[3].peak_allocated == memkit.measure(found[3].case, gpu="rtx4090").peak_allocated
    assert "adamw, bf16 +ckpt *" in table and "adamw, fp32 +ckpt *" not in table
    rows = json.loads((tmp_path / "a.json").read_text())["benchmarks"]
    assert [row["stats"]["data"] for row in rows] == [[r.worker_seconds] for r in found]
    assert main(["compare", "a.json", "a.json"]) == main(["report", "a.json"]) == 0
    assert "bench[" in python("-m", "pytest_benchmark", "compare", "a.json").stdout


@pytest.mark.slow
def test_the_default_set_suits_an_old_card_and_shows_what_offload_costs(null, tmp_path):
    assert main(["bench", MODEL, "--gpu", "t4", "--steps=1", "--benchmark-json"]) == 0
    found = [r for r in results(tmp_path / "benchmark.json") if r.status == "ok"]
    assert {r.case.dtype for r in found} == {"amp-fp16", "fp16"}
    assert all((r.work.transfer_bytes > 2**20) == bool(r.case.offload) for r in found)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["absent/config.json"], 2, "no such file"),
        (["train.py"], 2, "train.py:build"),
        ([MODEL, "--dtype", "bf17"], 2, "did you mean bf16"),
        ([MODEL, "--weights", "nf4"], 2, "train with LoRA only"),
        (["absent:build", "--dtype", "bf16"], 1, "no module 'absent'"),
        ([MODEL, "--benchmark-json", "config.json"], 2, "would be lost"),
    ],
)
def test_a_mistake_is_named_and_costs_no_file(null, tmp_path, capsys, arguments, status, message):
    files = {"config.json": '{"model_type": "llama"}', "old.json": '{\n  "machine_info": {}}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert main(["bench", "--benchmark-json=old.json", *arguments]) == status
    assert message in capsys.readouterr().err
    assert {name: (tmp_path / name).read_text() for name in files} == files
