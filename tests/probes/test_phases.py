import pytest
import torch

import memkit
from tests.conftest import ok

MIB = 2**20


def test_each_phase_gets_the_spike_that_happened_in_it(backend):
    def workload(device):
        def spike(mebibytes):
            torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)

        class Spiking(torch.optim.SGD):
            def step(self):
                spike(48)

        weight = torch.ones(1, device=device, requires_grad=True)
        weight.register_hook(lambda gradient: spike(32))
        optimizer = Spiking([weight])
        spike(64)

        def step():
            spike(16)
            loss = weight.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return step

    result = ok(memkit.measure(workload, backend=backend))
    peaks = {phase: size // MIB for phase, size in result.to_dict()["phase_peaks"].items()}
    assert peaks == {"setup": 64, "forward": 16, "backward": 32, "optimizer": 48}
    assert (result.peak_allocated // MIB, result.steady_peak_allocated // MIB) == (64, 48)


def test_a_phase_that_never_runs_has_no_peak(backend):
    result = ok(
        memkit.measure(lambda device: lambda: torch.ones(128, device=device), backend=backend)
    )
    assert result.to_dict()["phase_peaks"] == {
        "setup": 0,
        "forward": 512,
        "backward": None,
        "optimizer": None,
    }


@pytest.mark.slow
def test_phase_peaks_show_the_activations_that_the_optimizers_peak_masks(null):
    cases = [memkit.Case(dtype="bf16", checkpointing=flag) for flag in (False, True)]
    plain, checkpointed = map(ok, memkit.sweep(cases, backend="null", steps=1, warmup=1))
    assert checkpointed.peak_allocated == plain.peak_allocated == plain.phase_peaks.optimizer
    assert plain.phase_peaks.forward - checkpointed.phase_peaks.forward > 100 * MIB
