import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import memkit
from memkit import Case
from memkit.compat.allocator import change_settings, take_snapshot
from tests.compat.private import describe_trace, record_history
from tests.conftest import needs_forward_lines, ok

MIB = 2**20


class Net(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024, False, device) for _ in range(2))
        self.register_buffer("table", torch.empty(MIB // 4, device=device))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x.expand(64, -1, -1).exp().sum()


def training(device):
    model, x = Net(device), torch.randn(256, 1024, device=device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step():
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()

    return step


@needs_forward_lines
def test_each_byte_has_its_kind_module_and_line_also_in_backward(null):
    result = ok(memkit.measure(training, gpu="a100-80gb"))
    kinds, peak = result.breakdown, result.attribution.peak
    assert sum(kinds.values()) == result.peak_allocated and peak.phase == "backward"
    assert (kinds["parameters"], kinds["optimizer_state"]) == (8 * MIB, 8 * MIB)
    assert (kinds["buffers"], kinds["library_workspace"]) == (MIB, 2 * 8_519_680)
    assert kinds["activations"] == pytest.approx((3 + 64) * MIB, abs=16)
    assert (kinds["temporaries"], kinds["other"]) == (64 * MIB, 0)
    top = peak.lines[0]  # half of it comes from backward, which has no Python frames
    assert (top.code, top.function) == ("return x.expand(64, -1, -1).exp().sum()", "forward")
    assert top.bytes == pytest.approx(128 * MIB, abs=16)
    assert peak.modules["Net.layers.*"] == 16 * MIB
    assert peak.calls[0].code == "model(x).backward()"
    assert result.attribution.leaks == ()


CASES = [
    Case("transformer-500m:layers=2", "adamw8bit", "amp-fp16", checkpointing=True, batch=4),
    Case("transformer-500m:layers=2", "automagic3-fused", "bf16"),
    Case("transformer-500m:layers=2", "adamw-foreach", "bf16", lora_rank=8, offload=1, batch=8),
    Case("gpt-tiny:layers=1", weights="counter-packed"),
]


def shared_weight(device):
    weight = torch.randn(2048, 2048, device=device, requires_grad=True)
    x = torch.randn(8, 2048, device=device)
    return lambda: (x @ weight @ weight @ weight).sum().backward()


@pytest.mark.slow
def test_attribution_changes_no_peak_and_accounts_for_all_of_it(null):
    pytest.importorskip("bitsandbytes")
    workloads = [*CASES, shared_weight]
    plain = memkit.sweep(workloads, backend="null", attribute=False)
    for bare, result in zip(plain, map(ok, memkit.sweep(workloads, backend="null")), strict=True):
        assert (bare.phase_peaks, bare.peak_reserved) == (result.phase_peaks, result.peak_reserved)
        assert bare.breakdown is None and sum(result.breakdown.values()) == result.peak_allocated
        totals = [sum(moment.kinds.values()) for moment in result.attribution.timeline]
        assert max(totals) == result.peak_allocated
        assert not result.case or result.breakdown["other"] < 0.02 * result.peak_allocated


@pytest.mark.parametrize("spikes", [{9}, {9, 10, 11, 12, 13}], ids=["once", "from then on"])
def test_a_peak_that_comes_late_is_attributed_too(null, spikes):
    def workload(device):
        steps = iter(range(1, 14))

        def step():
            if next(steps) in spikes:
                torch.empty(8 * MIB, dtype=torch.uint8, device=device)

        return step

    peak = ok(memkit.measure(workload, backend="null")).attribution.peak
    assert peak.step in spikes and (peak.lines[0].bytes, peak.lines[0].code[:11]) == (
        8 * MIB,
        "torch.empty",
    )


def test_a_steady_peak_below_that_of_set_up_has_its_own_account(null):
    def workload(device):
        torch.empty(64 * MIB, dtype=torch.uint8, device=device)
        return lambda: torch.ones(MIB, device=device)

    attribution = ok(memkit.measure(workload, backend="null")).attribution
    assert (attribution.peak.phase, attribution.peak.lines[0].bytes) == ("setup", 64 * MIB)
    assert attribution.steady.kinds["temporaries"] == 4 * MIB


def test_a_leak_is_reported_with_its_line_and_a_bounded_cache_is_not(null):
    def keeping(most):
        def workload(device):
            kept = []

            def step():
                kept.append(torch.zeros(100, device=device))
                del kept[:-most]

            return step

        return workload

    leaking, bounded = memkit.sweep([keeping(100), keeping(6)], backend="null")
    (leak,) = leaking.attribution.leaks
    assert (leak.bytes, leak.code) == (400, "kept.append(torch.zeros(100, device=device))")
    assert bounded.attribution.leaks == ()


@needs_forward_lines
def test_the_snapshot_opens_in_torchs_viewer_without_our_frames(null, tmp_path):
    ok(memkit.measure(training, backend="null", snapshot=tmp_path / "peak.pickle"))
    snapshot = pickle.loads((tmp_path / "peak.pickle").read_bytes())
    frames = [frame for entry in snapshot["device_traces"][0] for frame in entry["frames"]]
    assert "backward of forward" in {frame["name"] for frame in frames}
    assert not any("memkit/backends" in frame["filename"] for frame in frames)
    assert "entries" in describe_trace(snapshot)


def test_a_workload_that_records_history_itself_keeps_it(null):
    def workload(device):
        record_history()

        def step():
            torch.empty(1, device=device)
            trace = take_snapshot()["device_traces"][0]
            return {"seen": sum(entry["action"] == "alloc" for entry in trace)}

        return step

    result = ok(memkit.measure(workload, backend="null"))
    assert (result.metrics["seen"], result.breakdown) == (13, None)
    assert result.caveats[0].kind == "no-attribution"


def test_a_failure_of_attribution_leaves_the_peak_standing(null):
    class Hostile(dict):
        def items(self):
            raise LookupError("no")

    def workload(device):
        optimizer = torch.optim.SGD([torch.empty(MIB, device=device)])
        optimizer.state = Hostile()
        return optimizer.zero_grad

    result = ok(memkit.measure(workload, backend="null"))
    assert result.peak_allocated == 4 * MIB and "LookupError" in result.caveats[0].message


@pytest.mark.parametrize(
    ("setting", "peak", "code"),
    [("max_split_size_mb:64", 648, "pair ="), ("roundup_power2_divisions:2", 768, "empty(520")],
)
def test_the_replay_follows_the_allocators_settings(null, setting, peak, code):
    def workload(device):
        change_settings(setting)

        def step():
            options = {"dtype": torch.uint8, "device": device}
            torch.empty(520 * MIB, **options)
            pair = torch.empty(505 * MIB, **options), torch.empty(128 * MIB, **options)
            del pair
            torch.cuda.empty_cache()
            return [torch.empty(128 * MIB, **options) for _ in range(5)]

        return step

    result = ok(memkit.measure(workload, backend="null", warmup=0, steps=1))
    assert result.peak_allocated == peak * MIB and code in result.attribution.peak.lines[0].code


def test_what_a_pools_thread_allocates_counts_to_the_line_that_asked(null):
    def workload(device):
        with ThreadPoolExecutor(1) as pool:
            made = pool.submit(torch.empty, MIB, device=device).result()
        return lambda: made

    (line,) = ok(memkit.measure(workload, backend="null")).attribution.peak.lines
    assert (line.bytes, line.code[:18]) == (4 * MIB, "made = pool.submit")
