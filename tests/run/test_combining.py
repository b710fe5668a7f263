"""One Result out of those of a command's processes, which are made up here."""

import pytest

from memkit.backends.selection import select_backend
from memkit.common.job_folder import JobFolder
from memkit.records.command import Command
from memkit.records.measurement import Coverage, Ending
from memkit.run.launch.combining import Cause, Ended, combine
from memkit.worker.protocol import Job, Result, Script
from tests.samples import GIB, ran

IDLE = Result("unsupported", "the script never used the GPU", was_idle=True)
RAISED = Result("error", "KeyError: 'x'")


@pytest.fixture
def combined(tmp_path):
    def call(*results, cause=Cause.EXITED, code=0, lost=0, progress=(), **options):
        job = Job(Script(Command(["train.py"], **options)), select_backend("cpu"), timeout=5)
        return combine(
            job, Ended(cause, code, list(results), lost, None, progress), JobFolder(tmp_path)
        )

    return call


def test_the_highest_rank_is_reported_and_a_launcher_is_none(combined):
    result = combined(IDLE, ran(GIB, rank=0), ran(3 * GIB, rank=1), ran(2 * GIB, rank=2))
    assert (result.rank, len(result.ranks)) == (1, 3)


def test_a_rank_that_spilled_counts_although_its_peak_is_lower(combined):
    assert combined(ran(2 * GIB, rank=0), ran(GIB, "spilled", rank=1)).rank == 1


def test_several_processes_of_a_rank_get_a_caveat(combined):
    result = combined(ran(GIB), ran(2 * GIB))
    assert (result.memory.peak_allocated, result.caveats[0].kind) == (2 * GIB, "several-processes")


def test_a_command_that_was_ended_after_its_steps_has_succeeded(combined):
    result = combined(ran(finished_steps=3), cause=Cause.STEPS_MADE, code=-9)
    assert (result.status, result.exit_status) == ("ok", 0)


@pytest.mark.parametrize(
    ("cause", "ending", "status"),
    [(Cause.TIMED_OUT, "timeout", 124), (Cause.SIGNALLED, "signal", 143)],
)
def test_a_command_that_is_cut_short_has_its_figures_so_far(combined, cause, ending, status):
    so_far = ran(GIB, coverage=Coverage(steps=7, total_steps=90, ended_by=Ending.ITSELF))
    result = combined(cause=cause, code=-15, lost=1, progress=[so_far])
    assert (result.status, result.memory.peak_allocated, result.exit_status) == ("ok", GIB, status)
    assert result.coverage == Coverage(steps=7, total_steps=90, ended_by=ending)


@pytest.mark.parametrize(
    ("results", "ending", "expected"),
    [
        ([], {}, ("unsupported", "the script never imported torch", 0)),
        ([IDLE], {}, ("unsupported", IDLE.message, 0)),
        ([IDLE, RAISED], {"code": 1}, ("error", RAISED.message, 1)),
        ([ran()], {"code": 3}, ("error", "the script exited with 3", 3)),
        ([ran(oom_in_last_step="no room")], {"code": 1}, ("oom", "no room", 1)),
        ([], {"code": -11}, ("crashed", "the script was killed by SIGSEGV", 139)),
        ([ran()], {"lost": 1}, ("crashed", "a process that used the GPU was killed", 0)),
        ([], {"cause": Cause.TIMED_OUT}, ("timeout", "no result after 5 s", 124)),
        ([ran(rank=0)], {"ranks": [0, 7]}, ("error", "rank 7 gave no figure", 0)),
    ],
)
def test_a_command_without_a_whole_figure_says_why(combined, results, ending, expected):
    result, (status, message, exit_status) = combined(*results, **ending), expected
    assert (result.status, result.exit_status, result.memory) == (status, exit_status, None)
    assert result.message.startswith(message)
