"""What a run that does not fit says, and the advice that makes it fit."""

from functools import partial

import pytest
import torch
from torch import nn

import memkit
from memkit.techniques import apply_checkpointing
from tests.conftest import ok

pytestmark = pytest.mark.usefixtures("null")
MIB, GIB = 2**20, 2**30


def too_large(device):
    weight = nn.Parameter(torch.empty(2 * GIB, device=device))
    return lambda: weight * torch.empty(1, 2 * GIB, device=device, dtype=torch.bool)


def test_an_oom_has_its_moment_its_need_and_the_smallest_card():
    pytest.importorskip("matplotlib")
    result = memkit.measure(too_large, gpu="t4", warmup=0, steps=1)
    moment = result.at_oom
    assert (result.status, result.peak_allocated, result.needed_allocated) == (
        "oom",
        None,
        18 * GIB,
    )
    assert (moment.requested, moment.allocated) == (8 * GIB, 10 * GIB)
    assert moment.code.startswith("return lambda: weight *")
    assert [line.bytes for line in moment.alive.lines] == [8 * GIB, 2 * GIB]
    assert sum(result.breakdown.values()) == 18 * GIB and result.smallest_gpu == "l4"
    labels = [text.get_text() for text in result.plot().axes[0].get_legend().get_texts()]
    assert "need: 18.00 GiB\n(out of memory)" in labels


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "oom"),
        ("CUDA error: out of memory", "oom"),
        ("Triton Error [CUDA]: out of memory", "oom"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "oom"),
        ("my buffer is out of memory", "error"),
    ],
)
def test_a_librarys_own_failure_to_allocate_is_an_oom(text, status):
    def step():
        raise RuntimeError(text)

    assert memkit.measure(lambda device: step, gpu="t4").status == status


class Deep(nn.Module):
    def __init__(self, device):
        super().__init__()
        pairs = ((nn.Linear(1024, 8192), nn.GELU(), nn.Linear(8192, 1024)) for _ in range(8))
        with device:
            self.blocks = nn.ModuleList(nn.Sequential(*pair) for pair in pairs)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.sum()


def training(device, by_hand=False):
    model = apply_checkpointing(Deep(device)) if by_hand else Deep(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(torch.randn(32768, 1024, device=device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.slow
def test_advice_finds_the_least_change_that_fits_and_the_edit_gives_its_peak():
    settings = {"gpu": "t4", "warmup": 1, "steps": 1}
    advice = memkit.measure(training, advise=True, **settings).advice
    problems = {trial.changes[0]: trial.problem for trial in advice.trials}
    assert problems["fused optimizer"] == "it is on already"
    assert problems["bf16 autocast"] == "this card has no bf16"
    assert (advice.fitting.changes, advice.fitting.numbers) == (("gradient checkpointing",), "same")
    assert advice.fitting.edits[0].startswith("memkit.techniques.apply_checkpointing(model)")
    edited = ok(memkit.measure(partial(training, by_hand=True), **settings))
    assert edited.peak_allocated == advice.fitting.peak_allocated


def test_advice_needs_a_card():
    with pytest.raises(ValueError, match="name a card"):
        memkit.measure(training, backend="cpu", advise=True)
