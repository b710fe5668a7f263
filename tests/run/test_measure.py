import os
import threading
import time

import pytest
import torch

import memkit
from memkit.backends.selection import select_backend
from memkit.compat.profiler import is_profiling
from memkit.run.runs import Run, Schedule
from tests.conftest import ok

MIB = 2**20
KEPT = []


def keeping(mebibytes):
    def workload(device):
        KEPT.append(torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device))
        return lambda: {"pid": os.getpid()}

    return workload


def test_cases_do_not_see_each_other_in_either_order(backend):
    results = memkit.sweep([keeping(100), keeping(10), keeping(100)], backend=backend)
    assert [result.peak_allocated for result in results] == [100 * MIB, 10 * MIB, 100 * MIB]
    assert len({os.getpid(), *(result.metrics["pid"] for result in results)}) == 4


@pytest.mark.slow
def test_two_runs_give_identical_bytes_also_in_reverse(backend):
    dtypes = ["fp32", "bf16", "amp-fp16"]
    cases = [memkit.Case("transformer-small", o, d) for o in ("adamw", "sgd") for d in dtypes]

    def sizes(order):
        results = map(ok, memkit.sweep(order, backend=backend, steps=2))
        return [(r.peak_allocated, r.peak_reserved, r.phase_peaks, r.caveats) for r in results]

    assert sizes(cases) == sizes(cases[::-1])[::-1]


def test_all_13_steps_run_so_a_late_peak_is_found(backend):
    def workload(device):
        taken = []

        def step():
            taken.append(None)
            torch.empty({2: 32, 13: 16}.get(len(taken), 1) * MIB, dtype=torch.uint8, device=device)
            return {"steps": len(taken), "tensor": torch.ones(1), "diverged": float("nan")}

        return step

    result = ok(memkit.measure(workload, backend=backend))
    assert result.metrics == {"steps": 13, "diverged": None}
    assert (result.peak_allocated, result.steady_peak_allocated) == (32 * MIB, 16 * MIB)


def test_what_a_step_returns_is_not_kept_for_the_next(backend):
    def workload(device):
        return lambda: torch.empty(MIB, dtype=torch.uint8, device=device)

    assert memkit.measure(workload, backend=backend).peak_allocated == MIB


@pytest.mark.slow
def test_cpu_steps_are_timed_in_a_pass_without_the_profiler():
    def workload(device):
        # A counted step fails the check below; an uncounted one cannot be quicker than its sleep.
        return lambda: None if is_profiling() else time.sleep(0.02)

    result = ok(memkit.measure(workload, backend="cpu", steps=3))
    assert len(result.step_seconds) == 3 and min(result.step_seconds) >= 0.02


def test_the_clock_is_read_only_after_the_device_has_finished(monkeypatch):
    from memkit.backends.devices import Device
    from memkit.worker import loop

    events = []
    device = Device()
    device.synchronize = lambda: events.append("wait")
    monkeypatch.setattr(loop.time, "perf_counter", lambda: events.append("clock") or 0.0)
    loop.run_step(lambda: events.append("step"), device)
    assert events == ["wait", "clock", "step", "wait", "clock"]


@pytest.mark.slow
def test_a_workers_rss_is_its_own():
    def idle(device):
        return lambda: None

    def filling(device):
        return lambda: torch.ones(200 * MIB, dtype=torch.uint8)

    before = memkit.measure(idle, backend="cpu").peak_rss
    ballast = b"x" * (400 * MIB)
    filled, after = memkit.sweep([filling, idle], backend="cpu", steps=1, warmup=0)
    assert abs(after.peak_rss - before) < 20 * MIB < len(ballast)
    assert filled.peak_rss - before == pytest.approx(200 * MIB, abs=30 * MIB)


