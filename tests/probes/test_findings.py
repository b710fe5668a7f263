"""Each rule names its cause, with about the bytes that its cure saves, and is silent once cured."""

import gc
import inspect
import io
import queue
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import memkit
from memkit.compat.allocator import change_settings
from tests.conftest import needs_forward_lines, ok

MIB = 2**20


def layers(device, count=8, width=1024):
    pairs = ((nn.Linear(width, width, False, device), nn.ReLU()) for _ in range(count))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def autocast_cache(device, cured):
    model, x = layers(device, 16, 2048), torch.randn(8, 2048, device=device)

    def step():
        with torch.no_grad(), torch.autocast("cuda", cache_enabled=not cured):
            model(x)  # here

    return step


def math_attention(device, cured):
    q = torch.randn(1, 8, 2048, 64 if cured else 60, device=device, dtype=torch.float16)
    mask = torch.zeros(2048, 2048, device=device, dtype=torch.float16)

    @torch.inference_mode()
    def step():
        functional.scaled_dot_product_attention(q, q, q, mask)  # here

    return step


def logits(device, cured):
    head, x = nn.Linear(64, 32768, False, device), torch.randn(4, 1024, 64, device=device)
    labels = torch.zeros(4096, dtype=torch.long, device=device)

    def step():
        for rows, wanted in zip(
            *(t.chunk(256 if cured else 1) for t in (x.view(-1, 64), labels)), strict=True
        ):
            functional.cross_entropy(head(rows), wanted).backward()  # here

    return step


def foreach_temporaries(device, cured):
    model = layers(device, 32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=cured or None)

    def step():
        model(torch.randn(1, 1024, device=device)).sum().backward()
        optimizer.step()  # here
        optimizer.zero_grad()

    return step


def unused_graph(device, cured):
    model, x = layers(device, 32, 256).eval(), torch.randn(8192, 256, device=device)

    def step():
        with torch.set_grad_enabled(not cured):
            model(x)  # here

    return step


def loaded_checkpoint(device, cured):
    model, file = layers(device, 16), io.BytesIO()
    torch.save(layers("cpu", 16).state_dict(), file)
    file.seek(0)
    state = torch.load(file, map_location="cpu" if cured else device)  # here
    model.load_state_dict(state)
    return lambda: state and model(torch.randn(1, 1024, device=device)).sum().backward()


def leak(device, cured):
    kept = []

    def step():
        kept.append(torch.empty(4 * MIB, device=device))  # here
        kept[-1] = kept[-1][:1].clone() if cured else kept[-1]

    return step


def kept_graphs(device, cured):
    model = layers(device, 4, 256)

    def step():
        total = 0
        for _ in range(32):
            loss = model(torch.randn(4096, 256, device=device)).mean()
            total = total + (loss.detach() if cured else loss)  # here
            if cured:
                loss.backward()

    return step


def gathered_predictions(device, cured):
    model = layers(device, 2, 256).eval()

    @torch.no_grad()
    def step():
        predictions = []
        for _ in range(32):
            predictions.append(model(torch.randn(4096, 256, device=device)))  # here
            predictions[-1] = None if cured else predictions[-1]

    return step


def reference_cycle(device, cured):
    gc.disable()
    steps = iter(range(1, 99))

    def step():
        state = {"scratch": torch.empty(4 * MIB, device=device)}  # here
        state["self"] = None if cured else state
        if next(steps) % 6 == 0:
            del state
            gc.collect()

    return step


def fragmentation(device, cured):
    if cured:
        change_settings("expandable_segments:True")

    def step():
        for size in range(64, 256, 16):
            torch.empty(size * MIB, dtype=torch.uint8, device=device)

    return step


def kept_views(device, cured):
    model, x = layers(device, 2), torch.ones(4096, 1024, device=device)

    @torch.no_grad()
    def step():
        rows = []
        for _ in range(24):
            row = model(x)[0]
            rows.append(row.clone() if cured else row)
            del row

    return step


def old_gradients(device, cured):
    model = layers(device, 2, 4096)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(1, 4096, device=device)

    def step():
        loss = model(x).sum() + torch.ones(2**27, device=device).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if cured:
            optimizer.zero_grad()

    return step


def kept_result(device, cured):
    model, x = nn.Linear(8, 8192, device=device), torch.ones(8192, 8, device=device)
    model, last = nn.Sequential(model), {}

    def step():
        last["output"] = model(x)  # here
        last["output"].sum().backward(inputs=[model[0].bias])
        if cured:
            del last["output"]

    return step


class Switched(nn.Module):
    """As a block of transformers is."""

    def __init__(self, device):
        super().__init__()
        self.gradient_checkpointing, self.inner = True, layers(device, 8, 256)

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.training else self.inner(x)


def idle_checkpointing(device, cured):
    model = nn.Sequential(*(Switched(device) for _ in range(12))).train(cured)
    return lambda: model(torch.ones(8192, 256, device=device)).sum().backward()


CAUSES = {
    kept_views: "leak",
    old_gradients: "old-gradients",
    kept_result: "kept-result",
    idle_checkpointing: "idle-checkpointing",
    autocast_cache: "autocast-cache",
    math_attention: "math-attention",
    logits: "logits",
    foreach_temporaries: "foreach-temporaries",
    unused_graph: "unused-graph",
    loaded_checkpoint: "loaded-checkpoint",
    leak: "leak",
    kept_graphs: "leak",
    gathered_predictions: "leak",
    reference_cycle: "reference-cycle",
    fragmentation: "fragmentation",
}


