import os
import subprocess
import sys

import pytest
import torch

import memkit
from memkit.backends.extensions import EXTENSION, find_cxx
from memkit.backends.null.build import RUNTIME, ensure_built
from memkit.compat import profiler
from tests.conftest import ROOT, ok

BUILD = "from memkit.backends.null.build import ensure_built; print(ensure_built())"


@pytest.fixture
def cache(null, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMKIT_CACHE_DIR", str(tmp_path / "a cache"))
    monkeypatch.setenv("CXX", "")
    return tmp_path / "a cache"


@pytest.mark.slow
def test_concurrent_first_uses_compile_once_and_share_the_result(cache, tmp_path, monkeypatch):
    compiler = tmp_path / "counting-cc"
    compiler.write_text(f'#!/bin/sh\necho run >> "{tmp_path}/runs"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    command = [sys.executable, "-c", BUILD]
    starts = [
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(4)
    ]
    assert {start.communicate()[0].strip() for start in starts} == {str(ensure_built())}
    assert (tmp_path / "runs").read_text().count("run") == 3  # the stubs, the runtime and NVML


@pytest.mark.slow
def test_without_a_cxx_compiler_the_figures_are_the_same(null, monkeypatch):
    cases = [
        memkit.Case("transformer-small", "automagic3", "amp-fp16", checkpointing=True),
        memkit.Case("gpt-micro", "adamw-foreach", "bf16", lora_rank=2, offload=0.5),
    ]

    def figures():
        results = map(ok, memkit.sweep(cases, backend="null", steps=6))
        return [(r.phase_peaks, r.peak_reserved, r.attribution.peak, *r.caveats) for r in results]

    quick = figures()
    monkeypatch.setenv("CXX", "")
    for plain, expected in zip(figures(), quick, strict=True):
        (missing,) = set(plain[3:]) - set(expected[3:])
        assert "nor its time estimated, as no C++ compiler was found" in missing.message
        assert tuple(each for each in plain if each is not missing) == expected


@pytest.mark.slow
def test_the_cpus_events_are_the_same_when_read_natively(on_device):
    def both_ways(device):
        def changes():
            profiler.start_recording_cpu_memory()
            (torch.ones(8, 100, requires_grad=True) @ torch.ones(100, 3)).sum().backward()
            return profiler.stop_recording_cpu_memory()

        plain = changes()
        profiler.read_events_with(EXTENSION.load())
        return plain, changes()

    if find_cxx() is None:
        pytest.skip("there is no C++ compiler")
    plain, native = on_device(both_ways)
    assert plain == native and {3200, -3200} <= set(native)


@pytest.mark.slow
def test_a_damaged_cache_is_built_again(cache):
    library = ensure_built() / RUNTIME
    size = library.stat().st_size
    for left in (0, size // 2):
        os.truncate(library, left)
        assert (ensure_built() / RUNTIME).stat().st_size == size


def test_a_failed_build_quotes_the_compiler_and_leaves_nothing_to_load(cache, monkeypatch):
    monkeypatch.setenv("CC", "cc --no-such-flag")
    with pytest.raises(memkit.BackendUnavailableError, match="no-such-flag"):
        ensure_built()
    assert [name for name in os.listdir(cache) if not name.endswith(".lock")] == []


def test_an_unusable_cache_folder_names_the_setting_that_moves_it(cache):
    cache.write_text("a file")
    with pytest.raises(memkit.BackendUnavailableError, match="MEMKIT_CACHE_DIR"):
        ensure_built()


def test_a_full_disk_is_named_and_not_remembered(cache, tmp_path, monkeypatch, capsys):
    compiler = tmp_path / "full-cc"
    compiler.write_text(
        '#!/bin/sh\necho "ld: final link failed: No space left on device" >&2\nexit 1'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(memkit.BackendUnavailableError, match=r"is full; .* MEMKIT_CACHE_DIR"):
        ensure_built()
    assert EXTENSION.ensure_built() is None and "is full" in capsys.readouterr().err
    assert [name for name in os.listdir(cache) if not name.endswith(".lock")] == []


def test_an_extension_that_was_cut_short_is_built_again(cache, tmp_path, monkeypatch):
    compiler = tmp_path / "quick-c++"
    compiler.write_text('#!/bin/sh\nfor last; do :; done\necho "the whole library" > "$last"')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    cache.mkdir()
    os.truncate(EXTENSION.ensure_built(), 9)
    assert EXTENSION.ensure_built().read_text() == "the whole library\n"
    assert EXTENSION.load() is None and "cannot be loaded" in EXTENSION.why_not_built()


def test_the_shortcut_is_loaded_and_takes_calls_past_python(on_null):
    if find_cxx() is None:
        pytest.skip("needs a C++ compiler")

    def calls_of_the_wrapper(device):
        x, calls = torch.empty(2**20, device=device), []
        sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code.co_name)))
        x.exp()  # unknown, so there is nothing to compute
        known = torch.ones(1, device=device).mul_(3)  # in place
        known + 1
        sys.setprofile(None)
        return calls.count(("call", "dispatch"))

    assert on_null(calls_of_the_wrapper) == 1
