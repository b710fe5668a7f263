"""torch's own features on the null device."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

import memkit
from tests.conftest import ok

MIB = 2**20


def test_every_attention_backend_runs_and_only_math_keeps_the_scores(null):
    def attending(name):
        def workload(device):
            q = torch.randn(1, 8, 2048, 64, device=device, dtype=torch.half, requires_grad=True)

            def step():
                from torch.nn.attention import SDPBackend

                with sdpa_kernel(getattr(SDPBackend, name)):
                    nn.functional.scaled_dot_product_attention(q, q, q).sum().backward()

            return step

        return workload

    names = ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
    math, *fused = map(ok, memkit.sweep(map(attending, names), gpu="h100", steps=1))
    assert max(r.peak_allocated for r in fused) < 8 * 2048 * 2048 * 2 < math.peak_allocated
    assert not any(result.is_lower_bound for result in fused)


def test_scaling_accumulation_and_clipping_reach_the_optimizer(on_null):
    def run(device):
        model = nn.Linear(1024, 1024, device=device)
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        for _ in range(3):
            for _ in range(2):
                with torch.autocast("cuda"):
                    loss = model(torch.randn(8, 1024, device=device)).square().mean()
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), optimizer.state[model.weight]["step"].item()

    assert on_null(run) == (65536, 3)


def test_a_caveat_from_backward_names_the_forward_line(null):
    def workload(device):
        layer, x = nn.BatchNorm2d(4, device=device), torch.randn(2, 4, 8, 8, device=device)
        return lambda: layer(x).sum().backward()

    sources = {caveat.source for caveat in ok(memkit.measure(workload, backend="null")).caveats}
    assert len(sources) == 1 and "test_torch.py:" in sources.pop()


def test_a_data_loader_with_workers_and_pinned_memory_delivers_true_ids(null):
    def workload(device):
        ids = torch.arange(64 * 128).view(64, 128)
        loader = torch.utils.data.DataLoader(ids, batch_size=16, num_workers=2, pin_memory=True)
        return lambda: {"sum": sum(b.to(device, non_blocking=True).sum().item() for b in loader)}

    result = ok(memkit.measure(workload, backend="null", warmup=1, steps=1))
    assert result.metrics == {"sum": sum(range(64 * 128))} and result.peak_pinned >= 16 * 128 * 8
    assert {caveat.kind for caveat in result.caveats} <= {"event-timing"}


@pytest.mark.slow
def test_compiled_triton_kernels_run_and_a_cold_cache_changes_no_figure(
    null, tmp_path, monkeypatch
):
    pytest.importorskip("triton")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "the user's"))

    class Chain(nn.Module):
        def forward(self, x):
            return x.sin().cos().exp()

    def workload(device, compiler=torch.compile):
        x, model = torch.randn(MIB, device=device, requires_grad=True), compiler(Chain())
        return lambda: model(x).sum().backward()

    cold = ok(memkit.measure(workload, backend="null"))
    warm = ok(memkit.measure(workload, backend="null", attribute=False))
    assert (cold.phase_peaks, cold.caveats) == (warm.phase_peaks, ())
    eager = ok(memkit.measure(lambda device: workload(device, lambda m: m), backend="null"))
    assert cold.peak_allocated <= eager.peak_allocated - 4 * MIB
    assert list(tmp_path.rglob("*.cubin")) and sum(cold.breakdown.values()) == cold.peak_allocated
    assert not (tmp_path / "the user's").exists()


@pytest.mark.slow
def test_a_users_triton_kernel_makes_what_it_may_have_written_a_guess(null, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    source = "import triton, triton.language as tl\n@triton.jit\ndef mark(p):\n    tl.store(p, 7)\n"
    (tmp_path / "own_kernel.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def workload(device):
        from own_kernel import mark

        flag = torch.zeros(1, dtype=torch.int32, device=device)
        mark[(1,)](flag)
        return flag.item

    assert ok(memkit.measure(workload, backend="null")).caveats[0].kind == "guessed-value"


def test_a_cuda_graph_says_to_go_by_reserved_memory(null):
    def workload(device):
        x, graph = torch.randn(MIB, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            (x * 2).sum()
        return graph.replay

    assert "cuda-graph" in {c.kind for c in ok(memkit.measure(workload, backend="null")).caveats}


@pytest.mark.slow
def test_a_loop_that_waits_on_a_value_times_out_and_is_named(null):
    def workload(device):
        while torch.randn(MIB, device=device).norm().item() > 0.1:
            pass

    result = memkit.measure(workload, backend="null", timeout=2)
    assert result.status == "timeout"
    assert (
        "waits on a value" in result.message and "test_torch.py:" in result.message.split("\n")[0]
    )


@pytest.mark.slow
def test_an_odd_product_is_padded_as_a_timing_would_have_it_and_a_caveat_says_so(null):
    def workload(device):
        weight = torch.randn(8193, 1024, device=device, dtype=torch.bfloat16)
        x = torch.randn(4096, 1024, device=device, dtype=torch.bfloat16)
        return torch.compile(lambda: (x @ weight.T).float().logsumexp(1))

    result = ok(memkit.measure(workload, gpu="a100-80gb", warmup=1, steps=1))
    assert "timing" in {caveat.kind for caveat in result.caveats}
    assert 8200 * 1024 * 2 in {tensors.bytes for tensors in result.attribution.peak.tensors}


def test_torchs_profiler_runs_and_changes_no_peak(null):
    def workload(device, profiled):
        weight = torch.ones(256, 256, device=device, requires_grad=True)

        def step():
            with torch.profiler.profile(profile_memory=True) if profiled else nullcontext() as run:
                (weight @ weight).sum().backward()
            return {"saw": int(bool(run) and "aten::mm" in {event.name for event in run.events()})}

        return step

    workloads = [lambda device, on=on: workload(device, on) for on in (False, True)]
    plain, profiled = map(ok, memkit.sweep(workloads, backend="null", warmup=1, steps=1))
    assert (profiled.peak_allocated, profiled.metrics) == (plain.peak_allocated, {"saw": 1})