SAYS = {
    leak: "The list `",
    kept_graphs: "with their autograd graphs",
    gathered_predictions: ".cpu()",
    kept_views: "The list `rows` holds views of 4.00 KiB, and each keeps its whole storage",
    kept_result: "`last`",
    idle_checkpointing: "Call model.train()",
}


def source_line(source):
    with open(__file__, encoding="utf-8") as file:
        return file.readlines()[int(source.rpartition(":")[2]) - 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(each, marks=[needs_forward_lines] * (each in (old_gradients, logits)))
        for each in CAUSES
    ],
    ids=lambda workload: workload.__name__,
)
def test_the_cause_is_named_with_its_line_and_what_the_cure_saves(null, workload):
    both = [partial(workload, cured=cured) for cured in (False, True)]
    ill, cured = map(
        ok, memkit.sweep(both, gpu="l4", warmup=1, steps=20 if workload is leak else 7)
    )
    (finding,) = ill.findings
    assert (finding.kind, cured.findings) == (CAUSES[workload], ())
    if workload is fragmentation:
        assert finding.bytes == ill.peak_reserved - cured.peak_reserved
    else:
        assert finding.bytes == pytest.approx(ill.peak_allocated - cured.peak_allocated, rel=0.1)
        is_marked = "# here" in inspect.getsource(workload)
        assert source_line(finding.source).endswith("# here\n") == is_marked
    assert SAYS.get(workload, "") in finding.message


def test_a_peak_that_the_collector_decides_has_a_caveat_also_without_attribution(null):
    def workload(device):
        def step():
            for _ in range(5000):
                state = {"scratch": torch.empty(MIB // 4, device=device)}
                state["self"] = state

        return step

    result = ok(memkit.measure(workload, gpu="l4", warmup=0, steps=1, attribute=False))
    assert [caveat.kind for caveat in result.caveats] == ["collector"]


@needs_forward_lines
def test_held_memory_is_no_temporary_and_large_tensors_have_shapes(null):
    workloads = autocast_cache, gathered_predictions, logits, math_attention
    cache, kept, loss, scores = memkit.sweep([partial(w, cured=False) for w in workloads], gpu="l4")
    assert cache.breakdown["autocast_cache"] == 16 * 8 * MIB
    assert kept.breakdown["temporaries"] <= 3 * 4 * MIB
    largest = loss.attribution.peak.tensors[0]
    assert (largest.shape, largest.dtype, largest.count) == ((4096, 32768), "float32", 2)
    assert scores.attribution.peak.tensors[0].shape == (1, 8, 2048, 2048)
    assert "divisible by 8" in scores.findings[0].message


UNSHARDED = """
import torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("nccl")
blocks = [fully_shard(torch.nn.Linear(2048, 2048, bias=False, device="cuda")) for _ in range(16)]
model = fully_shard(torch.nn.Sequential(*blocks))
optimizer = torch.optim.SGD(model.parameters())
for micro in range(3):
    model.set_requires_gradient_sync(micro == 2)
    model(torch.randn(8, 2048, device="cuda")).mean().backward()
optimizer.step()
"""


@pytest.mark.slow
def test_gradients_that_fsdp_has_not_sharded_are_gradients(null, run):
    _, result = run(UNSHARDED, "--gpu=l4", "--world-size=16")
    assert result["findings"][0]["kind"] == "unsharded-gradients"
    assert result["breakdown"]["gradients"] >= 15 * 16 * MIB


def hidden_holder(device):
    model, x = layers(device, 2), torch.ones(4096, 1024, device=device)

    @torch.no_grad()
    def step():
        kept = queue.SimpleQueue()  # whose members Python cannot list
        for _ in range(12):
            kept.put(model(x))

    return step


def graph_for_the_next_step(device):
    model, x, losses = layers(device), torch.ones(8192, 1024, device=device), []

    def step():
        if losses:
            losses.pop().backward()
        losses.append(model(x).sum())

    return step


@pytest.mark.slow
def test_what_was_not_seen_is_not_said(null):
    hidden, late = map(
        ok, memkit.sweep([hidden_holder, graph_for_the_next_step], gpu="l4", steps=2)
    )
    (finding,) = hidden.findings
    assert finding.message.endswith("No Python name was found that holds it")
    assert late.findings == ()


def penalized(device):
    model, x = layers(device), torch.ones(8192, 1024, device=device, requires_grad=True)

    def step():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    return step


def picking(device):
    weight, norm = torch.ones(64, device=device, requires_grad=True), nn.BatchNorm2d(4).to(device)

    def step():
        scores = norm(torch.randn(4, 4, 256, 256, device=device))
        (scores[scores > 3][:, None] * weight).square().sum().backward()

    return step


@pytest.mark.slow
def test_a_second_order_graph_and_made_up_sizes_are_shown_as_such(null):
    second, picked = map(ok, memkit.sweep([penalized, picking], gpu="l4", steps=2))
    assert (
        second.phase_peaks.second_order and second.breakdown["second_order_graph"] >= 7 * 32 * MIB
    )
    assert picked.attribution.peak.made_up > 0.95 * picked.peak_allocated
    assert picked.workspace_allowance and not picked.is_lower_bound and not picked.findings
