"""cuDNN's own choice of engines, and its workspaces."""

import os
import sys

import pytest
import torch
from torch.nn import functional

import memkit
from memkit.backends.null import cudnn_trial
from memkit.backends.null.runtime import FOLDER_VARIABLE, PROFILE_VARIABLE
from memkit.catalog.gpus import find_gpu
from tests.conftest import ok

MIB = 2**20
SAMPLE, WEIGHT = 16 * MIB, 64 * 64 * 3 * 3 * 4


def convolving(batch, benchmark=False):
    def workload(device):
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cudnn.benchmark_limit = 0  # all engines, of which some need no workspace
        x = torch.empty(batch, 64, 256, 256, device=device)
        weight = torch.empty(64, 64, 3, 3, device=device)
        return lambda: functional.conv2d(x, weight, padding=1)

    return workload


def kinds(result):
    return [caveat.kind for caveat in result.caveats]


def test_a_convolution_has_cudnns_workspace_and_no_caveat(null):
    result = ok(memkit.measure(convolving(8), gpu="a100-80gb"))
    # Tensor cores want channels last, so cuDNN keeps at least the input in that layout too.
    assert 3 * 8 * SAMPLE <= result.peak_allocated < 5 * 8 * SAMPLE
    counted = 2 * 8 * SAMPLE + WEIGHT + result.largest_workspace
    assert result.peak_allocated == pytest.approx(counted, abs=2 * MIB)
    assert (result.caveats, result.workspace_allowance) == ((), None)
    major, minor, patch = map(int, result.environment.cudnn.split("."))
    assert 10000 * major + 100 * minor + patch == torch.backends.cudnn.version()


def test_a_workspace_that_does_not_fit_is_no_oom_but_an_output_is(null):
    tight, over = memkit.sweep([convolving(40), convolving(56)], gpu="a100-80gb:2GiB", steps=1)
    assert ok(tight).peak_allocated < 2 * 40 * SAMPLE + 256 * MIB
    assert kinds(tight) == ["engine-fallback"]
    assert (over.status, over.at_oom.requested) == ("oom", 56 * SAMPLE)


def test_benchmarking_counts_the_trials_and_gives_the_range_of_the_candidates(null):
    plain, timed = map(ok, memkit.sweep([convolving(8), convolving(8, True)], gpu="a100-80gb"))
    assert timed.steady_peak_allocated == plain.steady_peak_allocated
    assert kinds(timed) == ["cudnn-benchmark"] and not timed.is_lower_bound
    below, above = timed.caveats[0].message.split(" from ")[1].split(" less to ")
    assert below == memkit.format_bytes(plain.largest_workspace)
    highest = timed.steady_peak_allocated + memkit.parse_bytes(above.removesuffix(" more"))
    assert plain.peak_allocated < highest == pytest.approx(timed.peak_allocated, rel=0.01)


def test_a_cudnn_that_crashes_in_its_trial_leaves_a_lower_bound(null, tmp_path):
    def workload(device):
        from memkit.backends.null.cudnn_trial import CudnnTrial
        from memkit.backends.null.runtime import Runtime

        # The worker's own trial would find the outcome of the real cuDNN's.
        os.environ[FOLDER_VARIABLE] = str(tmp_path)
        sys.modules[CudnnTrial.__module__]._COMMAND = ("sh", "-c", "kill -SEGV $$")
        runtime = sys.kept_runtime = Runtime()
        runtime.set_cudnn_trial(CudnnTrial(find_gpu("a100-80gb")).passes)
        return convolving(1)(device)

    result = ok(memkit.measure(workload, gpu="a100-80gb"))
    assert result.peak_allocated == 2 * SAMPLE + WEIGHT
    assert result.is_lower_bound and result.workspace_allowance == 2 * SAMPLE + WEIGHT
    assert "test_engines.py:" in result.caveats[0].source


@pytest.mark.parametrize(
    ("ending", "reason", "runs"),
    [
        ("true", None, 2),
        ("kill -SEGV $$", "crashed (Segmentation fault); delete", 2),
        ("echo no cuBLASLt >&2; false", "failed (no cuBLASLt)", 2),
        ("kill -KILL $$", "did not finish", 3),  # not cuDNN's doing, so it is not remembered
    ],
)
def test_each_release_is_tried_once_on_a_card(null, tmp_path, monkeypatch, ending, reason, runs):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    script = f'echo "${PROFILE_VARIABLE}" >> {tmp_path}/runs; {ending}'
    monkeypatch.setattr(cudnn_trial, "_COMMAND", ("sh", "-c", script))
    for card, version in [("h100", 92400), ("h100:2GiB", 92400), ("h100", 91002)]:
        trial = cudnn_trial.CudnnTrial(find_gpu(card))
        assert trial.passes(version) == (reason is None)
        assert [reason in c.message for c in trial.caveats()] == ([True] if reason else [])
    assert (tmp_path / "runs").read_text().count("H100") == runs
