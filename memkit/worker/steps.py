"""Finds the steps of a script that knows nothing of memkit, from events alone."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from memkit.probes.events import (
    BackwardEnded,
    BackwardStarted,
    Events,
    ModelCalled,
    ModuleEntered,
    OptimizerMade,
    UpdateEnded,
)
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Ending, Observed
from memkit.worker.protocol import Script

_MOST_PROBING_PASSES = 32


class Recorder(Protocol):
    """As a Session is."""

    def end_set_up(self, has_a_forward: bool) -> None: ...
    def count_work_from_here(self) -> None: ...
    def end_step(self, steady: bool) -> None: ...
    def end_tail(self, steady: bool) -> None: ...
    def restart(self) -> None: ...


class StepFinder:
    """Set-up ends at the first forward or backward. `stop` is called after the last wanted step.

    One step can take several calls of an optimizer: a GAN has two optimizers, and DeepSpeed calls
    one for each part of the parameters. A step ends with the call that came last in the first one.
    A script that has no optimizer at all makes a step with each backward. If it changes no weight,
    those may be trials of a batch size, so it gets some more in which to make an optimizer.
    """

    def __init__(
        self,
        events: Events,
        script: Script,
        recorder: Recorder,
        stop: Callable[[], None],
        changes_weights: Callable[[], bool] = lambda: True,
    ) -> None:
        self._events, self._script, self._recorder, self._stop = events, script, recorder, stop
        self._parts: dict[Hashable, None] = {}  # of a step, in the order of their first calls
        self._has_repeated = False  # so the first step is over, and no part is missing
        self._has_optimizer = False
        self._in_set_up, self._in_backward = True, False
        self._step_is_due = False
        self.steps_made = 0
        self._is_probing = False
        self._changes_weights = changes_weights
        events.subscribe({OptimizerMade: self._note_optimizer})

    def start(self) -> ExitStack:
        """Before the probes subscribe, so that set-up has ended when they see the first forward."""
        return self._events.subscribe(
            {
                ModelCalled: self._before_forward,
                ModuleEntered: self._before_forward,
                BackwardStarted: self._before_backward,
                BackwardEnded: self._after_backward,
                UpdateEnded: self._after_update,
            }
        )

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Around what a trainer is known to try out before it trains."""
        self._is_probing = True
        try:
            yield
        finally:
            self._is_probing = False
            self._restart()

    def _restart(self) -> None:
        self._parts, self._has_repeated, self._step_is_due = {}, False, False
        if not self._in_set_up:
            self._recorder.end_tail(steady=False)
            self._recorder.restart()
            self.steps_made = 0
            self._before_step()

    def _stop_if_done(self) -> None:
        wanted = self._script.steps
        if wanted is None or self.steps_made < wanted or self._is_probing:
            return
        may_be_probing = not self._has_optimizer and not self._changes_weights()
        if not may_be_probing or self.steps_made >= wanted + _MOST_PROBING_PASSES:
            self._stop()

    def finish(self, was_stopped: bool) -> None:
        """`was_stopped` is for a stop after the last wanted step."""
        if self._step_is_due:  # by a backward, in a script without an optimizer
            self._count_step()
        elif not was_stopped or self._script.steps == 1:
            self._recorder.end_tail(steady=self.steps_made > self._script.warmup)

    def caveats(self, observed: Observed, ending: Ending, has_evaluated: bool) -> list[Caveat]:
        steps, caveats = self.steps_made, []
        was_stopped = ending is not Ending.ITSELF
        if steps == 1 and self._has_optimizer:
            message = (
                "only one step ran; the second, with the optimizer's state, often peaks higher"
            )
            caveats.append(Caveat(CaveatKind.ONE_STEP, message))
        if steps < (self._script.steps or 0) and not was_stopped:
            caveats.append(Caveat(CaveatKind.FEW_STEPS, f"the script ended after {steps} steps"))
        if observed.shapes_varied and was_stopped:
            message = "input shapes varied between steps, so a batch that was not seen can peak "
            advice = "higher; let the whole job run"
            caveats.append(Caveat(CaveatKind.VARIED_SHAPES, message + advice))
        if was_stopped and not has_evaluated:
            message = (
                f"the run was ended after {steps:,} steps, before any evaluation; if the script "
                "evaluates or saves, that can peak higher, so let the whole job run"
            )
            caveats.append(Caveat(CaveatKind.NO_EVALUATION, message))
        return caveats

    def _note_optimizer(self, _: OptimizerMade) -> None:
        had_one, self._has_optimizer = self._has_optimizer, True
        if not had_one and (self.steps_made or self._step_is_due):
            self._restart()  # those passes were a warm-up, or trials

    def _before_forward(self, call: ModelCalled | ModuleEntered) -> None:
        if isinstance(call, ModuleEntered) and not call.is_a_models:
            return
        self._end_set_up()
        if (isinstance(call, ModelCalled) or call.is_outermost) and call.with_gradients:
            self._before_training()

    def _before_backward(self, event: BackwardStarted) -> None:
        self._end_set_up(has_a_forward=True)
        if event.fills_gradients:
            self._before_training()
        self._in_backward = True

    def _after_backward(self, event: BackwardEnded) -> None:
        self._in_backward = False
        if event.has_failed:
            return
        if event.fills_gradients and not self._has_optimizer:
            self._step_is_due = True  # once the script has made its update
        elif self._step_is_due and self._parts:
            self._end_step()  # an optimizer stepped during backward

    def _after_update(self, event: UpdateEnded) -> None:
        if not event.is_outermost:
            return
        self._has_optimizer = True
        groups = event.optimizer.param_groups
        part = id(event.optimizer), next((id(g["params"][0]) for g in groups if g["params"]), None)
        is_new = part not in self._parts
        self._parts.setdefault(part)
        if not is_new:
            self._has_repeated = True
            self._stop_if_done()
        if is_new and not self._has_repeated and self.steps_made == 1:
            return self._before_step()  # it completes the first step
        if part == next(reversed(self._parts)):
            self._step_is_due = True
            if not self._in_backward:
                self._end_step()

    def _end_set_up(self, has_a_forward: bool = False) -> None:
        if self._in_set_up:
            self._in_set_up = False
            self._recorder.end_set_up(has_a_forward)
            self._before_step()

    def _before_step(self) -> None:
        """Counts the work of the first steady step; of the very first only if it is the last."""
        wanted = max(2, self._script.warmup + 1)
        if self.steps_made + 1 == min(wanted, self._script.steps or wanted):
            self._recorder.count_work_from_here()

    def _before_training(self) -> None:
        """Before a forward or a backward. Only now is it plain that some steps have ended."""
        if self._step_is_due and not self._has_optimizer:
            self._count_step()
        self._stop_if_done()

    def _end_step(self) -> None:
        self._count_step()
        # More calls may follow that belong to the first step.
        if self.steps_made > 1:
            self._stop_if_done()

    def _count_step(self) -> None:
        self._end_set_up()
        self._recorder.end_step(steady=self.steps_made >= self._script.warmup)
        self.steps_made += 1
        self._before_step()
        self._step_is_due = False
