"""A null run that skips work gives what it would have given without."""

import os
import sys

import pytest
import torch

import memkit
from memkit import Case
from memkit.catalog.optimizers import OPTIMIZERS
from memkit.compat.allocator import restart_history, take_snapshot
from memkit.run.pickling import pickle_workload
from memkit.run.runs import run_job
from memkit.worker.protocol import Job, Loop
from memkit.workloads.cases import build_step
from tests.conftest import ok

MIB = 2**20
MODEL = "transformer-500m:layers=2"


def run_loop(workload, backend, **known):
    loop = Loop(pickle_workload(workload), warmup=3, steps=10, **known)
    job = Job(loop, backend, attribute=True, skip_unused_work=True, import_path=tuple(sys.path))
    result = run_job(job)
    assert result.status == "ok", result.message
    return result


def counted(make_step):
    """A workload whose metric says how many steps really ran."""

    def workload(device):
        step, numbers = make_step(device), iter(range(1, 14))
        return lambda: (step(), {"ran": next(numbers)})[1]

    return workload


def test_steps_that_can_only_repeat_are_skipped_and_their_caveats_counted(null):
    workload = counted(lambda device: lambda: torch.randn(MIB, device=device).sum().item())
    short, full = run_loop(workload, null, steps_alike_from=2), run_loop(workload, null)
    assert (short.metrics, full.metrics) == ({"ran": 3}, {"ran": 13})
    assert (short.finished_steps, short.caveats[0].count) == (13, 13)
    assert (short.memory, short.caveats) == (full.memory, full.caveats)


def test_no_step_is_skipped_before_they_are_alike_or_while_memory_grows(null):
    def leaking(device):
        kept = []
        return lambda: kept.append(torch.empty(1, device=device))

    idle = counted(lambda device: lambda: None)
    assert run_loop(idle, null, steps_alike_from=8).metrics == {"ran": 8}
    assert run_loop(counted(leaking), null, steps_alike_from=2).metrics == {"ran": 13}


@pytest.mark.parametrize(
    ("step", "ran"),
    [
        (lambda device: torch.randn(MIB, device=device), 3),
        (lambda device: torch.rand([]), 13),  # as LayerDrop does
        (lambda device: torch.randn(MIB, device=device).sum().item(), 13),
    ],
)
def test_a_librarys_model_runs_every_step_if_chance_has_a_say_in_them(null, step, ran):
    workload = counted(lambda device: lambda: step(device))
    result = run_loop(workload, null, steps_alike_from=2, unless_by_chance=True)
    assert result.metrics == {"ran": ran}


def test_blocks_that_changed_places_are_another_state(null):
    def swapping(device):
        pair = [torch.empty(128, device=device) for _ in range(2)]

        def step():  # the first to be made takes the lower address, and is freed last
            torch.empty(128, device=device)
            del pair[1]
            pair.append(torch.empty(128, device=device))
            del pair[0]
            pair.append(torch.empty(128, device=device))

        return step

    # The layout is the same after every step, but the state only after every second one.
    assert run_loop(counted(swapping), null, steps_alike_from=2).metrics == {"ran": 5}


def test_a_value_that_was_not_expected_to_be_read_is_still_right(null):
    def workload(device):
        return lambda: {"sum": torch.arange(5, device=device).sum().item()}

    result = run_loop(workload, null, expects_reads=False)
    assert (result.metrics, result.caveats) == ({"sum": 10}, ())


CASES = [
    Case(MODEL, "adamw", "amp-fp16", checkpointing=True),
    Case(MODEL, "automagic3-fused", "bf16"),
    Case(MODEL, "automagic", "bf16"),
    Case(MODEL, "adamw-foreach", "bf16", lora_rank=8, offload=1, checkpointing=True),
    Case(MODEL, "sgd", offload=0.5),
    Case(MODEL, "adamw-foreach", world_size=4),
    Case("gpt-tiny:layers=1", weights="counter-packed"),
]


@pytest.mark.slow
def test_a_case_gives_what_its_thirteen_steps_give(null):
    def figures(r):
        peaks = r.peak_allocated, r.peak_reserved, r.steady_peak_allocated, r.peak_pinned
        return peaks, r.phase_peaks, r.breakdown, [(c.kind, c.count) for c in r.caveats]

    functions = [lambda device, case=case: build_step(case, device) for case in CASES]
    results = [figures(ok(r)) for r in memkit.sweep([*CASES, *functions], gpu="h100")]
    assert results[: len(CASES)] == results[len(CASES) :]


def requests_of_each_step(case, device):
    """How many kinds of step there are from the recipe's `steps_alike_from` on, in 20 steps."""
    torch.compile = lambda function, **_: function  # a compiled graph has no branches of its own
    step, kinds = build_step(case, device), set()
    for number in range(1, 21):
        restart_history(10**6, context=None)
        step()
        events = take_snapshot()["device_traces"][0]
        if number >= OPTIMIZERS[case.optimizer].steps_alike_from:
            wanted = ("alloc", "free_requested")
            kinds.add(tuple((e["action"], e["size"]) for e in events if e["action"] in wanted))
    assert all(kinds), "a step has no history"
    return lambda: {"kinds": len(kinds)}


@pytest.mark.slow
def test_each_optimizers_steps_are_alike_from_where_its_entry_says(null):
    keys = [key for key, recipe in OPTIMIZERS.items() if recipe.steps_alike_from]
    # These differ from another entry in the width of their codes alone.
    keys = [key for key in keys if not key.startswith(("adamconvrot2", "adamconvrot4"))]
    cases = [Case("transformer-small:layers=1", key, "bf16") for key in keys]
    workloads = [lambda device, case=case: requests_of_each_step(case, device) for case in cases]
    results = memkit.sweep(workloads, gpu="h100", warmup=0, steps=1, attribute=False)
    found = {key: r.metrics.get("kinds") or r.message for key, r in zip(keys, results, strict=True)}
    assert {k: v for k, v in found.items() if v != 1 and "pip install" not in str(v)} == {}


@pytest.mark.slow
def test_preloads_change_no_figure_and_reach_no_other_workload(null):
    pytest.importorskip("bitsandbytes")
    cases = [Case(MODEL, "adamconvrot8-fused", "bf16"), Case(MODEL, "adamw8bit")]

    def as_a_function(case):
        def workload(device):
            is_clean = "DISABLE_LLVM_OPT" not in os.environ
            step = build_step(case, device)
            return lambda: (step(), {"clean": int(is_clean)})[1]

        return workload

    preloaded = [ok(r).phase_peaks for r in memkit.sweep(cases, backend="null")]
    plain = memkit.sweep(map(as_a_function, cases), backend="null")
    assert [(r.phase_peaks, r.metrics) for r in plain] == [(p, {"clean": 1}) for p in preloaded]


def test_a_preload_that_would_start_cuda_costs_only_time(null, tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("import torch\ntorch.cuda.get_device_name()")
    monkeypatch.setenv("ANOTHER_SERVER", "1")
    loop = Loop(pickle_workload(Case(MODEL)), warmup=0, steps=1, preloads=("eager",))
    result = run_job(Job(loop, null, import_path=(str(tmp_path), *sys.path)))
    assert (result.status, result.start_method) == ("ok", "spawn")
