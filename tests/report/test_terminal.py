import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import memkit
from memkit.catalog.gpus import gpu_profiles
from memkit.cli import main
from memkit.report.measurement import render_measurement
from memkit.report.prediction import render_prediction
from memkit.report.terminal import render_table
from tests.formula.test_predict import LLAMA_8B
from tests.samples import GIB, attributed, write_results

NAMES = st.text("ab 漢[", min_size=1, max_size=150)
FIGURES = st.integers(0, 10**9).map(lambda number: f"{number}.25 GiB")


@given(st.integers(1, 12).flatmap(lambda n: st.lists(st.tuples(NAMES, *[FIGURES] * n), min_size=1)))
def test_any_table_fits_and_keeps_every_figure_whole(rows):
    header = ["name", *(f"figure number {index}" for index in range(1, len(rows[0])))]
    with mock.patch.dict(os.environ, COLUMNS="80"):
        text = render_table("title", header, rows)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert all(figure in text for row in rows for figure in row[1:])


def test_a_table_that_goes_on_below_names_its_rows_again(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    text = render_table("t", ["name", "a", "empty", "b"], [["row", "1" * 10, "-", "2" * 10]])
    assert [line.split() for line in text.splitlines() if "--" not in line] == [
        *(["t"], ["name", "a"], ["row", "1" * 10]),
        *([], ["name", "b"], ["row", "2" * 10]),
    ]


def test_nothing_is_folded_in_a_file_or_a_pipe(python):
    output = python("-m", "memkit", "gpus", COLUMNS="").stdout
    assert all(card.source in output for card in gpu_profiles())


@pytest.mark.parametrize("what", ["gpus", "run", "compare", "predict"])
def test_each_commands_tables_fit_80_columns(what, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    code = "loss = model(torch.randn(8192, 2048, device='cuda')).square().mean() " * 2
    old, new = (
        attributed(size, [(3, code, size)], "Net" + ".inner" * 11) for size in (GIB, 2 * GIB)
    )
    test = "tests/test_memory.py::test_training_step_of_the_small_model[adamw-bf16]"
    if what == "gpus":
        main(["gpus"])
    elif what == "run":
        print(render_measurement(new))
    elif what == "compare":
        files = [write_results(tmp_path / f"{i}.json", {test: r}) for i, r in enumerate([old, new])]
        main(["compare", *files])
    else:
        print(render_prediction(memkit.predict(**LLAMA_8B, dp=2)))
    lines = capsys.readouterr().out.splitlines()
    assert (
        len(lines) > 8 and [line for line in lines if len(line) > 80 and "http" not in line] == []
    )
