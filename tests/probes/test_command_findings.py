"""Findings that only a command has: its steps differ, and it has ranks, a loader and a tail."""

import pytest

import memkit
from tests.conftest import ok

pytestmark = pytest.mark.usefixtures("null")
MIB = 2**20
START = """
import sys, torch
from torch import distributed, nn
cured = "cured" in sys.argv
def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters())
    for batch in batches:
        model(batch.cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
def layers(count):
    return nn.Sequential(*(nn.Linear(2048, 2048, False, "cuda") for _ in range(count)))
"""
JOBS = {
    "long-batch": """
train(layers(2), (torch.ones(64 if cured or n != 5 else 32768, 2048) for n in range(9)))
""",
    "unusual-step": """
def batches():
    for number in range(9):
        if number == 5 and not cured:
            torch.ones(2**28, device="cuda")
        yield torch.ones(8, 2048)
train(layers(1), batches())
""",
    "gradient-buckets": """
distributed.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(layers(32), gradient_as_bucket_view=cured)
train(model, torch.ones(4, 8, 2048))
""",
    "gathered-state": """
from torch.distributed import fsdp
distributed.init_process_group("nccl")
each_layer = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
with torch.device("meta"):
    model = nn.Sequential(*(nn.Linear(2048, 2048, False) for _ in range(64)))
model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=each_layer, device_id=0)
train(model, torch.ones(3, 8, 2048))
how = fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(offload_to_cpu=cured)
with model.state_dict_type(model, *how):
    state = model.state_dict()
""",
    "compile-fallback": """
torch._dynamo.config.recompile_limit = 8 if cured else 1
def fused(graph, _):  # it keeps nothing between its operators, as a fused kernel
    return lambda x: (x.sum(),)
summed = torch.compile(lambda x: x.repeat(64, 1).sum(), backend=fused, dynamic=False)
model = layers(1)
optimizer = torch.optim.SGD(model.parameters())
for rows in (1024, 1024, 1024, 1000):
    outputs = model(torch.ones(rows, 2048, device="cuda"))
    summed(outputs).backward()
    optimizer.step()
""",
    "prefetched-batches": """
rows = torch.utils.data.TensorDataset(torch.zeros(1, 1200, 2048).expand(400, -1, -1))
options = {"num_workers": 2, "prefetch_factor": 2 if cured else 12, "pin_memory": True}
loader = torch.utils.data.DataLoader(rows, **options)
train(layers(1), (batch for (batch,), _ in zip(loader, range(4))))
""",
    "host-leak": """
history = []
def batches():
    for _ in range(40):
        history.append(torch.empty(1 if cured else 2**21))
        yield torch.ones(8, 2048)
train(layers(1), batches())
""",
}
FIGURES = {"prefetched-batches": "peak_pinned", "host-leak": "peak_host_tensors"}
RANKS = {"gradient-buckets": {"world_size": 8, "ranks": [0]}}
RANKS["gathered-state"] = RANKS["gradient-buckets"]


@pytest.mark.parametrize("kind", JOBS)
def test_the_first_finding_has_the_bytes_that_its_cure_saves(kind, tmp_path):
    (script := tmp_path / "job.py").write_text(START + JOBS[kind])
    both = [memkit.Command([script, word], **RANKS.get(kind, {})) for word in ("ill", "cured")]
    ill, cured = map(ok, memkit.sweep(both, gpu="l4", steps=None))
    figure = FIGURES.get(kind, "peak_allocated")
    assert (ill.findings[0].kind, cured.findings) == (kind, ())
    saved = getattr(ill, figure) - getattr(cured, figure)
    assert ill.findings[0].bytes == pytest.approx(saved, rel=0.1)
    if kind == "gathered-state":
        assert (ill.peak_step.phase, ill.breakdown["saved_state"]) == ("saving", 1024 * MIB)
    if kind == "prefetched-batches":
        assert ill.peak_pinned == (2 * 12 + 1) * 16 * MIB


BESIDE_TRAINING = """
torch.cuda.init()
torch.ones(1, requires_grad=True).sum().backward()  # a library's test of itself
nn.Tanh()(torch.ones(3, 512, 512))  # a data set's transform
model = layers(64)
for layer in model:
    layer.weight = nn.Parameter(layer.weight.detach().half(), requires_grad=layer is model[-1])
train(model, torch.ones(3, 8, 2048).half())
if cured:
    votes = torch.zeros(2**29, device="cuda")
    with torch.no_grad():
        for _ in range(2):
            model.eval()(torch.ones(8, 2048, device="cuda").half())
"""


def test_work_outside_the_step_has_its_own_phase_and_kinds(tmp_path):
    (script := tmp_path / "job.py").write_text(START + BESIDE_TRAINING)
    both = [memkit.Command([script, word]) for word in ("set-up", "cured")]
    set_up, evaluated = map(ok, memkit.sweep(both, gpu="l4", steps=None))
    assert (set_up.peak_step.phase, set_up.coverage.steps) == ("setup", 3)
    assert set_up.breakdown["parameters"] == 1024 * MIB + 8 * MIB
    assert set_up.observed.inputs == ("float16[8, 2048]",)
    assert set_up.attribution.training.kinds["parameters"] == 512 * MIB
    assert evaluated.breakdown["evaluation_buffers"] // MIB == 2048
    assert evaluated.phase_peaks.forward == set_up.phase_peaks.forward


LATE_STATE = """
import torch
model = torch.nn.Linear(256, 256).cuda()
optimizer, losses, state = torch.optim.SGD(model.parameters()), [], []
for step in range(3):
    loss = model(torch.ones(8 + step, 256, device="cuda")).sum()
    loss.backward()
    optimizer.step()
    losses.append(loss.detach())
    if step == 1:
        state += [torch.zeros(2**24, device="cuda") for _ in range(2)]
"""


def test_state_that_is_made_once_and_late_is_no_leak(null, run):
    _, result = run(LATE_STATE, "--gpu=l4")
    assert result["peak_allocated"] > 2**27 and result["attribution"]["leaks"] == []
