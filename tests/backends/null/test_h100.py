"""The null device against what a real card did. tests/data/h100/README.md describes the files."""

import ctypes
import json

import pytest
import torch
import torch.distributed as dist

import memkit
from accuracy import single_calls
from accuracy.compat.history import sizes_asked_for
from memkit.backends.null.runtime import Runtime
from memkit.catalog.gpus import find_gpu
from memkit.cli.verify_file import CASES, read_verification
from memkit.distributed.lone_rank import LoneRank
from memkit.timing.step_time import RANGE
from tests.conftest import ROOT

DATA, MIB = ROOT / "tests/data/h100", 2**20


def real(name):
    return json.loads((DATA / f"{name}.json").read_text("utf-8"))


def test_the_allowance_for_the_context_covers_the_real_one():
    taken, _ = real("streams")["context lstm"]
    assert 0 <= find_gpu("h100").context - taken < 2 * MIB


@pytest.mark.parametrize("name", ["adamw-fp32", "checkpointing", "attention-causal", "lstm", "fft"])
def test_a_case_has_the_cards_peak_and_its_time_is_near(null, name):
    found = read_verification(DATA / "verify.json")
    on_card = found.cuda[found.cases.index(name)]
    played = memkit.measure(CASES[name], gpu="h100", steps=2)
    slack = 2 * MIB  # torch 2.11 has a workspace for cuBLASLt in each of two threads
    missing = on_card.peak_allocated - played.peak_allocated
    assert -slack <= missing <= (played.workspace_allowance or 0) + slack
    if name == "attention-causal":  # the others are bound by the host, or have no FLOPs counted
        assert RANGE[0] < min(on_card.step_seconds) / played.estimated_step_seconds < RANGE[1]


@pytest.mark.parametrize("kind", ["recurrent", "fft"])
def test_a_workspace_lies_in_its_range(on_null, kind):
    def ranges(device):
        possible, found = [], {}
        runtime = ranges.kept = Runtime()  # with its listener
        runtime.listen(lambda note, call, least, most: possible.append((least, most)))
        for name, call in getattr(single_calls, kind)():
            if "dropout" not in name:  # whose state is not counted
                found[name] = sizes_asked_for(call), list(possible)
            possible.clear()
        return found

    on_card, found = real("single-calls"), on_null(ranges, gpu="h100")
    assert len(found) > 100
    for name, (sizes, possible) in found.items():
        unknown = [size for size in on_card[name] if size not in sizes]
        least, most = map(max, zip((0, 0), *possible, strict=True))
        assert not unknown or 0.9 * least <= max(unknown) <= most, name


def test_addresses_come_in_the_drivers_order(on_null):
    # The first 13 went into a range that the driver had already. Later ones follow frees.
    calls = real("addresses")[13:250]

    def addresses(device):
        found = [ctypes.c_void_p() for _ in calls]
        for out, (size, _) in zip(found, calls, strict=True):
            ctypes.CDLL(None).cudaMalloc(ctypes.byref(out), ctypes.c_size_t(size * MIB))
        return [out.value // MIB for out in found]

    ours, theirs = on_null(addresses), [address for _, address in calls]
    alike = sum(a - ours[0] == b - theirs[0] for a, b in zip(ours, theirs, strict=True))
    assert alike > 0.85 * len(calls)  # some filled gaps of the chunks that are left out


def blocks_reserved(wait, kernels=40, tensors=10):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before, side = torch.cuda.memory_reserved(), torch.cuda.Stream()
    for _ in range(tensors):
        tensor = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(kernels):
                tensor.add_(1)
        tensor.record_stream(side)
        del tensor
        wait(side)
    return (torch.cuda.memory_reserved() - before) // (256 * MIB)


def poll(stream):
    event = torch.Event()
    event.record(stream)
    while not event.query():
        pass


def test_a_block_waits_for_another_stream_until_the_host_waits_or_the_queue_is_full(on_null):
    def each(device):
        return {
            "none": blocks_reserved(lambda side: None),
            "side": blocks_reserved(torch.cuda.Stream.synchronize),
            "all": blocks_reserved(lambda side: torch.cuda.synchronize()),
            "long": blocks_reserved(lambda side: None, kernels=100, tensors=60),
        }, blocks_reserved(poll)

    found, polled = on_null(each)
    assert found == {name: real("streams")[f"stream {name}"] for name in found}
    assert polled == 1


def test_a_product_takes_one_place_in_the_queue(on_null):
    def products_until_an_event_ends(device):
        runtime, square, count = Runtime(), torch.empty(512, 512, device=device), 0
        event = torch.cuda.current_stream().record_event()
        while not runtime.has_ended(event.cuda_event):
            square, count = square @ square, count + 1
        return count

    places = pytest.approx(real("streams")["queue"], rel=0.01)
    assert on_null(products_until_an_event_ends) == places


def test_only_a_figure_that_depends_on_events_has_the_caveat(null):
    def caveats(wait):
        result = memkit.measure(lambda device: lambda: blocks_reserved(wait), backend="null")
        return [each.message for each in result.caveats if each.kind == "event-timing"]

    assert caveats(torch.cuda.Stream.synchronize) == []
    assert "between 256.00 MiB and 2.50 GiB" in caveats(lambda side: None)[0]


def held_by_collectives(device):
    rank = LoneRank(lambda _: None, runtime=Runtime())
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=rank.world_size)

    def new():
        return torch.zeros(16 * MIB, dtype=torch.uint8, device=device)

    calls = {
        "all_reduce": lambda **k: dist.all_reduce(new(), **k),
        "broadcast": lambda **k: dist.broadcast(new(), 0, **k),
        "all_gather": lambda **k: dist.all_gather([new()], new(), **k),
        "all_gather_into_tensor": lambda **k: dist.all_gather_into_tensor(new(), new(), **k),
        "reduce_scatter": lambda **k: dist.reduce_scatter(new(), [new()], **k),
        "reduce_scatter_tensor": lambda **k: dist.reduce_scatter_tensor(new(), new(), **k),
        "all_to_all": lambda **k: dist.all_to_all([new()], [new()], **k),
        "all_to_all_single": lambda **k: dist.all_to_all_single(new(), new(), **k),
        "gather": lambda **k: dist.gather(new(), [new()], **k),
        "scatter": lambda **k: dist.scatter(new(), [new()], **k),
        "reduce": lambda **k: dist.reduce(new(), 0, **k),
    }
    found, held = {}, torch.cuda.memory_allocated
    for name, call in calls.items():
        seen = found[name] = {"sizes": sizes_asked_for(call), "sync": held()}
        work = call(async_op=True)
        seen["async"] = held()
        work.wait()
        seen["waited"] = held()
        del work
        seen["dropped"] = held()
        call(async_op=True)
        torch.cuda.synchronize()
        seen["never waited"] = held()
        dist.all_reduce(new())
        seen["next"] = held()
    return found


def test_collectives_make_and_hold_the_tensors_that_nccls_backend_does(on_null):
    for name, seen in on_null(held_by_collectives).items():
        assert seen == {when: real("streams")[f"nccl {name}"][when] for when in seen}, name
