import sys
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import memkit
from memkit import Case
from memkit.backends.extensions import EXTENSION, find_cxx
from memkit.backends.selection import select_backend
from memkit.catalog.models import PRESETS
from memkit.probes.work.counter import WorkCounter
from memkit.run.pickling import pickle_workload
from memkit.run.runs import run_job
from memkit.worker.protocol import Job, Loop
from memkit.workloads.cases import build_step
from tests.conftest import ok

pytestmark = pytest.mark.skipif(find_cxx() is None, reason="needs a C++ compiler")
N = 256
MATRIX = 4 * N * N  # bytes


def measured(workload, backend="null", **options):
    return ok(memkit.measure(workload, backend=backend, warmup=1, steps=1, **options))


def torchs_count(workload):
    def count(device):
        step = workload(device)
        step()
        with FlopCounterMode(display=False) as counter:
            step()
        return counter.get_total_flops()

    return count


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *map(Case, PRESETS),
        Case("gpt-tiny", dtype="amp-bf16", checkpointing=True),
        Case("gpt-tiny", dtype="bf16", lora_rank=8, offload=1.0),
    ],
    ids=lambda case: f"{case.model}-{case.dtype}",
)
def test_flops_are_those_of_torchs_flop_counter(case, on_null):
    expected = on_null(torchs_count(lambda device: build_step(case, device)))
    assert sum(measured(case, attribute=False).work.flops.values()) == expected > 0


@pytest.mark.slow
def test_convolutions_count_as_in_torchs_flop_counter(on_device, backend):
    def workload(device):
        model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ConvTranspose2d(8, 4, 2, 2)).to(device)
        return lambda: model(torch.ones(2, 3, 17, 17, device=device)).sum().backward()

    flops = measured(workload, backend).work.flops
    assert sum(flops.values()) == on_device(torchs_count(workload))


def test_each_kernel_counts_once_and_a_view_not_at_all(backend):
    def workload(device):
        x = torch.ones(N, N, device=device)
        return lambda: functional.linear(x.t(), x).add_(x[0]).relu().view(-1)

    result = measured(workload, backend)
    assert (result.work.flops, result.work.kernel_launches) == ({"fp32": 2 * N**3}, 3)
    assert result.work.device_bytes == 3 * MATRIX + (2 * MATRIX + 4 * N) + 2 * MATRIX
    assert result.work.transfer_bytes == 0
    assert (result.estimated_step_seconds is None) == (result.step_seconds is not None)


def test_flops_go_by_the_dtype_that_the_card_computes_in(null):
    def workload(device):
        x = torch.ones(N, N, device=device)
        torch.set_float32_matmul_precision("high")
        return lambda: (x @ x, torch.autocast("cuda", torch.float16)(torch.mm)(x, x))

    assert measured(workload).work.flops == {"fp16": 2 * N**3, "tf32": 2 * N**3}
    assert measured(workload, gpu="t4").work.flops == {"fp16": 2 * N**3, "fp32": 2 * N**3}


def test_a_lookup_reads_only_its_rows(backend):
    def workload(device):
        table, rows = torch.ones(N, N, device=device), torch.arange(2, device=device)
        return lambda: functional.embedding(rows, table)

    assert measured(workload, backend).work.device_bytes == 2 * (8 + 2 * 4 * N)


def test_copies_count_as_transfers_and_work_on_the_host_as_time_alone(null):
    def workload(device):
        x = torch.ones(N, N)
        return lambda: (x.to(device).cpu(), x @ x, x.to(device)[0, 0].item())

    work = measured(workload).work
    assert (work.transfer_bytes, work.flops, work.kernel_launches) == (3 * MATRIX + 4, {}, 0)


