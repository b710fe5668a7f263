"""Fast-forwarding against running every step. `make trainers` runs it, and with -s it prints."""

import os
import shutil

import pytest

from memkit.backends.selection import select_backend
from memkit.records.command import Command
from memkit.run.runs import Run, Schedule
from tests.trainers.test_trainers import DEEPSPEED, FSDP

pytestmark = [
    pytest.mark.usefixtures("null"),
    pytest.mark.skipif("MEMKIT_TEST_ALL_TRAINERS" not in os.environ, reason="in `make trainers`"),
]
TORCHRUN = "torchrun --nproc-per-node 4"
ACCUMULATING = "--gradient_accumulation_steps 3"
JOBS = {
    "plain": "whole_job.py plain",
    "two-models": "whole_job.py two_models",
    "ddp": f"{TORCHRUN} whole_job.py ddp",
    "fsdp2": f"{TORCHRUN} whole_job.py fsdp2",
    "zero-2": f"{DEEPSPEED} whole_job.py deepspeed 2",
    "zero-3": f"{DEEPSPEED} whole_job.py deepspeed 3",
    "accelerate": "accelerate launch --num_processes 2 whole_job.py accelerate",
    "trainer": f"whole_job.py trainer {ACCUMULATING}",
    "trainer-fsdp": f"{FSDP} whole_job.py trainer --num_train_epochs 3 {ACCUMULATING}",
    "trl-sft": "whole_job.py trl sft",
    "trl-dpo": "whole_job.py trl dpo",
    "lightning": "whole_job.py lightning 1",
    "lightning-ddp": "whole_job.py lightning 2",
}


def both_ways(words, memory, **settings):
    schedule = Schedule(steps=None, explain_oom=False, **settings)
    card = select_backend("null", f"a100-80gb:{int(memory)}")
    runs = [Run(Command(words.split(), every_step=every), schedule) for every in (False, True)]
    return [run.result(quiet=True) for run in [run.start(card) for run in runs]]


@pytest.mark.parametrize("words", JOBS.values(), ids=JOBS)
def test_it_has_the_peak_the_time_and_the_verdicts_of_every_step(
    words,
    project,
    tmp_path,
    monkeypatch,
):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    fast, slow = both_ways(words, 2**37)
    assert (fast.verdict, slow.verdict) == ("fits", "fits"), (fast.message, slow.message)
    assert [finding for finding in fast.findings if finding.kind == "leak"] == []
    print(words, fast.coverage, fast.peak_allocated, slow.peak_allocated)
    assert fast.peak_allocated == pytest.approx(slow.peak_allocated, rel=0.005)
    assert fast.estimated_job_seconds == pytest.approx(slow.estimated_job_seconds, rel=0.1)
    assert fast.coverage.steps == slow.coverage.steps
    assert fast.coverage.skipped_calls > fast.coverage.run_calls
    beside = slow.environment.context_allowance + slow.allowances
    for share in (0.97, 1.03):
        fast_verdict, slow_verdict = (
            result.verdict
            for result in both_ways(
                words,
                beside + share * slow.peak_allocated,
                checks_other_ranks=False,
                attribute=False,
            )
        )
        print(share, fast_verdict, slow_verdict)
        assert fast_verdict == slow_verdict is not None


@pytest.mark.parametrize("name", ["plain", "two-models", "trainer"])
def test_it_has_the_verdicts_of_every_step_around_the_smallest_card_that_holds_the_fragments(
    name,
    project,
    monkeypatch,
):
    monkeypatch.chdir(project)
    need = 0.97 * both_ways(JOBS[name], 2**37, attribute=False)[1].peak_allocated + 2**29
    verdicts = []
    while len(verdicts) < 10 and ["fits"] * 2 not in verdicts:
        verdicts.append([each.verdict for each in both_ways(JOBS[name], need, attribute=False)])
        need *= 1.06
    print(name, verdicts)
    assert verdicts == [["does-not-fit"] * 2] * max(1, len(verdicts) - 1) + [["fits"] * 2]
