"""Operators whose workspace only a real card knows: they run, and it is a range."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import memkit
from tests.conftest import ok

MIB = 2**20


def reasons(result):
    return " ".join(caveat.message for caveat in result.caveats if caveat.kind == "workspace")


def test_batch_norm_is_a_lower_bound_at_its_line_with_its_operands_allowed(null):
    def workload(device):
        layer, x = nn.BatchNorm2d(4, device=device), torch.empty(16, 4, 64, 64, device=device)
        return lambda: layer(x)

    result = ok(memkit.measure(workload, backend="null"))
    assert result.is_lower_bound and 2 * MIB < result.workspace_allowance < 2 * MIB + 512
    assert "test_workspaces.py:" in result.caveats[0].source
    assert ">=" in repr(result) and "(allow +2.00 MiB)" in result._repr_html_()


def test_recurrent_layers_take_cudnns_path_with_their_weights_in_one_buffer(on_null):
    def run(device):
        x = torch.randn(10, 4, 16, device=device)
        packed = nn.utils.rnn.pack_padded_sequence(x, [10, 5, 3, 1])
        seen = []
        for layer, inputs in [
            (nn.LSTM(16, 32, 3, dropout=0.1, bidirectional=True, proj_size=8), x),
            (nn.GRU(16, 32, 2), packed),
            (nn.RNN(16, 32, nonlinearity="relu"), x),
        ]:
            output = layer.to(device)(inputs)[0]
            output = output.data if inputs is packed else output
            output.sum().backward()
            weights = sorted(layer.parameters(), key=torch.Tensor.data_ptr)
            buffer = weights[0].untyped_storage()
            starts = [weight.data_ptr() for weight in weights]
            ends = [weight.data_ptr() + weight.nbytes for weight in weights]
            is_tiled = [buffer.data_ptr(), *ends] == [*starts, buffer.data_ptr() + buffer.nbytes()]
            seen.append((output.grad_fn.name(), is_tiled))
        return seen

    assert on_null(run) == [("CudnnRnnBackward0", True)] * 3


def test_an_lstm_keeps_its_gates_for_backward_and_says_what_its_range_rests_on(null):
    def workload(device):
        layer, x = nn.LSTM(32, 32, 2, device=device), torch.empty(4, 2048, 32, device=device)

        def step():
            output = layer(x)[0]
            before = torch.cuda.memory_allocated()
            output = output.detach()
            return {"kept": before - torch.cuda.memory_allocated()}

        return step

    result = ok(memkit.measure(workload, backend="null", steps=1))
    # 1 MiB for each of four gates and a cell in two layers, and the first one's output. torch
    # keeps the first and the last hidden and cell states too.
    assert result.metrics["kept"] == 11 * MIB + 4 * MIB // 2
    assert result.workspace_allowance > 11 * MIB and "H100" in reasons(result)


def test_ctc_loss_and_grid_sample_take_cudnns_path(on_null):
    def run(device):
        scores = torch.randn(50, 2, 20, device=device, requires_grad=True)
        targets, *lengths = (torch.tensor(each).int() for each in ([1] * 20, [50, 50], [10, 10]))
        losses = functional.ctc_loss(scores.log_softmax(2), targets, *lengths, reduction="none")
        images = torch.randn(2, 3, 8, 8, device=device, requires_grad=True)
        grid = torch.zeros(2, 4, 4, 2, device=device)
        sampled = functional.grid_sample(images, grid, align_corners=True)
        (losses.sum() + sampled.sum()).backward()
        return losses.grad_fn.name(), sampled.grad_fn.name()

    losses, sampled = on_null(run)
    assert losses.startswith("CudnnCtcLoss") and sampled.startswith("CudnnGridSampler")


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 4), (torch.complex128, 16)])
def test_batched_eigh_counts_the_low_end_and_allows_for_the_high_one(null, dtype, width):
    def workload(device):
        matrices = torch.empty(1024, 3, 3, device=device, dtype=dtype)
        return lambda: torch.linalg.eigh(matrices)

    result = ok(memkit.measure(workload, backend="null", steps=1))
    assert result.peak_allocated == pytest.approx(1024 * 67_867 * width, abs=2 * MIB)
    assert result.workspace_allowance == 1024 * 67_867 * width // 16 and "H100" in reasons(result)


def test_an_fft_is_allowed_its_documented_worst_case(null):
    def workload(device):
        images = torch.empty(4, 128, 256, device=device)
        return lambda: torch.fft.rfft2(images)

    result = ok(memkit.measure(workload, backend="null", steps=1))
    assert result.workspace_allowance == 8 * (4 * 128 * 256) * 8


def test_sparse_products_and_sums_run_and_guess_their_sizes(null):
    def workload(device):
        band = torch.eye(64) + torch.eye(64).roll(1, 0)
        a, b = (each.to_sparse_csr().to(device) for each in (band, band.roll(8, 0)))
        dense = torch.empty(64, 64, device=device)

        def step():
            torch.sparse.sampled_addmm(a, a @ dense, dense)
            return {"product": len((a @ b).values()), "sum": len((a + b).values())}

        return step

    result = ok(memkit.measure(workload, backend="null", steps=1))
    assert result.metrics == {"product": 4 * 64, "sum": 4 * 64}
    assert "guessed-shape" in {caveat.kind for caveat in result.caveats}
    assert result.workspace_allowance == 24 * (128 + 128 + 256) and "cusparse" in reasons(result)
