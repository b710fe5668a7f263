"""When a call may be skipped, and what its outputs' sizes are. No process is started."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memkit.probes.ledger import Ledger, Reading
from memkit.worker.skipping.dimensions import Dimensions
from memkit.worker.skipping.history import Growth, History, Inputs, Record
from memkit.worker.skipping.shadow import Shadow

LAYERS = {
    "a language model": lambda b, n: (b, n, 50_000),
    "shifted and flattened": lambda b, n: (b * n, n - 1),
    "attention weights": lambda b, n: (b, n * n, 3 * n),
    "a strided convolution": lambda b, n: (b, (n + 2 - 3) // 2 + 1, -(-n // 8)),
}
SIZES = st.tuples(st.integers(1, 16), st.integers(32, 4000))


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_sizes_are_predicted_rightly_and_soon(layer):
    dimensions, chance, unknown = Dimensions(), random.Random(0), 0
    for _ in range(500):
        sizes = chance.randint(1, 16), chance.randint(32, 4000)
        if (predicted := dimensions.predict(sizes)) is None:
            dimensions.add(sizes, layer(*sizes))
            unknown += 1
        else:
            assert predicted == layer(*sizes)
    assert unknown < 25


def test_nothing_is_predicted_for_a_size_that_has_never_varied_or_by_outputs_that_do():
    dimensions = Dimensions()
    for length in (10, 20, 30):
        dimensions.add((8, length), (8, length))
    assert (dimensions.predict((8, 15)), dimensions.predict((7, 15))) == ((8, 15), None)
    dimensions.add((8, 10), (8, 9))
    assert dimensions.predict((8, 20)) is None


def play(calls, capacity=2**60, reads=None):
    """Each has a level and inputs, and rises by their elements. Gives those that ran."""
    history, ran = History(3, capacity), []
    if reads:
        setattr(history, reads, True)
    for level, inputs in calls:
        if history.reason_to_skip(inputs, level) is None:
            rise = math.prod(inputs.sizes)
            history.add(Record(inputs, level, rise, rise))
            ran.append((level, inputs))
    return ran


@given(st.lists(st.tuples(st.integers(0, 50_000), SIZES.map(Inputs)), min_size=1, max_size=200))
def test_no_skipped_call_would_have_set_the_peak(calls):
    def peak(some):
        return max(level + math.prod(inputs.sizes) for level, inputs in some)

    assert peak(play(calls)) >= peak(calls) / 1.001


def test_of_ten_thousand_random_lengths_few_run():
    chance = random.Random(0)
    calls = [(0, Inputs((8, int(chance.lognormvariate(5, 1)) + 1))) for _ in range(10_000)]
    assert len(play(calls)) < 40


def test_near_the_cards_limit_each_new_size_runs():
    calls = [(0, Inputs((size,))) for size in (1000, 1000, 1000, 990, 990)]
    assert [len(play(calls, capacity)) for capacity in (1010, 10_000)] == [4, 3]


@pytest.mark.parametrize(
    ("reads", "other"),
    [("reads_flags", Inputs((8,), (1,), (5,))), ("reads_counts", Inputs((8,), (0,), (6,)))],
)
def test_other_contents_count_only_for_a_model_that_reads_values(reads, other):
    calls = [(0, Inputs((8,), (0,), (5,)))] * 3 + [(0, other)]
    assert (len(play(calls)), len(play(calls, reads=reads))) == (3, 4)


@pytest.mark.parametrize(("kept_when_skipped", "forbids"), [(1, False), (0, True)])
def test_a_small_leak_forbids_skipping_only_if_skipping_would_hide_it(kept_when_skipped, forbids):
    growth = Growth()
    for blocks in (10, 11, 12):
        growth.note_call(blocks, 4 * blocks)
    assert (growth.forbids_skipping(100), growth.forbids_skipping(1)) == (False, True)
    growth.was_skipped = True
    assert growth.note_call(12 + kept_when_skipped, 0) == 4 * forbids
    assert growth.forbids_skipping(100) == forbids


class MadeUpLedger(Ledger):
    level = peak = 0

    def take(self, *sizes):
        for size in sizes:
            self.level += size
            self.peak = max(self.peak, self.level)

    def _read(self):
        peak, self.peak = self.peak, self.level
        return Reading(0, 0, 0, 0, 0, requested=self.level, peak_requested=peak)


def test_what_is_allocated_while_a_skipped_graph_would_be_alive_is_a_suspect():
    shadow = Shadow(ledger := MadeUpLedger())
    ledger.take(1000, -1000)
    shadow.call, debt = 7, shadow.borrow(600, call=6)
    ledger.take(300, -300)
    shadow.update()
    assert shadow.suspects == ()
    ledger.take(500, -500)
    shadow.repay(debt)
    assert shadow.suspects == ((1100, 6, 7),)
    ledger.take(1100)
    shadow.update()
    assert shadow.suspects == ()
