import ctypes
import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import memkit
from tests.conftest import ROOT, ok

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


def fine(device):
    return lambda: torch.empty(1024, device=device)


def raising(device):
    raise KeyError("no such layer")


def huge(device):
    return lambda: torch.empty(2**50, dtype=torch.uint8, device=device)


def sleeping(device):
    time.sleep(600)


FAILURES = [
    (huge, "oom", "allocate"),
    (raising, "error", 'raise KeyError("no such layer")'),
    (lambda device: None, "error", "must return a function"),
    (lambda device: sys.exit(3), "error", "SystemExit: 3"),
    (lambda device: memkit.measure(fine, backend="cpu"), "error", "inside a worker"),
    (lambda device: ctypes.string_at(0), "crashed", "SIGSEGV"),
    (lambda device: os.kill(os.getpid(), signal.SIGKILL), "crashed", "SIGKILL"),
    (lambda device: os._exit(0), "crashed", "exited with status 0"),
]


@pytest.mark.slow
def test_each_kind_of_failure_is_a_status_and_the_run_goes_on(backend):
    *failed, last = memkit.sweep([*(row[0] for row in FAILURES), fine], backend=backend)
    for result, (_, status, words) in zip(failed, FAILURES, strict=True):
        assert result.status == status and words in result.message, result.message
        assert result.peak_allocated is result.peak_rss is result.step_seconds is None
        assert result.worker_seconds > 0
    assert ok(last).peak_allocated == 4096


@pytest.mark.slow
def test_a_timeout_says_where_the_worker_was(backend):
    stuck, after = memkit.sweep([sleeping, fine], backend=backend, timeout=3)
    assert stuck.status == "timeout" and "in sleeping" in stuck.message
    assert after.status == "ok"


@pytest.mark.slow
def test_losing_the_server_costs_only_the_case_that_was_running():
    def killing_the_server(device):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    results = memkit.sweep([fine, killing_the_server, fine], backend="cpu")
    assert [result.status for result in results] == ["ok", "crashed", "ok"]


@pytest.mark.slow
def test_a_server_that_cannot_start_reports_why(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise RuntimeError('broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = memkit.measure(fine, backend="cpu")
    assert result.status == "crashed" and "broken installation" in result.message


def test_output_cannot_corrupt_a_result_and_is_passed_on(backend, capfd):
    def noisy(device):
        print('{"ended": "0", "code": 1}', "x" * 2**22)
        os.write(1, b"\xff\x00\x80")
        os.write(2, b"last words")
        if device.type == "cuda":  # on the CPU a workload is set up twice
            os.closerange(0, 256)
        return fine(device)

    assert ok(memkit.measure(noisy, backend=backend)).peak_allocated == 4096
    printed = capfd.readouterr()
    assert printed.out == "" and "last words" in printed.err


def test_a_missing_optional_package_is_unsupported_by_name(tmp_path, monkeypatch):
    (tmp_path / "prodigyopt.py").write_text("raise ModuleNotFoundError(name='prodigyopt')")
    monkeypatch.syspath_prepend(tmp_path)
    result = memkit.measure(memkit.Case("transformer-small", "prodigy"), backend="cpu")
    assert result.status == "unsupported" and "pip install prodigyopt" in result.message


CALLER = """
import memkit, os, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def workload(device):
    child = subprocess.Popen(["sleep", "600"])
    with open("pids.part", "w") as file:
        print(os.getpid(), child.pid, os.getppid(), file=file)
    os.rename("pids.part", "pids")
    time.sleep(600)
try:
    memkit.sweep([workload] * 3, backend="cpu")
except KeyboardInterrupt:
    print(memkit.measure(lambda device: lambda: None, backend="cpu").status)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("how", "method"), [("SIGINT", "fork"), ("SIGKILL", "fork"), ("SIGKILL", "spawn")]
)
@pytest.mark.slow
def test_an_interrupted_or_killed_caller_leaves_no_process_and_no_file(tmp_path, how, method):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    variables = {"PYTHONPATH": str(ROOT), "MEMKIT_START_METHOD": method, "TMPDIR": str(scratch)}
    with subprocess.Popen(
        [sys.executable, "-c", CALLER],
        cwd=tmp_path,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
    ) as caller:
        wait_until((tmp_path / "pids").exists)
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        caller.send_signal(getattr(signal, how))
        assert caller.communicate(timeout=120)[0] == (b"ok\n" if how == "SIGINT" else b"")
    wait_until(lambda: not any(map(is_alive, pids)))
    assert list(scratch.glob("memkit-*")) == []


@pytest.mark.slow
def test_a_worker_that_cannot_report_its_timeout_is_killed_and_still_says_where(null):
    def keeping_the_gil(device):
        ctypes.PyDLL(None).sleep(600)

    result = memkit.measure(keeping_the_gil, backend="null", timeout=2)
    assert result.status == "timeout" and "in keeping_the_gil" in result.message


def test_a_full_temporary_folder_is_named(monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("memkit.run.launch.fork.write_pickle", no_room)
    result = memkit.measure(fine, backend="cpu")
    assert result.status == "error" and "is full" in result.message and "TMPDIR" in result.message


def test_a_fork_that_runs_on_does_not_end_its_parents_job(null):
    def workload(device):
        if os.fork() == 0:
            raise SystemExit
        os.wait()
        time.sleep(0.2)
        return lambda: {"done": 1}

    assert memkit.measure(workload, backend="null").metrics == {"done": 1}