@pytest.mark.slow
def test_a_commands_step_counts_as_a_functions_does(null, tmp_path):
    def workload(device):
        layers = [nn.Linear(N, N, device=device) for _ in range(2)]
        optimizers = [torch.optim.Adam(layer.parameters()) for layer in layers]

        def step():
            for layer, optimizer in zip(layers, optimizers, strict=True):
                x = torch.ones(N, N, device=device, requires_grad=True)
                checkpoint(lambda x, f=layer: f(x).sin(), x, use_reentrant=False).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

        return step

    (tmp_path / "workload").write_bytes(pickle_workload(workload))
    script = "import pickle, sys\nstep = pickle.load(open(sys.argv[1], 'rb'))('cuda')\n"
    (tmp_path / "train.py").write_text(script + "while True: step()")
    command = memkit.Command([sys.executable, str(tmp_path / "train.py"), f"{tmp_path}/workload"])
    work = measured(command).work
    assert work == measured(workload).work
    assert work.flops == {"fp32": 2 * 4 * 2 * N**3}  # forward twice, and two gradients


def test_offload_and_checkpointing_are_not_free(null):
    axes = [{}, {"checkpointing": True}, {"offload": 1.0}]
    cases = [Case("transformer-1.2b:layers=2", dtype="bf16", **each) for each in axes]
    plain, recomputed, offloaded = (measured(case, attribute=False) for case in cases)
    weights = 2 * 2 * (4 * 2048**2 + 2 * 2048 * 8192)
    assert plain.work.transfer_bytes == 0
    assert 2 * weights < offloaded.work.transfer_bytes < 3.1 * weights
    assert offloaded.peak_host_tensors > 3 * weights > 1000 * plain.peak_host_tensors
    assert 1.1 < recomputed.estimated_step_seconds / plain.estimated_step_seconds < 4 / 3
    assert offloaded.estimated_step_seconds > 3 * plain.estimated_step_seconds


@pytest.mark.slow
def test_a_quantized_product_counts_as_a_dense_one(null):
    pytest.importorskip("bitsandbytes")
    cases = [Case("transformer-small", lora_rank=4, weights=each) for each in ("dense", "nf4")]
    dense, quantized = (measured(case, attribute=False).work for case in cases)
    assert quantized.flops == dense.flops


@pytest.mark.slow
def test_a_triton_kernel_is_named_as_opaque(null):
    pytest.importorskip("triton")
    result = measured(Case("transformer-small", optimizer="adamconvrot8-fused"), attribute=False)
    assert any(caveat.kind == "opaque-work" for caveat in result.caveats)


def test_a_step_that_replays_a_graph_has_no_work_instead_of_too_little(null):
    def workload(device):
        x, graph = torch.ones(N, N, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1)
        return graph.replay

    result = measured(workload)
    assert result.work is result.estimated_step_seconds is None
    assert "opaque-work" in [caveat.kind for caveat in result.caveats]


@pytest.mark.slow
def test_the_cuda_backend_has_the_same_work_and_no_estimate(pretend_cuda, monkeypatch):
    """Its driver is the null device's library. No GPU takes part."""
    case = Case("gpt-micro", dtype="bf16")
    expected = measured(case).work
    for name, value in pretend_cuda.items():
        monkeypatch.setenv(name, value)
    result = measured(case, "cuda")
    assert result.work == expected
    assert result.step_seconds and result.estimated_step_seconds is None


def test_counting_changes_no_peak(backend):
    loop = Loop(pickle_workload(Case("gpt-micro", dtype="amp-bf16", checkpointing=True)), 1, 1)
    chosen = select_backend(backend)
    jobs = [Job(loop, chosen, count_work=on, import_path=tuple(sys.path)) for on in (True, False)]
    counted, plain = (run_job(job) for job in jobs)
    assert counted.trace is not None and plain.trace is None
    # The null device's own garbage moves the host's peak by some bytes, with the collector.
    on_card = [replace(each.memory, other=None) for each in (counted, plain)]
    assert on_card[0] == on_card[1]


@pytest.mark.slow
def test_a_call_that_began_in_an_earlier_log_is_left_out(on_null):
    def logs(device):
        began, restarted = threading.Event(), threading.Event()

        @torch.library.custom_op("test::slow", mutates_args=())
        def slow(x: torch.Tensor) -> torch.Tensor:
            x = x.exp().sin().cos()
            began.set()
            restarted.wait()
            return x

        counter, x = WorkCounter(EXTENSION.load(), device), torch.ones(4)
        counter.start()
        (loader := threading.Thread(target=slow, args=(x,))).start()
        began.wait()
        counter.start()
        restarted.set()
        loader.join()
        return counter.end_part().total().kernel_launches

    assert on_null(logs) == 0