def test_null_workers_run_side_by_side(null, tmp_path):
    if null.parallel_workers() < 2:
        pytest.skip("needs two cores")

    def meeting(mine, theirs):
        def workload(device):
            (tmp_path / mine).touch()
            while not (tmp_path / theirs).exists():
                time.sleep(0.01)
            return lambda: None

        return workload

    results = memkit.sweep([meeting("a", "b"), meeting("b", "a")], backend="null", timeout=30)
    assert [result.status for result in results] == ["ok", "ok"]


@pytest.mark.slow
def test_a_worker_has_the_callers_present_folder_path_and_environment(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("SIZE = 3")
    (tmp_path / "size").write_text("5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE_SIZE", "7")

    def workload(device):
        import late_module

        with open("size") as file:
            product = late_module.SIZE * int(file.read()) * int(os.environ["LATE_SIZE"])
        return lambda: {"product": product}

    assert memkit.measure(workload, backend="cpu").metrics == {"product": 105}


NOTEBOOK = """
import sys, memkit
SIZE = 1024
def make(device):
    import torch
    return torch.empty(SIZE, device=device)
class Workload:
    def __call__(self, device):
        return lambda: make(device)
results = memkit.sweep([Workload(), lambda device: lambda: make(device)], backend="cpu")
print([(r.peak_allocated, r.environment.start_method) for r in results], "torch" in sys.modules)
"""


@pytest.mark.slow
def test_code_that_exists_in_no_file_runs_and_the_caller_needs_no_torch(python):
    assert python("-c", NOTEBOOK).stdout.strip() == f"{[(4096, 'fork')] * 2} False"


@pytest.mark.slow
def test_spawned_and_forked_null_workers_agree(null, monkeypatch):
    case = memkit.Case("transformer-small", dtype="amp-fp16")
    forked = ok(memkit.measure(case, backend="null"))
    monkeypatch.setenv("MEMKIT_START_METHOD", "spawn")
    spawned = ok(memkit.measure(case, backend="null"))
    assert (forked.environment.start_method, spawned.environment.start_method) == ("fork", "spawn")
    assert (spawned.phase_peaks, spawned.peak_reserved) == (
        forked.phase_peaks,
        forked.peak_reserved,
    )


@pytest.mark.slow
def test_a_server_that_has_touched_cuda_spawns_instead(null, tmp_path, monkeypatch):
    from memkit.backends.null.runtime import PROFILE_VARIABLE, describe_card

    (tmp_path / "sitecustomize.py").write_text("import torch; torch.cuda.is_available()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # Lightning sets it
    monkeypatch.setenv(PROFILE_VARIABLE, describe_card(null.profile, 80))
    assert ok(memkit.measure(keeping(1), backend="null")).environment.start_method == "spawn"


@pytest.mark.parametrize(
    ("workload", "settings", "hint"),
    [
        ("adamw", {}, "memkit.Case"),
        (keeping(1), {"steps": 0}, "steps must be at least 1"),
        (keeping(1), {"warmup": -1}, "warmup must be at least 0"),
        (keeping(1), {"timeout": 0}, "None for no limit"),
        (lambda device, lock=threading.Lock(): None, {}, "rather than capturing"),  # noqa: B008
    ],
)
@pytest.mark.slow
def test_bad_arguments_raise_before_anything_runs(workload, settings, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        memkit.measure(workload, backend="cpu", **settings)


def test_a_cpu_job_shares_the_cores_with_null_jobs_and_not_with_another(null, tmp_path):
    if null.parallel_workers() < 2:
        pytest.skip("needs two cores")

    def waiting(device):
        while not (tmp_path / "null has run").exists():
            time.sleep(0.01)
        return lambda: None

    def signalling(device):
        assert not (tmp_path / "second").exists()
        (tmp_path / "null has run").touch()
        return lambda: None

    second = lambda device: (tmp_path / "second").touch  # noqa: E731
    runs = [Run(workload, Schedule(timeout=60)) for workload in (waiting, second, signalling)]
    for run, backend in zip(runs, [select_backend("cpu")] * 2 + [null], strict=True):
        run.start(backend)
    assert [run.result().status for run in runs] == ["ok"] * 3
