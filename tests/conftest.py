import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import memkit
from memkit.backends.installed import installed_torch
from memkit.backends.null.runtime import COUNT_VARIABLE, PROFILE_VARIABLE, describe_card
from memkit.backends.selection import select_backend
from memkit.run.launch.environment import preload_environment
from memkit.run.pickling import pickle_workload
from memkit.run.runs import run_job
from memkit.worker.protocol import Job, Loop

ROOT = Path(__file__).parent.parent

# Expected figures include cuBLAS's workspaces, which torch 2.16 keeps only on request.
os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")

# Tests run side by side, where OpenMP's spinning threads only slow each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Else pytest-benchmark, in the runs that tests start, takes itself for an xdist worker.
os.environ.pop("PYTEST_XDIST_WORKER", None)

# As if this environment were activated, since a command gets the `python` of the search path.
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if not {"null", "backend", "python"}.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)  # it starts a process


@pytest.fixture(scope="session")
def null(can_play):
    return can_play


@pytest.fixture(scope="session")
def can_play():
    """For a test that names cards, and starts nothing on them.

    Skips only where the null backend is impossible; a build that fails is an error.
    """
    if sys.platform != "linux" or installed_torch().cuda is None:
        pytest.skip("the null backend needs Linux and torch's CUDA build")
    return select_backend("null")


def run_in_worker(function, backend):
    """Calls `function(torch.device)` in a worker, with no probe on. Gives its value and caveats."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "value")

        def workload(device):
            file.write_bytes(pickle.dumps(function(device)))
            return lambda: None

        loop = Loop(pickle_workload(workload), warmup=0, steps=1)
        only_time = {"count_memory": False, "time_steps": True}
        result = run_job(Job(loop, backend, 300, import_path=tuple(sys.path), **only_time))
        assert result.status == "ok", result.message
        return SimpleNamespace(value=pickle.loads(file.read_bytes()), caveats=result.caveats)


@pytest.fixture
def on_null(null):
    """Calls `function(torch.device)` on the null device and returns its result."""
    return lambda function, gpu=None: run_in_worker(function, select_backend("null", gpu)).value


@pytest.fixture(params=["cpu", "null"])
def backend(request):
    if request.param == "null":
        request.getfixturevalue("null")
    return request.param


@pytest.fixture
def on_device(backend):
    """Like `on_null`, once on the CPU and once on the null device."""
    chosen = select_backend(backend)
    return lambda function: run_in_worker(function, chosen).value


def reference(name):
    """Figures from elsewhere. tests/data/reference/README.md says where from."""
    return json.loads((ROOT / "tests" / "data" / "reference" / name).read_text())


@pytest.fixture
def python(tmp_path):
    """Runs a fresh interpreter in an empty folder."""

    def run(*arguments, check=True, stdin="", **variables):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            input=stdin,
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def run(python, tmp_path):
    """Saves a script as train.py, and gives what `memkit run` printed and its JSON."""

    def call(script, *options, target=("train.py",), **more):
        (tmp_path / "train.py").write_text(script)
        (tmp_path / "r.json").unlink(missing_ok=True)
        done = python(
            "-m", "memkit", "run", "--json=r.json", *options, *target, check=False, **more
        )
        assert (tmp_path / "r.json").exists(), done.stderr
        return done, json.loads((tmp_path / "r.json").read_text())

    return call


@pytest.fixture
def pretend_cuda(null):
    """Variables that make the C library a driver with two cards. No GPU takes part."""
    cards = {PROFILE_VARIABLE: describe_card(null.profile, 80), COUNT_VARIABLE: "2"}
    return preload_environment(null.library, {}) | cards | {"CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture(autouse=True)
def same_start(monkeypatch):
    """Whatever ran before, and wherever the tests run."""
    for name in ("GITHUB_STEP_SUMMARY", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def ok(result: memkit.Measurement):
    assert result.status == "ok", result.message
    return result


def needs_torch(release, reason):
    return pytest.mark.skipif(
        tuple(map(int, installed_torch().version.split(".")[:2])) < release, reason=reason
    )


needs_forward_lines = needs_torch((2, 11), "the allocator's history has no line of the forward")
