"""Step detection, on made-up events."""

from types import SimpleNamespace

import pytest

from memkit.probes import events
from memkit.records.command import Command
from memkit.records.measurement import Ending, Observed
from memkit.worker.protocol import Script
from memkit.worker.steps import StepFinder


def optimizer(*parameters):
    return SimpleNamespace(param_groups=[{"params": list(parameters)}])


FIRST, SECOND = optimizer(object()), optimizer(object())
EVENTS = {
    "made": [events.OptimizerMade()],
    "f": [events.ModuleEntered("model")],
    "eval": [events.ModuleEntered("model", with_gradients=False)],
    "b": [events.BackwardStarted(), events.BackwardEnded()],
    "grad": [events.BackwardStarted((), False), events.BackwardEnded(False)],
    "failed": [events.BackwardStarted(), events.BackwardEnded(has_failed=True)],
    "fused": [
        events.BackwardStarted(),
        events.UpdateEnded(FIRST),
        events.UpdateEnded(SECOND),
        events.BackwardEnded(),
    ],
    "u": [events.UpdateEnded(FIRST)],
    "v": [events.UpdateEnded(SECOND)],
    "inner": [events.UpdateEnded(SECOND, is_outermost=False)],
}


class Stopped(Exception):
    pass


class Story:
    """Plays a script's words. It marks the end of set-up [, that of a step | and a stop !"""

    def __init__(self, words, steps=None, changes_weights=True):
        stream, self.told, self.steady = events.Events(), [], []
        self.finder = StepFinder(
            stream, Script(Command(["x"]), steps), self, self.stop, lambda: changes_weights
        )
        self.finder.start()
        try:
            for word in words.split():
                self.told.append(word)
                for event in EVENTS[word]:
                    stream.send(event)
        except Stopped:
            self.told.append("!")
        self.finder.finish(was_stopped="!" in self.told)

    def stop(self):
        raise Stopped

    def end_set_up(self, has_a_forward):
        self.told.insert(-1, "[")

    def end_step(self, steady):
        self.told.append("|")
        self.steady.append(steady)

    def count_work_from_here(self):
        self.counted_from = len(self.steady)

    def restart(self):
        self.steady = []

    def end_tail(self, steady):
        pass


@pytest.mark.parametrize(
    ("told", "steps"),
    [
        pytest.param("made [ f b u | f b u |", 2, id="plain"),
        pytest.param("made [ f b f b u | f b f b u |", 2, id="accumulation"),
        pytest.param("made made [ f b u | f b v f b u f b v |", 2, id="two optimizers"),
        pytest.param("made [ f b inner u | f b inner u |", 2, id="a wrapped optimizer"),
        pytest.param("made [ f fused | f fused |", 2, id="stepping in backward"),
        pytest.param("[ f b eval f | b f | b |", 3, id="no optimizer"),
        pytest.param("[ f grad b f | grad b |", 2, id="autograd.grad is no step"),
        pytest.param("[ f failed f b |", 1, id="a backward that raised"),
        pytest.param("[ f b f | b made f b u |", 1, id="a warm-up before the optimizer"),
    ],
)
def test_steps_end_where_the_script_has_made_them(told, steps):
    story = Story(told.replace("[", "").replace("|", ""))
    assert (" ".join(story.told), story.finder.steps_made) == (told, steps)


@pytest.mark.parametrize(
    ("steps", "told"),
    [
        (2, "made [ f b u | v f b u v | !"),
        (1, "made [ f b u | v f !"),  # only the next forward shows that the first step is whole
    ],
)
def test_a_script_is_stopped_after_its_last_step_and_no_sooner(steps, told):
    assert " ".join(Story("made" + " f b u v" * 4, steps).told) == told


def test_the_first_step_is_the_warm_up_and_the_second_has_its_work_counted():
    story = Story("made" + " f b u" * 3)
    assert (story.steady, story.counted_from) == ([False, True, True], 1)


@pytest.mark.parametrize(
    ("words", "observed", "was_stopped", "kinds"),
    [
        ("f b u", Observed(), False, ["one-step", "few-steps"]),
        ("f b u " * 2, Observed(), True, ["no-evaluation"]),
        ("f b u " * 2, Observed(evaluation=True, shapes_varied=True), True, ["varied-shapes"]),
    ],
)
def test_what_the_steps_leave_open_is_a_caveat(words, observed, was_stopped, kinds):
    finder = Story(words, steps=2).finder
    ending = Ending.STEPS if was_stopped else Ending.ITSELF
    assert [c.kind for c in finder.caveats(observed, ending, observed.evaluation)] == kinds


def test_trials_before_an_optimizer_use_up_no_steps():
    story = Story("f b " * 5 + "made" + " f b u" * 4, steps=3, changes_weights=False)
    assert (story.told.count("u"), story.finder.steps_made) == (3, 3)


@pytest.mark.parametrize(("changes_weights", "passes"), [(True, 3), (False, 35)])
def test_a_script_that_never_makes_an_optimizer_is_stopped_too(changes_weights, passes):
    assert Story("f b " * 50, 3, changes_weights).told.count("b") == passes
