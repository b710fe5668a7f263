import pytest

import memkit
from memkit import Case
from tests.conftest import ok

D, BLOCKS = 1024, 4
WEIGHTS = BLOCKS * 2 * D * D
MODULE = f"""
import torch
from torch import nn

def loss(model, batch, seq, device):
    return model(torch.randn(batch, seq, {D}, device=device)).sum()

def linear():
    return nn.Linear({D}, {D}, bias=False)

def build():
    blocks = [nn.Sequential(linear(), nn.GELU(), linear()) for _ in range({BLOCKS})]
    return nn.Sequential(*blocks), loss

def flat():
    return linear(), loss

def alone():
    return linear()

def unreduced():
    return linear(), lambda model, batch, seq, device: model.weight

def saving():
    model = linear()
    torch.save(model.state_dict(), "start.pt")
    return model, loss
"""


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)


def swept(*cases):
    return memkit.sweep(cases, gpu="a100-80gb", warmup=0, steps=2, attribute=False)


def test_a_case_peaks_as_the_same_training_written_by_hand(null):
    def by_hand(device):
        import torch

        net = {}
        exec(MODULE, net)
        model = net["build"]()[0].bfloat16().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step():
            optimizer.zero_grad()
            model(torch.randn(8, 512, D, device=device, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()

        return step

    case, function = map(ok, swept(Case("net:build", "adamw-fused", "bf16", batch=8), by_hand))
    assert case.peak_allocated == function.peak_allocated > 8 * WEIGHTS


def test_each_technique_reaches_the_users_model(null):
    setting = {"model": "net.py:build", "dtype": "bf16", "lora_rank": 4, "batch": 16}
    changes = [
        {},
        {"checkpointing": True},
        {"offload": 1},
        {"world_size": 4, "parallelism": "fsdp"},
    ]
    plain, checkpointed, offloaded, sharded = map(
        ok, swept(*(Case(**setting, **c) for c in changes))
    )
    assert checkpointed.peak_allocated < 0.75 * plain.peak_allocated
    assert offloaded.peak_pinned == 2 * WEIGHTS <= offloaded.peak_host_tensors
    assert plain.peak_host_tensors < WEIGHTS // 10
    assert sharded.phase_peaks.setup < plain.phase_peaks.setup / 2


def test_the_dense_model_is_never_on_the_card_when_it_is_quantized(null):
    pytest.importorskip("bitsandbytes")
    (result,) = swept(Case("net:build", weights="nf4", lora_rank=4))
    assert ok(result).phase_peaks.setup < 4 * WEIGHTS / 2


def test_a_mistake_in_the_module_is_named_with_its_fix(null):
    expected = {
        Case("absent:build"): "no module 'absent' here",
        Case("net:absent"): "net has no 'absent'",
        Case("net:alone"): "returned Linear; it must return a model, and a function",
        Case("net:unreduced"): f"returned [{D}, {D}]; it must return one number",
        Case("net:flat", checkpointing=True): "no repeated blocks to checkpoint",
    }
    for result, message in zip(swept(*expected), expected.values(), strict=True):
        assert message in result.message and "Traceback" not in result.message


def test_weights_that_were_left_as_zeros_are_never_saved(null, tmp_path):
    (result,) = swept(Case("net:saving"))
    assert [caveat.kind for caveat in ok(result).caveats] == ["checkpoint"]
    assert not (tmp_path / "start.pt").exists()


@pytest.mark.slow
def test_offloaded_weights_are_trained_without_filling_this_machines_ram(on_null):
    def train(device):
        import resource

        from memkit.backends.null.host_optimizers import skip_arithmetic_of_host_optimizers
        from memkit.probes.hooks import TorchEvents
        from memkit.workloads.cases import build_step

        skip_arithmetic_of_host_optimizers(TorchEvents())
        step = build_step(Case("transformer-500m", offload=1, seq=8), device)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        step()
        return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)

    assert on_null(train) < 500e6  # a quarter of the weights
    (result,) = swept(Case("net:build", offload=1))
    assert ok(result).peak_host_tensors >= 4 * 4 * WEIGHTS  # with gradients and both moments
    # The CPU's work is left out, but not its time, which is more than that of the transfers.
    (frozen,) = swept(Case("net:build", offload=1, lora_rank=1))
    assert result.estimated_step_seconds > 3 * frozen.estimated_step_seconds
