"""A report's first line, the line at a terminal, and a job's time and cost."""

from dataclasses import replace

import pytest

from memkit.cli.options import price
from memkit.common.curves import Curves
from memkit.pytest_plugin.gating import limit_objection
from memkit.records.attribution import AtOom, Line
from memkit.records.measurement import Coverage, Ending, PeakStep
from memkit.report.verdicts import verdict_line
from memkit.run.progress import job_text
from tests.samples import GIB, MIB, attributed, ran, result

PEAK = PeakStep(
    number=1400, phase="backward", inputs="ids int64[8, 99], x int64[8]", typical_peak=GIB
)
WHERE = "at step 1,400 (in backward, ids int64[8, 99]); a typical step takes 1.00 GiB"


def test_it_names_the_step_phase_and_input_of_the_peak_or_of_the_oom():
    fitting = replace(attributed(3 * GIB), peak_step=PEAK)
    assert verdict_line(fitting) == f"it fits on t4 (16.00 GiB), with a peak of 3.00 GiB {WHERE}"
    death = AtOom(step=12, phase="evaluation")
    dying = result(status="oom", at_oom=death, peak_step=PEAK, needed_allocated=20 * GIB)
    assert verdict_line(dying).endswith(
        f"at step 12 (in an evaluation): it needs 20.00 GiB {WHERE}"
    )


def test_it_says_how_much_of_the_job_ran():
    done = Coverage(steps=30, total_steps=2000, ended_by=Ending.TIMEOUT)
    late = replace(attributed(), coverage=done)
    assert verdict_line(late).endswith("in 30 of 2,000 steps before the timeout")
    assert (late.verdict, late.has_fitted) == ("fits-so-far", False)


@pytest.mark.parametrize(("total", "verdict"), [(100, "fits-so-far"), (1000, "does-not-fit")])
def test_a_leak_is_followed_to_the_last_step(total, verdict):
    short = attributed()
    leaking = replace(
        short,
        attribution=replace(short.attribution, leaks=(Line("net.py", 5, "f", "", 64 * MIB),)),
        coverage=Coverage(steps=3, total_steps=total, ended_by=Ending.STEPS),
    )
    assert leaking.verdict == verdict
    assert ("fills the card at step 240 of 1,000" in verdict_line(leaking)) == (total == 1000)


def test_a_job_that_fits_only_by_paging_says_so():
    lines = [verdict_line(replace(attributed(12 * GIB), peak_managed=n * GIB)) for n in (2, 8)]
    assert ["only by paging 4.25 GiB" in line for line in lines] == [False, True]


def test_a_limit_fails_if_a_caught_oom_had_asked_for_more():
    caught = replace(attributed(GIB), at_oom=AtOom(requested=20 * GIB, allocated=GIB))
    assert "had asked for 21.00 GiB" in limit_objection(2 * GIB, caught)
    assert limit_objection(30 * GIB, caught) is None


def test_the_terminal_has_the_step_the_peak_and_the_time_left():
    done = Coverage(steps=1000, total_steps=4000, ended_by=Ending.ITSELF)
    so_far = ran(GIB, coverage=done, lifetime=(5, 35))
    assert job_text(so_far) == "memkit: step 1,000 of 4,000, peak 1.00 GiB, about 1:30 left"


def test_sizes_that_did_not_run_lie_between_those_that_did():
    curves = Curves()
    for size in (100, 1000):
        curves.measure("step", size, size / 10)
    for size in (100, 400, 400, 1000):
        curves.count("step", size)
    assert (curves.total(), curves.median()) == (190, 40)


@pytest.mark.parametrize("text", ["2.49", "$2.49", " 2,49", "$2.49/hr"])
def test_a_price_is_read_as_people_type_it(text):
    assert price(text) == 2.49
