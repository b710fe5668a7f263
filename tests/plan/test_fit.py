from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import memkit
from memkit import Case
from memkit.catalog.gpus import find_gpu
from memkit.cli import main
from memkit.models import Transformer
from memkit.plan.batches import BatchSearch, Scouts
from memkit.plan.candidates import candidates
from memkit.plan.facts import ModelFacts
from memkit.plan.snippets import code_for
from memkit.records.attribution import AtOom
from memkit.records.measurement import PhasePeaks
from tests.conftest import ok
from tests.samples import ENVIRONMENT, GIB, MIB, result

MODEL = "transformer-500m:layers=4"
ROOM = ENVIRONMENT.gpu_memory - ENVIRONMENT.context_allowance


def search(fixed, each, lost):
    """On a made-up card that loses a share of its memory to fragments."""
    found = BatchSearch(1)
    while wanted := found.wanted():
        peak = fixed + each * wanted[0].batch
        ran = result(
            peak_allocated=peak, peak_reserved=int(peak * 1.05), phase_peaks=PhasePeaks(fixed, peak)
        )
        moment = AtOom(requested=each, allocated=int(ROOM * (1 - lost)), reserved=ROOM)
        failed = result(status="oom", at_oom=moment)
        found.note(wanted[0], ran if peak <= ROOM * (1 - lost) else failed)
    return found, max(0, int(ROOM * (1 - lost) - fixed) // each)


@given(st.integers(0, 17 * GIB), st.integers(MIB, 4 * GIB), st.floats(0, 0.1))
def test_eight_runs_end_on_the_boundary_or_just_below_a_large_one(fixed, each, lost):
    found, boundary = search(fixed, each, lost)
    assert boundary - boundary // 50 <= found.best <= boundary < found.ceiling
    assert len(found.results) <= 8


@given(st.integers(1, 9), st.integers(0, 3000), st.sampled_from(Scouts), st.randoms())
def test_it_ends_at_a_failure_or_at_its_limit_however_memory_grows(least, span, scouts, random):
    found, power = BatchSearch(least, least + span, scouts=scouts), random.uniform(0.5, 2)
    for _ in range(40):
        for trial in found.wanted()[:1]:
            peak = int((GIB + 4 * MIB * trial.batch**power) * random.uniform(1, 1.05))
            ran = result(peak_allocated=peak, peak_reserved=peak, phase_peaks=PhasePeaks(0, peak))
            found.note(trial, ran if peak < ROOM else result(status="oom"))
    assert not found.wanted() and found.results[found.best].has_fitted
    assert found.ceiling <= max(found.best + 1, 1.05 * found.best)


def test_candidates_start_from_the_case_and_keep_to_the_constraints():
    card, case = find_gpu("rtx4090"), Case(dtype="amp-bf16")
    every = candidates(case, card, {})
    assert every[:3] == [case, replace(case, checkpointing=True), replace(case, dtype="bf16")]
    assert (every[-1].weights, every[-1].offload, every[-1].lora_rank) == ("nf4", 1, 16)
    whole = candidates(case, card, {"lora_rank": None, "optimizer": ["SGD"]})
    assert {(c.optimizer, c.weights, c.offload) for c in whole} == {("sgd", "dense", 0)}
    assert {c.dtype for c in candidates(Case(), find_gpu("t4"), {})} == {"fp32", "amp-fp16"}
    with pytest.raises(ValueError, match="LoRA only"):
        candidates(case, card, {"lora_rank": None, "weights": "nf4"})


@pytest.mark.slow
def test_each_answer_runs_and_one_sample_more_does_not(null, capsys):
    plan = memkit.fit(Case(MODEL, seq=2048), "t4:2GiB", limit=2)
    assert [(f.case.dtype, f.case.checkpointing) for f in plan] == [("fp32", False), ("fp32", True)]
    assert plan[0].max_batch < plan[1].max_batch and max(f.runs for f in plan) <= 5
    cases = [replace(f.case, batch=f.max_batch + more) for f in plan for more in (0, 1)]
    results = memkit.sweep(cases, gpu="t4:2GiB", attribute=False)
    assert [r.status for r in results] == ["ok", "oom"] * 2
    assert results[0].headroom == plan[0].headroom >= 0
    assert list(plan.to_pandas().max_batch) == [f.max_batch for f in plan]
    assert "batch 1:" in capsys.readouterr().err and "apply_checkpointing" in repr(plan)


@pytest.mark.slow
def test_the_code_of_an_answer_gives_the_peak_that_was_measured(null):
    pytest.importorskip("bitsandbytes")
    case = Case("transformer-500m:layers=1", "adamw", "bf16", "nf4", 8, 1, True, batch=4, seq=512)

    def by_hand(device):
        names = {"model": Transformer.from_preset(case.model)}
        exec(code_for(case, ModelFacts(0)), names)
        x = torch.randn(4, 512, 1024, device=device, dtype=torch.bfloat16)

        def step():
            names["optimizer"].zero_grad()
            names["model"](x).sum().backward()
            names["optimizer"].step()

        return step

    measured, applied = map(ok, memkit.sweep([case, by_hand], backend="null", warmup=1, steps=1))
    assert applied.steady_peak_allocated == pytest.approx(measured.steady_peak_allocated, rel=0.01)


def test_a_lower_bound_fits_only_with_its_allowance(null):
    def normalization(batch):
        def workload(device):
            layer = torch.nn.BatchNorm2d(1, device=device)
            x = torch.randn(batch, 1, 4096, 4096, device=device)
            return torch.no_grad()(lambda: layer(x))

        return workload

    (found,) = memkit.fit(normalization, "t4:2GiB", progress=False)
    # A sample takes 64 MiB in, 64 MiB out, and as much again is allowed.
    assert found.max_batch == (2 * GIB - find_gpu("t4").context - 2 * MIB) // (256 * MIB)
    assert found.beyond.status == "oom" and found.headroom >= 0 and found.runs <= 5


def test_cached_blocks_do_not_count_against_an_allowance(null):
    def growing(batch):
        def workload(device):
            layer = torch.nn.BatchNorm2d(1, device=device)

            @torch.no_grad()
            def step():
                # Each is too large for the blocks that the last one has left in the cache.
                for rows in (1024, 2048, 4096):
                    layer(torch.empty(batch, 1, rows, 4096, device=device))

            return step

        return workload

    (found,) = memkit.fit(growing, "t4:2GiB", progress=False)
    assert found.max_batch == (2 * GIB - find_gpu("t4").context - 2 * MIB) // (256 * MIB)
    assert found.measurement.environment.gpu_memory == 2 * GIB and found.headroom >= 0
    assert found.measurement.caveats[-1].kind == "set-aside"


@pytest.mark.slow
def test_a_smaller_engine_fits_but_an_oom_that_the_workload_caught_does_not(null):
    def convolution(batch):
        def workload(device):
            weight = torch.empty(64, 64, 3, 3, device=device)
            x = torch.empty(batch, 64, 1024, 1024, device=device)

            def step():
                with suppress(torch.OutOfMemoryError):
                    torch.nn.functional.conv2d(x, weight, padding=1)
                torch.empty(1, device=device)

            return step

        return workload

    plan = memkit.fit(convolution, "a100-80gb:4GiB", progress=False)
    # A sample takes 256 MiB in and 256 MiB out, and the context 512 MiB.
    assert plan[0].max_batch == 6
    assert [caveat.kind for caveat in plan[0].measurement.caveats] == ["engine-fallback"]
    assert (
        plan[0].beyond.status == "ok"
        and "batch 7 does not count as fitting: the card ran out" in plan.notes[0]
    )


def test_several_ranks_fit_only_with_room_for_nccl():
    ranks = replace(ENVIRONMENT, world_size=2, nccl_allowance=(GIB, 3 * GIB))
    assert result(peak_reserved=ROOM - 3 * GIB, environment=ranks).has_fitted
    assert not result(peak_reserved=ROOM - 2 * GIB, environment=ranks).has_fitted


def test_if_nothing_fits_it_gives_the_nearest_miss_and_a_card_that_would_do(null, capsys):
    wide = "transformer-500m:layers=2,d=8192,ff=24576"
    only = ["--optimizer=adamw", "--dtype=fp32", "--lora-rank=none", "--checkpointing=off"]
    assert main(["fit", "--model", wide, "--gpu=t4", *only]) == 1
    shown = capsys.readouterr().out
    assert "Nearest miss: adamw, fp32 allocates 22." in shown
    assert (
        memkit.measure(Case(wide), gpu=shown.split("runs it is ")[1].rstrip(".\n")).status == "ok"
    )


def test_a_workload_that_cannot_run_is_an_error_and_not_a_miss(null):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        memkit.fit(lambda batch: lambda device: 1 / 0, "t4", progress=False)


@pytest.mark.parametrize(("optimizer", "status"), [("broken:Broken", 1), ("ao-adamwfp8", 2)])
def test_a_failing_workload_is_status_1_and_an_impossible_one_2(
    null, tmp_path, monkeypatch, optimizer, status
):
    (tmp_path / "broken.py").write_text("def Broken(*args, **kwargs): raise ValueError('mine')")
    monkeypatch.syspath_prepend(tmp_path)
    only = ["--dtype=fp32", "--lora-rank=none", "--checkpointing=off", f"--optimizer={optimizer}"]
    assert main(["fit", "--model=transformer-small", "--gpu=t4", *only]) == status
