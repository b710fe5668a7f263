import ctypes
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import memkit
from memkit.backends.null.runtime import Runtime
from memkit.compat.allocator import take_snapshot
from memkit.worker.session import process_device
from memkit.workloads.cases import build_step
from tests.compat.private import foreach_mul, record_history
from tests.conftest import ok, run_in_worker


def in_place_through_views(x):
    x = x.clone()
    x[:, 1].mul_(10)
    x.t()[2].zero_()
    return x.add_(x)


def gradient(x):
    x = x.float().requires_grad_()
    (x * x + x.sin()).sum().backward()
    return x.grad


def zeros_over_pages(x):
    """Whole pages are given back. Their neighbours, and the parts of others, must be right too."""
    row = torch.arange(1, 9001, device=x.device)
    row[3:2001].zero_(), row[2050:2070].zero_(), row[4001:7003].mul_(0)
    return row


EXPRESSIONS = {
    "zeros": zeros_over_pages,
    "numbers": lambda x: (x * 2 + 1) / 4 - (3 - x) % 2 + 2**x,
    "half": lambda x: x.half() * 0.1,
    "views": in_place_through_views,
    "mask": lambda x: x[x > 3],
    "nonzero": lambda x: (x % 2).nonzero(),
    "unique": lambda x: torch.cat((x // 3).unique(return_counts=True)),
    "unique-bool": lambda x: (x >= 0).unique(),
    "repeat": lambda x: x[0].repeat_interleave(x[0]),
    "count": lambda x: torch.bincount(x.flatten() % 3),
    "positions": lambda x: (x > 4).cumsum(-1).diff().tril(),
    "pad": lambda x: functional.pad(functional.one_hot(x % 2), (1, 0)),
    "sort": lambda x: x.neg().topk(2).indices,
    "equal": lambda x: torch.tensor([torch.equal(x, x + 0), torch.equal(x, x + 1)]),
    "foreach": lambda x: torch.stack(foreach_mul([x.float(), x + 1.0], 2)),
    "product": lambda x: x.float() @ x.float().t(),
    "gradient": gradient,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_small_tensors_have_their_true_values_and_no_caveat(null, name):
    def compute(device):
        return EXPRESSIONS[name](torch.arange(12, device=device).view(3, 4)).cpu()

    outcome = run_in_worker(compute, null)
    torch.testing.assert_close(outcome.value, compute("cpu"), rtol=0, atol=0)
    assert outcome.caveats == ()


def test_random_ids_are_real_and_leave_the_cpu_generator_alone(on_null):
    def run(device):
        state = torch.get_rng_state()
        ids, order = torch.randint(5, 50, (999,), device=device), torch.randperm(99, device=device)
        return ids.tolist(), order.tolist(), torch.equal(state, torch.get_rng_state())

    ids, order, untouched = on_null(run)
    assert set(ids) == set(range(5, 50)) and untouched
    assert order != sorted(order) == list(range(99))


def reused_block(device):
    torch.full((4,), 5.0, device=device)
    return torch.empty(4, device=device)


def overwritten(device):
    known = torch.zeros(4, device=device)
    known[:2] += torch.randn(2, device=device)
    return known


def running_mean(device):
    norm = torch.nn.BatchNorm1d(4, device=device)
    norm(torch.randn(8, 4, device=device))
    return norm.running_mean


def after_a_foreign_kernel(device):
    known = torch.zeros(4, device=device)
    ctypes.CDLL(None).cuLaunchKernel(None)
    return known


@pytest.mark.parametrize("make", [reused_block, overwritten, running_mean, after_a_foreign_kernel])
def test_reading_what_only_a_gpu_knows_is_a_caveat_at_that_line(null, make):
    outcome = run_in_worker(lambda device: make(device)[0].item(), null)
    assert outcome.value != 5
    (caveat,) = outcome.caveats
    assert caveat.kind == "guessed-value" and "test_values.py:" in caveat.source


def test_unknown_data_reads_as_a_healthy_run(on_null):
    def run(device):
        x = torch.randn(4096, 8, device=device) @ torch.randn(8, 2048, device=device)
        routed = torch.randn(4096, 8, device=device).topk(2).indices.flatten().bincount()
        return {
            "loss": x.sum().item(),
            "finite": bool(x.isfinite().all()) and bool(x.sum().isfinite()),
            "nan": bool(x.isnan().any()),
            "nonzero": bool(x.any()),
            "balanced": bool(routed.min() > 0.8 * routed.max()),
            "selected": x[x > 0].numel() == x.numel(),
        }

    expected = {"loss": 1.0, "nan": False}
    assert (
        on_null(run)
        == dict.fromkeys(["finite", "nonzero", "balanced", "selected"], True) | expected
    )


def test_a_grad_scaler_steps_and_grows_its_scale(on_null):
    def run(device):
        model = torch.nn.Linear(1024, 1024, device=device)
        optimizer, scaler = (
            torch.optim.AdamW(model.parameters()),
            torch.GradScaler(growth_interval=2),
        )
        for _ in range(4):
            scaler.scale(model(torch.randn(8, 1024, device=device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), optimizer.state[model.weight]["step"].item()

    assert on_null(run) == (4 * 65536, 4)


def test_prodigy_takes_every_step_and_its_step_size_stays_put(on_null):
    pytest.importorskip("prodigyopt")

    def run(device):
        from prodigyopt import Prodigy

        model = torch.nn.Linear(1024, 1024, device=device)
        optimizer = Prodigy(model.parameters())
        for _ in range(100):
            model(torch.randn(8, 1024, device=device)).sum().backward()
            optimizer.step()
        group = optimizer.param_groups[0]
        return group["k"], group["d"], optimizer.state[model.weight]["p0"].numel()

    assert on_null(run) == (100, 1e-6, 1024 * 1024)


@pytest.mark.slow
def test_reading_the_loss_does_not_change_the_peak(backend):
    def workload(read):
        def build(device):
            model, x = torch.nn.Linear(512, 512, device=device), torch.randn(64, 512, device=device)

            def step():
                loss = model(x).sum()
                loss.backward()
                return loss.item() if read else None

            return step

        return build

    silent, reading = map(ok, memkit.sweep([workload(False), workload(True)], backend=backend))
    assert reading.peak_allocated == silent.peak_allocated


def shared_weight(size):
    def build(device):
        weight = torch.ones(size, size, device=device, requires_grad=True)
        return lambda: (weight @ weight @ weight).sum().backward()

    return build


def gathered(device):
    x = torch.randn(4096, 4096, device=device, requires_grad=True)
    return lambda: (
        x.gather(1, torch.zeros(4096, 1, dtype=torch.long, device=device)).sum().backward()
    )


def transformer(device):
    return build_step(
        memkit.Case("transformer-small", dtype="amp-fp16", checkpointing=True), device
    )


@pytest.mark.parametrize(
    "workload", [shared_weight(4096), shared_weight(64), gathered, transformer]
)
def test_the_layer_changes_no_allocation(null, workload):
    def trace(device, with_layer):
        if not with_layer:
            process_device("null").value_layer.remove()
        record_history()
        step = workload(device)
        step(), step()
        # Each allocation, with the bytes alive then. Autocast frees in an order of its own.
        alive, allocations = 0, []
        for event in take_snapshot()["device_traces"][0]:
            alive += {"alloc": 1, "free_completed": -1}.get(event["action"], 0) * event["size"]
            if event["action"].endswith("alloc"):
                allocations.append((event["action"], event["size"], alive))
        return allocations

    bare = run_in_worker(lambda device: trace(device, False), null).value
    assert run_in_worker(lambda device: trace(device, True), null).value == bare != []


def test_certainty_ranges_agree_with_a_byte_by_byte_model(on_null):
    def check(device):
        runtime, chance = Runtime(), random.Random(0)
        memory, model = torch.empty(256, dtype=torch.uint8, device=device), [0] * 256
        for _ in range(3000):
            start, stop = sorted(chance.sample(range(257), 2))
            stop = min(stop, start + chance.choice([3, 30, 256]))
            if chance.random() < 0.5:
                model[start:stop] = [certainty := chance.choice([0, 1, 2, 2])] * (stop - start)
                runtime.set_certainty(memory.data_ptr() + start, stop - start, certainty)
            assert runtime.certainty(memory.data_ptr() + start, stop - start) == min(
                model[start:stop]
            )

    on_null(check)


def test_a_guess_that_is_first_read_in_a_late_step_is_as_good_as_any(null):
    def workload(device):
        steps = iter(range(1, 14))

        def step():
            healthy = torch.randn(8, device=device).norm() > 0
            return {"branch": int(next(steps) < 13 or bool(healthy))}

        return step

    assert memkit.measure(workload, backend="null").metrics == {"branch": 1}


def sizes_from_random_and_large_tensors(device):
    rows = torch.zeros(2**20, device=device)
    chosen = torch.randn(2**19 + 8, 8, device=device).matmul(torch.randn(8, 8, device=device))
    large = torch.arange(2**23, device=device) % 4 == 0
    large[:8] = True
    table = nn.Embedding(1000, 4, sparse=True, device=device)
    table(torch.arange(600, device=device) % 200).sum().backward()
    counts = (torch.rand(10_000, device=device) * 8).long() + 1
    return {
        "picked": len(rows[torch.rand(2**20, device=device) < 0.15]),
        "above one sigma": int((torch.randn(2**16, device=device) > 1).sum()),
        "routed": len(torch.where(chosen.topk(2).indices == 3)[0]),
        "repeated": len(rows[:10_000].repeat_interleave(counts)),
        "large": len(large.nonzero()),
        "coalesced": len(table.weight.grad.coalesce().values()),
    }


def test_sizes_follow_their_distribution_and_repeat(on_null):
    sizes = on_null(sizes_from_random_and_large_tensors)
    expected = {"picked": 0.15 * 2**20, "above one sigma": 0.1587 * 2**16, "routed": 2**17}
    expected |= {"repeated": 45_000, "large": 2**21 + 6, "coalesced": 200}
    assert sizes == pytest.approx(expected, rel=0.03)
    assert (sizes["large"], sizes["coalesced"]) == (2**21 + 6, 200)
    assert on_null(sizes_from_random_and_large_tensors) == sizes


def test_each_draw_is_new_but_a_checkpoint_gets_its_own_again(on_null):
    def run(device):
        counts = []

        def pick(x):
            mask = torch.rand(len(x), device=device) < 0.5
            counts.append(int(mask.sum()))
            return x[mask].square().sum()

        x = torch.ones(10_000, device=device, requires_grad=True)
        for _ in range(2):
            checkpoint(pick, x, use_reentrant=False).backward()
        narrow = nn.init.trunc_normal_(torch.empty(999, device=device), std=0.02, a=-0.03, b=0.03)
        return counts, narrow.abs().max().item()

    (first, again, second, _), highest = on_null(run)
    assert first == again != second and 0.025 < highest <= 0.03


def test_a_position_beyond_its_table_fails(on_null):
    def run(device):
        table = nn.Embedding(2048, 512, device=device)
        table(torch.arange(2048, device=device))
        with pytest.raises(IndexError, match="index 2048 is out of range"):
            table(torch.arange(2049, device=device))
        return True

    assert on_null(run)


def test_a_strided_nested_tensor_trains(on_null):
    def run(device):
        parts = [torch.randn(rows, 8, device=device) for rows in (2, 3)]
        x = torch.nested.nested_tensor(parts, layout=torch.strided, requires_grad=True)
        layer = nn.Linear(8, 8, device=device)
        layer(x).to_padded_tensor(0.0).sum().backward()
        return layer.weight.grad.shape

    assert on_null(run) == (8, 8)


def test_the_host_copies_of_values_are_not_counted_as_the_workloads(null):
    def workload(device):
        kept = [torch.empty(256, device=device).zero_() for _ in range(100)]  # it calls fill_
        return lambda: kept

    assert memkit.measure(workload, backend="null").peak_host_tensors < 256 * 4
