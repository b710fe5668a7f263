"""Whether the first rank stands for all, and what shares a card. No process is started."""

from dataclasses import replace

import pytest

from memkit.backends.selection import select_backend
from memkit.records.attribution import AtOom
from memkit.records.command import Command
from memkit.run.launch.sharing import with_its_cards_others
from memkit.run.other_ranks import with_doubt_of_the_rest, with_other_ranks
from memkit.run.results import to_measurement
from memkit.worker.protocol import CardUse, Job, Result, Script
from tests.samples import GIB, ran


@pytest.fixture
def job(can_play):
    return Job(Script(Command(["train.py"])), select_backend(gpu="t4"))


def rank(number, peak=GIB, inputs="int64[8, 512]", size=64, **fields):
    return ran(peak, rank=number, world_size=size, opening=((peak, inputs),) * 2, **fields)


def ranks_run(job, last, *later):
    jobs, results = [], iter(later)
    _, result = with_other_ranks(job, rank(0), last, lambda j: jobs.append(j) or next(results))
    return [each.command.ranks for each in jobs], [caveat.kind for caveat in result.caveats]


@pytest.mark.parametrize("last", [rank(63), rank(63, GIB // 2)])
def test_a_last_rank_that_needs_no_more_costs_no_further_run(job, last):
    assert ranks_run(job, last) == ([], [])


@pytest.mark.parametrize(
    "last",
    [
        rank(63, 2 * GIB),
        rank(63, inputs="int64[8, 77]"),
        rank(63, cards=(CardUse("0/0", False, 1, 1, 1),)),
        Result("oom", "no room", rank=63),
    ],
)
def test_if_it_differs_a_whole_node_runs_with_it(job, last):
    assert ranks_run(job, last, rank(63)) == ([(*range(8), 63)], [])


def test_one_that_fails_alone_is_tried_with_the_first_and_then_leaves_a_doubt(job):
    failed = Result("error", "it waits for rank 0")
    assert ranks_run(job, failed, rank(63)) == ([(0, 63)], [])
    assert ranks_run(job, failed, failed) == ([(0, 63)], ["unlike-ranks"])


@pytest.mark.parametrize(("third", "verdict"), [(GIB, "fits"), (2 * GIB, "uncertain")])
def test_ranks_that_did_not_run_are_in_doubt_if_those_in_the_middle_differ(job, third, verdict):
    job = replace(job, workload=replace(job.script, stands_for_all_ranks=True))
    some = rank(0), rank(1), rank(2, third), rank(63, 3 * GIB)
    result = with_doubt_of_the_rest(job, replace(some[-1], ranks=some))
    assert to_measurement(job, result).verdict == verdict


def process(gib, lifetime=(0, 9), card="0/0", cache=0, kept=None):
    size, reserved = gib * GIB, (gib + cache) * GIB
    use = CardUse(card, True, size, reserved, reserved if kept is None else kept)
    return ran(size, reserved=reserved, cards=(use,), lifetime=lifetime)


@pytest.mark.parametrize(
    ("other", "gib", "verdict"),
    [
        (process(4, (5, 20)), 12, "fits"),
        (process(7, (5, 20)), 15, "does-not-fit"),
        (process(4, cache=4), 12, "uncertain"),
        (process(7, kept=0), 15, "uncertain"),
        (process(7, (10, 20)), 8, "fits"),
        (process(7, card="0/1"), 8, "fits"),
    ],
)
def test_processes_add_up_if_they_are_on_one_card_at_once(job, other, gib, verdict):
    own = process(8)
    result = to_measurement(job, with_its_cards_others(own, [own, other], job.backend.card))
    assert (result.peak_allocated, result.verdict) == (gib * GIB, verdict)
    assert result.environment.context_allowance == job.backend.card.context * (1 + (gib > 8))


def test_like_ranks_that_all_run_out_of_memory_cost_no_further_run(job):
    first = Result("oom", at_oom=AtOom(requested=GIB), rank=0, world_size=64)
    assert with_other_ranks(job, first, replace(first, rank=63), pytest.fail) == (job, first)


def test_one_that_differs_for_want_of_a_broadcast_is_tried_with_the_first(job):
    alone = replace(rank(63, inputs="int64[1]"), caveats=ran(GIB, "absent-rank").caveats)
    assert ranks_run(job, alone, rank(63)) == ([(0, 63)], [])
