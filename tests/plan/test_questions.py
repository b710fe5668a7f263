"""Which card, how many, how long a sequence, how fast; and the same for a command."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import memkit
from memkit import Case, Command
from memkit.catalog.gpus import find_gpu
from memkit.cli import main
from memkit.plan import answers
from memkit.plan.batches import BatchSearch, Scouts
from memkit.plan.candidates import candidates, least_memory
from memkit.plan.facts import ModelFacts
from memkit.plan.hardware import list_hardware
from memkit.plan.scales import command_at, scale_of
from memkit.records.attribution import AtOom
from memkit.records.measurement import Coverage, Ending, Observed, PhasePeaks, TensorShape
from tests.samples import ENVIRONMENT, GIB, MIB, result

PLAIN = {"optimizer": "adamw", "dtype": "fp32", "lora_rank": None, "checkpointing": False}
WIDE = "transformer-500m:layers=8,d=2048,ff=12288"  # 8 GiB with its gradients and AdamW's state
FIRST_STEPS = Coverage(steps=13, ended_by=Ending.STEPS)
CONTEXT = find_gpu("t4").context


def peaking_at(peak, **more):
    if peak > ENVIRONMENT.gpu_memory - ENVIRONMENT.context_allowance:
        return result(status="oom", at_oom=AtOom(requested=peak, step=50))
    return result(
        peak_allocated=peak, peak_reserved=peak, phase_peaks=PhasePeaks(GIB, peak), **more
    )


def rows(size):
    def step(device):
        torch.empty(size, 128 * MIB, dtype=torch.uint8, device=device)

    return lambda device: lambda: step(device)


def test_the_smallest_cards_that_fit_come_first_with_one_answer_each(null):
    cards = ["t4:4GiB", "t4:1GiB", "t4:2GiB", "t4:3GiB"]
    plan = memkit.fit(rows, cards, min_batch=7, limit=2, progress=False)
    assert [(found.gpu, found.max_batch) for found in plan] == [
        (f"t4:{size}GiB", (size * GIB - CONTEXT) // (128 * MIB)) for size in (2, 3)
    ]
    assert plan.notes[0] == "Nothing fits t4:1GiB." and "the 1 that come after" in plan.notes[1]


def test_hardware_is_ordered_by_the_number_of_cards_and_then_their_memory(null):
    found = list_hardware("h100, t4", [2, 1], ["fsdp", "tp"])
    assert list(map(str, found[:4])) == ["t4", "h100", "2 x t4 (fsdp2)", "2 x t4 (tp)"]
    sizes = [each.card.memory for each in list_hardware("all", 1)]
    assert sizes == sorted(sizes) and len(sizes) > 20


@pytest.mark.slow
def test_it_finds_how_many_cards_and_under_which_parallelism(null):
    plan = memkit.fit(Case(WIDE, seq=1024), "t4:8GiB", world_size=[1, 8], limit=1, **PLAIN)
    (found,) = plan
    assert (found.case.world_size, found.case.parallelism) == (8, "fsdp2")
    assert plan.notes[0] == "Nothing fits t4:8GiB, 8 x t4:8GiB (ddp)."
    tokens = 8 * found.max_batch * 1024
    assert found.estimated_tokens_per_second == tokens / found.measurement.estimated_step_seconds


def test_answers_can_be_ranked_by_their_estimated_speed(null):
    case, cards = Case("transformer-500m:layers=2", seq=4096), ["t4:2GiB", "h100:3GiB"]
    plan = memkit.fit(case, cards, sort="speed", progress=False, **PLAIN)
    assert [found.gpu for found in plan] == cards[::-1]
    assert "tokens/s" in repr(plan) and repr(plan).count(" ~") == 2


def test_the_longest_sequence_runs_and_the_next_does_not(null):
    case = Case("transformer-500m:layers=2", batch=16, seq=100)
    plan = memkit.fit(case, "t4:2GiB", largest="seq", limit=1, progress=False)
    (found,) = plan
    assert found.max_seq == found.case.seq > 128 and found.case.batch == found.max_batch == 16
    assert (found.beyond.case.seq, found.beyond.status) == (found.max_seq + 128, "oom")
    assert "longest seq" in repr(plan)


def test_no_sequence_is_longer_than_the_models_context(null):
    context = memkit.catalog.models.find_preset("gpt-tiny").seq
    plan = memkit.fit(Case("gpt-tiny", seq=16), "t4", largest="seq", limit=1, progress=False)
    assert plan[0].max_seq == context and plan[0].beyond is None and "context" in plan.notes[0]


def test_only_the_placeholders_of_a_command_are_filled_in(null):
    command = Command(["train.py", "--size={batch}x{seq}", '{"a": {}}'])
    scale = scale_of(command, "seq", batch=3, seq=None)
    filled = command_at(command, list_hardware("t4", 4)[0], scale, point=2)
    assert filled == Command(["train.py", "--size=3x256", '{"a": {}}'], world_size=4)


@given(st.integers(1, 3000), st.booleans())
def test_a_command_that_runs_out_of_data_is_not_said_to_fit_any_batch(samples, drops_last):
    search = BatchSearch(1, must_grow_from=64)
    while wanted := search.wanted():
        batch = wanted[0].batch
        used = 0 if drops_last and batch > samples else min(batch, samples)
        search.note(wanted[0], peaking_at(GIB + used * MIB))
    assert search.stall[0] == search.best and len(search.results) < 12
    assert search.best <= samples or not drops_last


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("-- train.py", "has no {batch}"),
        ("--largest seq -- train.py {batch}", "has no {seq}"),
        ("-- train.py {batch} {seq}", "give {seq} a value"),
        ("--dtype bf16 -- train.py {batch}", "--dtype is for --model"),
        ("", "either --model"),
        ("--model gpt-tiny --parallelism fsdp", "needs several cards"),
        ("--model gpt-tiny --world-size 2 --parallelism tp --lora-rank 4", "not split"),
        ("--model gpt-tiny --world-size 0", "world_size"),
    ],
)
def test_a_question_that_has_no_answer_is_refused_at_once(null, capsys, arguments, hint):
    assert main(["fit", "--gpu=t4", *arguments.split()]) == 2
    assert hint in capsys.readouterr().err


def test_a_step_trains_on_each_ranks_batch_unless_they_share_one():
    case = Case(batch=2, seq=100, world_size=4)
    assert answers.work_of_a_case(case, takes_tokens=True) == (8, 800)
    assert answers.work_of_a_case(replace(case, parallelism="tp"), takes_tokens=False) == (2, None)
    ids = (TensorShape("int64", (2, 100)),)
    seen, ranks = Observed(largest_input=ids, backward_passes=3), replace(ENVIRONMENT, world_size=4)
    assert answers.work_of_a_command(result(observed=seen, environment=ranks)) == (24, 2400)
    assert answers.work_of_a_command(result(observed=replace(seen, shapes_varied=True))) == (
        None,
        None,
    )


def test_experts_count_as_nf4_and_lora_leave_them():
    facts = ModelFacts(1110, in_layers=100, in_experts=1000, in_experts_lora=1)
    case = Case(dtype="bf16", weights="nf4", lora_rank=4, checkpointing=True)
    weights, adapters = 10 * 2 + 1100 // 2, 4 * 2
    assert least_memory(case, facts) == weights + 4 * adapters
    assert least_memory(replace(case, checkpointing=False), facts) == weights + 3 * adapters + 2000
    assert least_memory(replace(case, weights="float8"), facts) == 20 + 100 + 2000 + 4 * adapters
    tried = candidates(Case(), find_gpu("l4"), {}, has_experts=True)
    assert {(c.weights, c.offload) for c in tried} == {("dense", 0), ("nf4", 0)}


def search_a_command(longest, coverage=None):
    """Its first steps take 300 MiB a sample, and its longest batch so many times that."""
    search, tried = BatchSearch(1, scouts=Scouts.FIRST_STEPS), []
    while wanted := search.wanted():
        tried.append(trial := wanted[0])
        each, done = (
            (300 * MIB, FIRST_STEPS) if trial.is_scout else (int(longest * 300 * MIB), coverage)
        )
        search.note(trial, peaking_at(GIB + trial.batch * each, coverage=done))
    return search.best, tried


@given(st.floats(1, 4))
def test_a_commands_batch_is_that_of_its_whole_job(longest):
    best, tried = search_a_command(longest)
    room = ENVIRONMENT.gpu_memory - ENVIRONMENT.context_allowance - GIB
    assert best == room // int(longest * 300 * MIB) and (best, False) in tried and len(tried) <= 8


def test_a_job_without_an_end_is_not_waited_for_at_each_batch():
    best, tried = search_a_command(1, Coverage(steps=99, ended_by=Ending.TIMEOUT))
    assert best == search_a_command(1)[0]
    assert sum(not trial.is_scout and trial.batch <= best for trial in tried) <= 2
