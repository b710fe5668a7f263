import os
import subprocess

import pytest

import memkit
from memkit.backends.installed import installed_torch
from memkit.backends.null.runtime import PROFILE_VARIABLE, describe_card
from memkit.backends.selection import select_backend
from memkit.run.launch.environment import preload_environment
from tests.conftest import ok


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CXX", "")


@pytest.mark.slow
def test_without_a_gpu_auto_plays_an_a100_and_says_why(null, no_gpu):
    result = ok(memkit.measure(memkit.Case("transformer-small"), steps=1))
    assert (result.environment.backend, result.environment.gpu) == ("null", "a100-80gb")
    assert "cuda backend cannot run" in result.environment.backend_reason


@pytest.mark.slow
def test_auto_falls_back_to_the_cpu_only_with_a_warning(no_gpu, no_compiler):
    with pytest.warns(UserWarning, match="null backend cannot run"):
        assert memkit.measure(lambda device: lambda: None).environment.backend == "cpu"


def test_a_named_gpu_never_falls_back(no_compiler):
    with pytest.raises(memkit.BackendUnavailableError, match="null backend cannot run"):
        select_backend(gpu="rtx4090")


def test_the_cuda_backend_without_a_gpu_is_an_error(no_gpu):
    with pytest.raises(memkit.BackendUnavailableError, match="cuda backend cannot run"):
        select_backend("cuda")


@pytest.mark.parametrize(("name", "gpu"), [("gpu", None), ("cpu", "t4"), ("cuda", "t4")])
def test_a_contradictory_choice_is_refused(name, gpu):
    with pytest.raises(ValueError, match="null"):
        select_backend(name, gpu)


def test_a_v100_runs_only_where_torch_has_kernels_for_it(null):
    case = memkit.Case("transformer-small")
    if installed_torch().cuda_major >= 13:
        with pytest.raises(memkit.BackendUnavailableError, match="no kernels for v100"):
            memkit.measure(case, gpu="v100")
    else:
        result = memkit.measure(case, gpu="v100")
        assert result.status == "ok" or "no kernels for v100" in result.message


@pytest.mark.slow
def test_the_cuda_backend_gives_the_null_backends_bytes_and_adds_times(null, monkeypatch):
    """No GPU takes part: the C library stands in for the driver, below the cuda backend's code."""
    pytest.importorskip("bitsandbytes")
    case = memkit.Case("transformer-small", "paged-adamw8bit")
    expected = ok(memkit.measure(case, backend="null"))
    for name, value in preload_environment(null.library, os.environ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(PROFILE_VARIABLE, describe_card(null.profile, 80))
    result = ok(memkit.measure(case))
    assert (result.environment.backend, result.environment.gpu) == ("cuda", null.profile.name)
    assert (result.peak_allocated, result.phase_peaks) == (
        expected.peak_allocated,
        expected.phase_peaks,
    )
    assert result.peak_managed == expected.peak_managed > 0
    assert len(result.step_seconds) == 10 and result.peak_rss > 0
    assert (expected.step_seconds, expected.peak_rss) == (None, None)


@pytest.mark.slow
def test_an_installed_driver_is_never_loaded_by_a_null_worker(null, tmp_path, monkeypatch):
    source = tmp_path / "driver.c"
    source.write_text(
        "void abort(void); __attribute__((constructor)) void loaded(void) { abort(); }"
    )
    for name in ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / name], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert ok(memkit.measure(memkit.Case("transformer-small"), gpu="t4")).peak_allocated > 0
