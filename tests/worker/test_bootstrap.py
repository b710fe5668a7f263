"""Processes that memkit did not start itself."""

import shlex
import shutil
import sys

import pytest

import memkit
from tests.conftest import ROOT, ok

MIB = 2**20


def measure(*words):
    return memkit.measure(memkit.Command(words), backend="null")


@pytest.mark.slow
def test_a_python_under_a_shell_joins_and_a_helper_of_its_own_changes_nothing(null, tmp_path):
    (tmp_path / "train.py").write_text(
        "import subprocess, sys, torch\n"
        "subprocess.run([sys.executable, '-c', 'pass'], check=True)\n"
        f"torch.empty({MIB}, device='cuda')\n"
    )
    line = f"cd {shlex.quote(str(tmp_path))} && {shlex.quote(sys.executable)} train.py && true"
    assert ok(measure("sh", "-c", line)).peak_allocated == 4 * MIB


def test_another_sitecustomize_still_runs(null, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("STATUS = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sitecustomize; raise SystemExit(sitecustomize.STATUS)"
    assert measure(sys.executable, "-c", code).message == "the script exited with 7"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("1 / 0", ("error", "ZeroDivisionError: division by zero")),
        (  # as pytest leaves an expected failure
            "import sys\ndef test():\n try: 1 / 0\n except Exception as e:\n"
            "  sys.last_value, sys.last_traceback = e, e.__traceback__\ntest()",
            ("unsupported", "the script never imported torch"),
        ),
    ],
    ids=["uncaught", "caught"],
)
def test_only_an_uncaught_exception_fails_a_script(null, code, expected):
    result = measure(sys.executable, "-c", code)
    assert (result.status, result.message) == expected


@pytest.mark.slow
def test_a_worker_has_the_callers_memkit_whatever_else_is_on_the_path(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "memkit", tmp_path / "memkit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    here = memkit.__file__

    def workload(device):
        return lambda: {"same": int(sys.modules["memkit"].__file__ == here)}

    assert ok(memkit.measure(workload, backend="cpu")).metrics == {"same": 1}
