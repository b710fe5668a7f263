"""The cuda backend over the C library as its driver. No GPU takes part."""

import os
import subprocess
import time
from dataclasses import replace

import pytest

import memkit
from memkit.backends import cards
from memkit.backends.cards import try_to_claim
from memkit.backends.installed import InstalledTorch, installed_torch
from memkit.backends.null.runtime import PROFILE_VARIABLE, describe_card
from memkit.backends.selection import select_backend
from memkit.catalog.gpus import find_gpu
from tests.conftest import ok

pytestmark = pytest.mark.slow


def test_cases_spread_over_cards_and_wait_for_a_taken_one(pretend_cuda, monkeypatch, tmp_path):
    for name, value in (pretend_cuda | {"TMPDIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def workload(device):
        card = os.environ["CUDA_VISIBLE_DEVICES"]
        (tmp_path / card).mkdir()  # fails if another case is on this card
        time.sleep(0.2)
        (tmp_path / card).rmdir()
        return lambda: {"card": int(card)}

    def cards_used():
        return {
            ok(result).metrics["card"] for result in memkit.sweep([workload] * 2, backend="cuda")
        }

    assert cards_used() <= {0, 1}
    for taken, card in enumerate(select_backend("cuda").cards):
        with try_to_claim(card.uuid) as claim:
            assert cards_used() == {1 - taken}
        claim.release(force=True)


def pretend(variables, gpu, monkeypatch):
    for name, value in (variables | {PROFILE_VARIABLE: describe_card(gpu, 80)}).items():
        monkeypatch.setenv(name, value)


def test_a_card_without_kernels_is_named_before_anything_runs(pretend_cuda, monkeypatch):
    pretend(pretend_cuda, replace(find_gpu("t4"), name="Tesla K80", capability="3.7"), monkeypatch)
    with pytest.raises(
        memkit.BackendUnavailableError,
        match=r"no kernels for the Tesla K80 \(compute capability 3.7\), only for .*sm_80",
    ):
        select_backend("cuda")


def test_a_mig_slice_is_measured_as_the_slice_and_chosen_by_its_uuid(pretend_cuda, monkeypatch):
    name, memory = "NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9728 * 2**20
    gpu = replace(find_gpu("a100-80gb"), name=name, memory=memory, multiprocessors=14)
    pretend(pretend_cuda, gpu, monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    backend = select_backend("cuda")
    assert (backend.gpu_name, backend.gpu_memory) == (name, memory)
    assert backend.card.multiprocessors == 14
    assert [card.selector for card in backend.cards] == [f"MIG-{c.uuid}" for c in backend.cards]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (
            "*version = 11080; return 0;",
            r"too old: it supports CUDA up to 11\.8.* update the driver",
        ),
        ("return 34;", "toolkit's stub, not a driver"),
    ],
)
def test_a_driver_that_cannot_serve_this_torch_is_named(
    null, tmp_path, monkeypatch, answer, message
):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"],
        input=f"int cuDriverGetVersion(int *version) {{ {answer} }}".encode(),
        check=True,
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with pytest.raises(memkit.BackendUnavailableError, match=message):
        select_backend("cuda")


@pytest.mark.parametrize(
    ("hip", "message"), [("6.4.43482", r"AMD's ROCm \(HIP 6\.4"), (None, "not a CUDA build")]
)
def test_a_torch_without_cuda_is_called_what_it_is(tmp_path, monkeypatch, hip, message):
    (tmp_path / "version.py").write_text(f"hip = {hip!r}")
    torch = InstalledTorch(installed_torch().version, None, tmp_path)
    monkeypatch.setattr(cards, "installed_torch", lambda: torch)
    with pytest.raises(memkit.BackendUnavailableError, match=message):
        select_backend("cuda")
