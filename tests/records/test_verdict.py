"""One verdict, which the report, the limit, the planner and advice all go by."""

from dataclasses import replace

import pytest

from memkit.backends.selection import select_backend
from memkit.plan.batches import BatchSearch
from memkit.pytest_plugin.gating import limit_objection
from memkit.records.advice import Application, Change
from memkit.records.command import Command
from memkit.records.measurement import Coverage, Ending
from memkit.report.verdicts import verdict_line
from memkit.run.advice import advise
from memkit.run.results import to_measurement
from memkit.worker.protocol import Job, Result, Script
from tests.samples import ENVIRONMENT, GIB, ran, result

OOM = Result("oom", "out of memory", need=ran(15 * GIB).memory)
# What a job on a T4 has left, its verdict, and how its report starts.
ENDINGS = {
    "plain": (ran(), "fits", "it fits on t4"),
    "room for NCCL": (ran(10 * GIB, world_size=8), "fits", "it fits on t4"),
    "cut short": (
        ran(coverage=Coverage(steps=3, ended_by=Ending.STEPS)),
        "fits-so-far",
        "it fits so far",
    ),
    "no room for NCCL": (ran(13 * GIB, world_size=8), "uncertain", "it may not fit"),
    "no room for a workspace": (
        ran(13 * GIB, "workspace", allowance=2 * GIB),
        "uncertain",
        "it may not fit",
    ),
    "caught": (ran(GIB, "oom-caught"), "uncertain", "it may not fit"),
    "spilled": (
        ran(GIB, "oom-caught", "spilled"),
        "does-not-fit",
        "it does not fit on t4 (14.58 GiB): (spilled)",
    ),
    "oom": (OOM, "does-not-fit", "out of memory"),
    "error": (Result("error", "KeyError"), None, "no figure"),
}


@pytest.mark.parametrize(("left", "verdict", "line"), ENDINGS.values(), ids=ENDINGS)
def test_all_who_ask_whether_it_fits_get_one_answer(can_play, left, verdict, line):
    job = Job(Script(Command(["train.py"])), select_backend(gpu="t4"))
    measured, fits = to_measurement(job, left), verdict in ("fits", "fits-so-far")
    assert measured.verdict == measured.to_dict()["verdict"] == verdict
    assert verdict_line(measured).startswith(line)
    assert bool(limit_objection(100 * GIB, measured)) == (verdict in ("does-not-fit", None))

    search = BatchSearch(1, 1)
    search.results[1] = measured
    assert search.best == int(fits)

    def run_all(jobs):
        applied = (Application(Change.CHECKPOINTING, True, "an edit"),)
        on_its_card = jobs[0].backend.gpu_memory == job.backend.gpu_memory
        return [replace(left if on_its_card else ran(), applications=applied) for _ in jobs]

    assert (advise(job, OOM, run_all).fitting is not None) == fits


def test_without_a_card_there_is_no_verdict():
    on_the_cpu = replace(ENVIRONMENT, gpu=None, gpu_memory=None)
    assert [result(status=s, environment=on_the_cpu).verdict for s in ("ok", "oom")] == [None, None]
