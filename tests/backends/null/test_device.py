import ctypes
import os

import psutil
import pytest
import torch

import memkit
from memkit.catalog.gpus import find_gpu, gpu_profiles
from tests.compat.private import foreach_add_
from tests.conftest import needs_torch, ok

MIB, GIB = 2**20, 2**30


def holding(size):
    def workload(device):
        tensor = torch.empty(size, dtype=torch.uint8, device=device)
        return tensor.zero_

    return workload


ONE_OF_EACH_CAPABILITY = {c.capability: c for c in gpu_profiles() if c.key != "v100"}


@pytest.mark.parametrize("card", ONE_OF_EACH_CAPABILITY.values(), ids=lambda c: c.key)
def test_torch_sees_the_profile_and_can_attend_and_sort_on_it(on_null, card):
    def run(device):
        available, total = torch.cuda.mem_get_info()
        q = torch.randn(1, 4, 256, 64, device=device, dtype=torch.half, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(q, q, q).sum().backward()
        torch.randn(2**23, device=device).sort()
        seen = torch.cuda.get_device_properties(0)
        return seen.name, f"{seen.major}.{seen.minor}", seen.multi_processor_count, total, available

    expected = (
        card.name,
        card.capability,
        card.multiprocessors,
        card.memory,
        card.memory - card.context,
    )
    assert on_null(run, gpu=card.key) == expected


@pytest.mark.parametrize("gpu", ["t4", "h100"])
@needs_torch((2, 11), "a card's properties have no clock")
def test_the_memorys_clock_and_bus_give_the_cards_bandwidth(on_null, gpu):
    """transformers decides by it whether a few tokens get copies of their experts."""

    def bandwidth(device):
        seen = torch.cuda.get_device_properties(device)
        return 2 * seen.memory_clock_rate * 1000 * seen.memory_bus_width / 8

    assert on_null(bandwidth, gpu) == pytest.approx(find_gpu(gpu).rates.memory_bandwidth, rel=1e-5)


def test_the_card_is_full_exactly_where_its_context_begins(null):
    room = 8 * GIB - find_gpu("t4").context
    fits, too_much = memkit.sweep([holding(room), holding(room + 1)], gpu="t4:8GiB")
    assert ok(fits).peak_allocated == room
    assert too_much.status == "oom" and "CUDA out of memory" in too_much.message
    assert (too_much.peak_allocated, too_much.phase_peaks) == (None, None)


def test_an_oom_is_torchs_own_and_a_workload_can_recover_from_it(on_null):
    def run(device):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(100 * GIB, dtype=torch.uint8, device=device)
        for _ in range(600):  # more than the address space, so freed addresses must be reused
            torch.empty(70 * GIB, dtype=torch.uint8, device=device)
            torch.cuda.empty_cache()
        return torch.ones(3, device=device).sum().item()

    assert on_null(run) == 3


@pytest.mark.slow
def test_expandable_segments_work_and_are_recorded(null, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    fits, too_much = memkit.sweep([holding(30 * MIB), holding(16 * GIB)], gpu="t4")
    assert ok(fits).peak_reserved == 40 * MIB  # in pages of 20 MiB
    settings = fits.environment.allocator_settings
    assert settings["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert fits.breakdown["temporaries"] + fits.breakdown["other"] == 30 * MIB
    assert too_much.status == "oom"


@pytest.mark.slow
def test_an_allocator_that_counts_nothing_gives_no_figure(null, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    result = memkit.measure(holding(MIB), backend="null")
    assert result.status == "unsupported" and "unset it" in result.message


def test_the_null_device_stays_out_of_the_callers_process(null):
    ok(memkit.measure(holding(MIB), backend="null"))
    assert not any("memkit_null" in entry.path for entry in psutil.Process().memory_maps())
    assert "memkit" not in os.environ.get("LD_PRELOAD", "")


@pytest.mark.slow
def test_device_memory_costs_no_host_memory(on_null):
    def run(device):
        with memkit.RssSampler() as rss:
            start = rss.peak
            tensors = [torch.zeros(2**18, device=device) for _ in range(2000)]
            tensors.append(torch.zeros(10 * GIB, device=device))
            foreach_add_(tensors, 1)
        return rss.peak - start, torch.tensor(7, device=device).item()

    growth, scalar = on_null(run)
    # Known values may take 256 MiB, and copies of an operator's inputs and outputs 96 MiB each.
    assert growth < 450 * MIB and scalar == 7


def test_pinned_memory_is_reported_as_held(null):
    def workload(device):
        pinned = torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True)
        return lambda: pinned.to(device, non_blocking=True)

    assert ok(memkit.measure(workload, backend="null")).peak_pinned == 4 * MIB


@pytest.mark.slow
def test_paged_moments_appear_as_unified_memory(null):
    pytest.importorskip("bitsandbytes")

    def workload(device):
        import bitsandbytes

        weight = torch.nn.Parameter(torch.randn(1024, 1024, device=device))
        weight.grad = torch.randn_like(weight)
        return bitsandbytes.optim.PagedAdamW8bit([weight]).step

    assert ok(memkit.measure(workload, backend="null")).peak_managed == 2 * MIB


def test_a_call_that_the_null_device_lacks_fails_and_is_named(null):
    def tolerant(device):
        return lambda: {"status": ctypes.CDLL(None).cudaMallocPitch(None)}

    def strict(device):
        return lambda: torch.cuda.check_error(ctypes.CDLL(None).cudaMallocPitch(None))

    survived, failed = memkit.sweep([tolerant, strict], backend="null")
    assert survived.metrics["status"] != 0 and "cudaMallocPitch" in survived.caveats[0].message
    assert failed.status == "unsupported" and "does not implement cudaMallocPitch" in failed.message


TWO_CARDS = """
import torch
model = torch.nn.DataParallel(torch.nn.Linear(256, 256).cuda())
model(torch.ones(8, 256, device="cuda")).sum().backward()
source = torch.empty(8192, 8192, device="cuda:0")
before = torch.cuda.memory_allocated(0)
source[:, :4096].to("cuda:1")
print(torch.cuda.max_memory_allocated(0) - before >> 20)
"""


@pytest.mark.parametrize(("gpu", "staged"), [("h100", 0), ("l4", 128)])
def test_only_cards_with_nvlink_copy_without_staging_and_each_has_its_peak(null, run, gpu, staged):
    done, result = run(TWO_CARDS, f"--gpu={gpu}", CUDA_VISIBLE_DEVICES="0,1")
    assert int(done.stdout) == staged, done.stderr
    first, second = (result["card_peaks"][f"cuda:{index}"] >> 20 for index in (0, 1))
    assert first >= 256 + staged and 128 <= second < 256 and "each card" in done.stderr
