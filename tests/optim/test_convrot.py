from pathlib import Path

import pytest
import torch

import memkit
from memkit.common.sizes import MIB
from memkit.optim import AdamConvRot, convrot_blocks
from memkit.optim.convrot_blocks import Settings


@pytest.mark.slow
def test_the_kernel_agrees_with_the_eager_path_in_tritons_interpreter(python):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("kernel_against_eager.py")
    assert python(script, TRITON_INTERPRET="1").stdout.strip() == "agreed"


@pytest.mark.parametrize(("gpu", "target"), [("a100-80gb", "sm_80"), ("h100", "sm_90")])
@pytest.mark.slow
def test_the_kernel_compiles(on_null, gpu, target):
    def compile_kernel(device):
        from memkit.optim.convrot_kernel import update_blocks

        weights = torch.zeros(4096, dtype=torch.bfloat16, device=device)
        moment = torch.zeros(16, 128, dtype=torch.uint8, device=device), torch.zeros(16).to(device)
        settings = Settings(4, 1e-3, 0.9, 0.999, 1e-8, 1, 0.0, 0.0, True, 1)
        code = update_blocks(weights, weights.clone(), moment, moment, settings).asm
        return code["ptx"], code["cubin"][:4]

    ptx, magic = on_null(compile_kernel, gpu)
    assert f".target {target}" in ptx and magic == b"\x7fELF"


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_state_is_a_quarter_of_the_bits_plus_a_scale(bits):
    layer = torch.nn.Linear(512, 256, bias=False)
    optimizer = AdamConvRot(layer.parameters(), qtype=f"convrotint{bits}")
    layer.weight.sum().backward()
    optimizer.step()
    state = memkit.memory_report(layer, optimizer).optimizer_state_bytes
    assert state == layer.weight.numel() * (bits / 4 + 1 / 32)


@pytest.mark.parametrize(("path", "most"), [("kernel", 0), ("eager", 64 * MIB)])
@pytest.mark.slow
def test_temporaries_do_not_grow_with_the_tensor(on_null, path, most):
    def temporaries(device):
        from memkit.optim import convrot

        if path == "eager":
            convrot._block_updater = lambda *_: convrot_blocks.update_blocks
        weight = torch.empty(4096, 2048, dtype=torch.bfloat16, device=device, requires_grad=True)
        weight.grad, optimizer = torch.empty_like(weight), AdamConvRot([weight])
        optimizer.step()
        with memkit.AllocatorProbe(device) as probe:
            optimizer.step()
        return probe.delta.peak

    assert on_null(temporaries) <= most


def test_chunks_change_no_number(monkeypatch):
    def trained():
        torch.manual_seed(0)
        weight = torch.randn(70, 100).t().requires_grad_()
        optimizer = AdamConvRot([weight], stochastic_rounding=False)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weight

    whole = trained()
    monkeypatch.setattr(convrot_blocks, "_CHUNK_BLOCKS", 5)
    torch.testing.assert_close(trained(), whole)
