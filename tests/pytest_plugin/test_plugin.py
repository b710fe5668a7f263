import json

import pytest

TESTS = """
import time
import pytest

def sleeper(device):
    return lambda: time.sleep(0.01)

def hog(device):
    import torch
    return lambda: torch.empty(2**50, dtype=torch.uint8, device=device)

def test_ok(memory_benchmark):
    assert memory_benchmark(sleeper, steps=4).peak_allocated == 0

def test_oom_allowed(memory_benchmark):
    assert memory_benchmark(hog, allow_oom=True).status == "oom"

def test_oom(memory_benchmark):
    memory_benchmark(hog)

def test_error(memory_benchmark):
    memory_benchmark(lambda device: 1 / 0, allow_oom=True)
"""


@pytest.fixture
def run_pytest(python, tmp_path):
    def run(*arguments, tests=TESTS):
        (tmp_path / "test_it.py").write_text(tests)
        return python("-m", "pytest", "-p", "memkit.pytest_plugin", *arguments, check=False)

    return run


def rows(path):
    return {row["name"]: row for row in json.loads(path.read_text())["benchmarks"]}


@pytest.mark.slow
def test_every_case_reaches_the_json_and_statistics_are_step_times(run_pytest, tmp_path):
    done = run_pytest("--memkit-backend", "cpu", "--import-mode=importlib", "--benchmark-json")
    assert "2 failed, 2 passed" in done.stdout and "ZeroDivisionError" in done.stdout
    written = rows(tmp_path / "benchmark.json")
    statuses = [row["extra_info"]["memkit"]["status"] for row in written.values()]
    assert statuses == ["ok", "oom", "oom", "error"]
    timed, failed = written["test_ok"], written["test_error"]
    assert timed["stats"]["data"] == timed["extra_info"]["memkit"]["step_seconds"]
    assert (timed["stats"]["rounds"], timed["extra_info"]["timing"]) == (4, "device")
    assert (failed["stats"]["rounds"], failed["extra_info"]["timing"]) == (1, "host")


@pytest.mark.slow
def test_host_time_on_null_is_labelled_in_the_json_and_absent_from_the_terminal(
    null, run_pytest, tmp_path
):
    done = run_pytest("-k", "test_ok", "--memkit-gpu", "t4", "--benchmark-json=out.json")
    row = rows(tmp_path / "out.json")["test_ok"]
    assert row["extra_info"]["timing"] == "host" and "not a step time" in row["group"]
    assert row["extra_info"]["memkit"]["step_seconds"] is None
    assert "(null backend, t4)" in done.stdout and "Name (time in" not in done.stdout


@pytest.mark.parametrize("path", ["test_it.py", ".", "missing/out.json", "notes.txt"])
@pytest.mark.slow
def test_a_json_path_that_would_lose_something_stops_the_run_first(run_pytest, tmp_path, path):
    (tmp_path / "notes.txt").write_text("mine")
    done = run_pytest("--memkit-backend", "cpu", "--benchmark-json", path)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "cannot write" in done.stderr
    assert (tmp_path / "test_it.py").read_text() == TESTS
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_unknown_gpu_stops_the_run_with_the_known_ones(run_pytest):
    done = run_pytest("--memkit-gpu", "rtx9090")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "rtx4090" in done.stderr


def test_the_plugin_is_inert_in_a_project_that_does_not_use_it(run_pytest):
    tests = """
import sys
def test_plain(benchmark):
    benchmark.pedantic(int)
    assert not {"torch", "memkit.run"} & set(sys.modules)
"""
    done = run_pytest(tests=tests)
    assert done.returncode == 0 and "Name (time in" in done.stdout
    assert "= memkit =" not in done.stdout


MATRIX = """
import pytest

@pytest.mark.matrix(
    model="gpt-micro", dtype=["fp32", "bfloat16"], batch=(1, 2), default=[{"dtype": "bf16"}]
)
def test_net(case, memory_benchmark):
    memory_benchmark(case, warmup=1, steps=1)

@pytest.mark.matrix("another plugin's")
def test_other():
    pass
"""


@pytest.mark.slow
def test_a_project_declares_a_matrix_with_no_conftest(null, run_pytest, tmp_path):
    done = run_pytest("--strict-markers", "--memkit-gpu=t4", "--benchmark-json", tests=MATRIX)
    assert done.returncode == 0, done.stdout
    names = ["test_net[adamw-bf16-1x16]", "test_net[adamw-bf16-2x16]"]
    assert list(rows(tmp_path / "benchmark.json")) == names
    options = ["--co", "-q", "--memkit-matrix=full", "--memkit-model=net.py:build"]
    listed = run_pytest(*options, tests=MATRIX).stdout
    assert listed.count("test_net[net:build-adamw-") == 4


def test_a_conftest_that_expands_the_mark_itself_and_a_misspelt_axis(run_pytest, tmp_path):
    done = run_pytest("--co", "--memkit-backend=cpu", tests=MATRIX.replace("batch=", "bacth="))
    assert "unknown axis 'bacth' (did you mean batch?)" in done.stdout
    (tmp_path / "conftest.py").write_text(
        "def pytest_generate_tests(metafunc):\n"
        "    if 'case' in metafunc.fixturenames:\n"
        "        metafunc.parametrize('case', ['its own'])\n"
    )
    done = run_pytest("--co", "-q", "--memkit-backend=cpu", tests=MATRIX)
    assert done.returncode == 0 and "test_net[its own]" in done.stdout
