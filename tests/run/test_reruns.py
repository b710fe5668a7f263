"""Which further runs follow from a result. No process is started."""

import sys
from dataclasses import replace

import pytest

from memkit.backends.selection import select_backend
from memkit.catalog.gpus import LARGEST_MEMORY
from memkit.records.attribution import AtOom
from memkit.records.command import Command
from memkit.records.measurement import Coverage, Ending, Observed
from memkit.report.measurement import render_measurement
from memkit.report.verdicts import verdict_line
from memkit.run.reruns import with_reruns
from memkit.run.results import to_measurement
from memkit.worker.protocol import Job, Loop, RerunReason, Result, Script, Suspect
from tests.samples import GIB, ran

OOM = Result("oom", "out of memory", finished_steps=2)
COLD = ran(rerun_reasons=(RerunReason.COLD_COMPILE,))


@pytest.fixture
def command(can_play):
    return Job(Script(Command(["train.py"])), select_backend(gpu="t4"), attribute=True)


def follow(job, first, *later):
    """What is reported, and the jobs that were run for it, which give `later`."""
    jobs, results = [], iter(later)
    return with_reruns(job, first, lambda again: jobs.append(again) or next(results)), jobs


def test_a_loop_is_run_again_once_for_each_reason(can_play):
    always = ran(rerun_reasons=tuple(RerunReason))
    _, jobs = follow(Job(Loop(b"", 3, 10), can_play, skip_unused_work=True), always, always, always)
    assert [job.skip_unused_work for job in jobs] == [True, False]


def test_a_command_is_repeated_for_a_cold_compile_unless_it_is_the_real_job(command):
    assert follow(command, COLD, ran(7))[0].memory.peak_allocated == 7
    assert follow(replace(command, has_terminal=True), COLD, ran(7))[0].memory.peak_allocated == 7
    assert follow(replace(command, backend=select_backend("cpu")), COLD) == (COLD, [])


def test_after_an_oom_the_need_is_found_and_then_the_smallest_card_that_it_fits(command):
    spilled = ran(GIB, "spilled")
    reported, jobs = follow(command, OOM, ran(20 * GIB), OOM, spilled, ran(20 * GIB))
    roomy, *cards = jobs
    assert (roomy.backend.gpu_memory, roomy.script.steps, roomy.attribute) == (
        LARGEST_MEMORY,
        None,
        True,
    )
    sizes = [job.backend.gpu_memory for job in cards]
    assert sizes == sorted(sizes) and sizes[0] > 20 * GIB
    assert (reported.status, reported.need.peak_allocated) == ("oom", 20 * GIB)
    assert reported.smallest_gpu == cards[2].backend.gpu_name


def test_a_need_that_cannot_be_found_is_said_to_be_unknown(command):
    reported, _ = follow(command, OOM, Result("error", "KeyError: 'x'\nTraceback"))
    assert (reported.status, reported.need) == ("oom", None)
    assert str(reported.caveats[0]) == "how much it needs is not known: KeyError: 'x'"


def test_if_only_the_allocators_cache_is_in_the_way_the_allowances_are_set_aside(command):
    job = replace(command, sets_allowances_aside=True)
    cached = ran(8 * GIB, "workspace", reserved=14 * GIB, allowance=2 * GIB)
    reported, (again,) = follow(job, cached, ran(8 * GIB, "workspace", allowance=2 * GIB))
    assert again.backend.gpu_memory == job.backend.gpu_memory - 2 * GIB
    assert [caveat.kind for caveat in reported.caveats] == ["workspace", "set-aside"]
    assert follow(job, cached, OOM)[0] == cached


def test_calls_that_may_hide_a_peak_are_made_to_run_and_at_last_all_are(command):
    hiding = ran(suspects=(Suspect(2 * GIB, 40, 41),))
    _, jobs = follow(command, hiding, replace(hiding), replace(hiding), ran())
    forced = [job.script.forced_calls[-1] for job in jobs]
    assert forced == [(40, 41), (40, 41), (0, sys.maxsize)]
    reported, _ = follow(command, hiding, Result("error", "EOFError"))
    assert to_measurement(command, reported).verdict == "uncertain"
    assert "may take up to 2.00 GiB" in reported.caveats[0].message


def test_a_job_that_fails_after_skipping_runs_again_without(command):
    failed = Result("error", "stale", rerun_reasons=(RerunReason.SKIPPING_MAY_HAVE_FAILED,))
    reported, (again,) = follow(command, failed, ran(7))
    assert (again.script.is_plain, reported.memory.peak_allocated) == (True, 7)


def test_a_search_for_a_card_that_is_cut_short_does_not_say_that_none_fits(command):
    late = ran(20 * GIB, coverage=Coverage(steps=9, ended_by=Ending.TIMEOUT))
    for later in ([ran(20 * GIB), late], [late]):
        report = render_measurement(to_measurement(command, follow(command, OOM, *later)[0]))
        assert "is not known" in report and "ran on none" not in report


@pytest.mark.filterwarnings("ignore:taking 'A100'")
@pytest.mark.parametrize(
    ("result", "later", "verdict", "words"),
    [
        (ran(10 * GIB), [], "fits", "the same holds on a100-40gb"),
        (ran(50 * GIB), [], "uncertain", "but it does not fit on a100-40gb"),
        (ran(38 * GIB, reserved=45 * GIB), [OOM], "uncertain", "but it does not fit on a100-40gb"),
    ],
)
def test_a_name_of_two_sizes_gets_a_verdict_for_each(command, result, later, verdict, words):
    job = replace(command, backend=select_backend(gpu="A100"))
    measurement = to_measurement(job, follow(job, result, *later)[0])
    assert measurement.verdict == verdict
    assert verdict_line(measurement).startswith("it fits on a100-80gb")
    assert words in verdict_line(measurement)


def test_near_the_cards_end_every_step_decides_or_else_a_smaller_card(command):
    tight = ran(12 * GIB, reserved=14 * GIB, observed=Observed(shapes_varied=True))
    job = replace(command, explain_oom=False)
    assert follow(job, tight) == (tight, [])
    reported, (again,) = follow(job, replace(tight, allocations_skipped=10**6), OOM)
    assert (reported.status, again.script.forced_calls) == ("oom", ((0, sys.maxsize),))
    for later, verdict in ((ran(), "fits"), (OOM, "uncertain")):
        reported, (again,) = follow(job, replace(tight, allocations_skipped=10**8), later)
        assert again.backend.gpu_memory == pytest.approx(0.95 * job.backend.gpu_memory)
        assert to_measurement(job, reported).verdict == verdict


@pytest.mark.parametrize(("gib", "status"), [(2, "ok"), (20, "oom")])
def test_an_oom_for_fragments_alone_is_confirmed_by_every_step(command, gib, status):
    failed = replace(OOM, at_oom=AtOom(requested=gib * GIB, allocated=GIB), allocations_skipped=9)
    assert follow(replace(command, explain_oom=False), failed, ran())[0].status == status
