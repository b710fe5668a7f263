"""Drives a Session for a script that knows nothing of memkit, by hooks that find its steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from memkit.common.errors import UnsupportedError
from memkit.compat.autograd import nested_optimizer_steps
from memkit.compat.compiler import hide_from_compiler
from memkit.compat.patches import Patch
from memkit.probes.observer import Observer
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Observed
from memkit.worker.protocol import NEVER_USED, Script
from memkit.worker.session import Session


class StepHooks:
    """Set-up ends at the first forward or backward.

    One step can take several calls of an optimizer: a GAN has two optimizers, and DeepSpeed calls
    one for each part of the parameters. A step ends with the call that came last in the first one.
    A script that has no optimizer at all makes a step with each backward.
    """

    def __init__(self, session: Session, script: Script) -> None:
        self._session, self._script = session, script
        self._why_not_counting = UnsupportedError(NEVER_USED)
        self._observer = Observer(session.enter_inference, self._before_training)
        self._parts: dict[Hashable, None] = {}  # of a step, in the order of their first calls
        self._has_repeated = False  # so the first step is over, and no part is missing
        self._has_optimizer = False
        self._in_set_up = True
        self._step_is_due = False
        self._backward_depth = 0
        self._steps_without_optimizer = 0
        if session.job.backend.capabilities.runs_kernels:
            session.start_sampling_rss()
        Patch.NEW_OPTIMIZER.apply(self._new_optimizer)
        session.device.when_first_used(self._install)

    def finish(self, error: BaseException | None, was_stopped: bool = False) -> None:
        """`error` is what ended the script, if anything did."""
        session = self._session
        if error is not None:
            return session.fail(error)
        if not session.is_counting:
            return session.fail(self._why_not_counting)
        try:
            if self._step_is_due:  # by a backward, in a script without an optimizer
                self._count_step()
            elif not was_stopped or self._script.steps == 1:
                session.end_tail(steady=session.finished_steps > self._script.warmup)
            observed = self._observer.finish()
            session.stop_counting(observed)
        except UnsupportedError as refusal:
            return session.fail(refusal)
        session.finish(self._caveats(observed, was_stopped), was_stopped)

    def _install(self) -> None:
        # Before the probes' own hooks, so that set-up has ended when they see the first forward.
        register_module_forward_pre_hook(self._before_forward)
        self._observer.install()
        try:
            self._session.start_counting()
        except UnsupportedError as refusal:  # raised here, it would be the script's own failure
            self._why_not_counting = refusal
            return
        hide_from_compiler(self._end_set_up)
        hide_from_compiler(self._note_call)
        register_optimizer_step_post_hook(self._after_optimizer_step)
        Patch.BACKWARD.apply(self._around_backward)

    def _new_optimizer(self, construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        self._step_is_due = self._step_is_due and bool(self._parts)
        construct(*args, **kwargs)

    def _before_forward(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._in_set_up:
            self._end_set_up()

    def _end_set_up(self) -> None:
        if self._in_set_up and self._session.is_counting:
            self._in_set_up = False
            self._session.end_set_up()
            self._before_step()

    def _before_step(self) -> None:
        """Counts the work of the first steady step; of the very first only if it is the last."""
        wanted = max(2, self._script.warmup + 1)
        if self._steps_made() + 1 == min(wanted, self._script.steps or wanted):
            self._session.count_work_from_here()

    def _before_training(self) -> None:
        """Before a forward or a backward. Only now is it plain that some steps have ended."""
        if self._step_is_due and not self._has_optimizer:
            self._steps_without_optimizer += 1
            self._count_step()
        if self._steps_made() == self._script.steps:
            self._stop()

    def _around_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._end_set_up()
        # `autograd.grad` comes by here too, as a part of some forward passes.
        fills_gradients = bool(kwargs.get("accumulate_grad")) and not self._backward_depth
        if fills_gradients:
            self._before_training()
        self._backward_depth += 1  # reentrant checkpointing runs a backward inside another
        try:
            with self._observer.backward(counts=fills_gradients):
                result = run(*args, **kwargs)
        finally:
            self._backward_depth -= 1
        if fills_gradients and not self._has_optimizer:
            self._step_is_due = True  # once the script has made its update
        elif self._step_is_due and self._parts and not self._backward_depth:
            self._end_step()  # an optimizer stepped during backward
        return result

    # A compiled optimizer traces its step hooks, and cannot trace this.
    @torch.compiler.disable  # type: ignore[misc, untyped-decorator]
    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        self._note_call(optimizer)

    def _note_call(self, optimizer: Optimizer) -> None:
        if nested_optimizer_steps() > 1:  # a subclass or a wrapper has called another's step
            return
        self._has_optimizer = True
        self._observer.note_optimizer(optimizer)
        groups = optimizer.param_groups
        part = id(optimizer), next((id(g["params"][0]) for g in groups if g["params"]), None)
        is_new = part not in self._parts
        self._parts.setdefault(part)
        if not is_new:
            self._has_repeated = True
            if self._steps_made() == self._script.steps:
                self._stop()
        if is_new and not self._has_repeated and self._steps_made() == 1:
            return self._before_step()  # it completes the first step
        if part == next(reversed(self._parts)):
            self._step_is_due = True
            if not self._backward_depth:
                self._end_step()

    def _steps_made(self) -> int:
        """Backward passes before an optimizer was made, as in a warm-up, do not count."""
        before = self._steps_without_optimizer if self._has_optimizer else 0
        return self._session.finished_steps - before

    def _end_step(self) -> None:
        self._count_step()
        # More calls may follow that belong to the first step.
        if self._steps_made() == self._script.steps and self._script.steps > 1:
            self._stop()

    def _count_step(self) -> None:
        self._end_set_up()
        self._session.end_step(steady=self._steps_made() >= self._script.warmup)
        self._observer.end_step()
        self._before_step()
        self._step_is_due = False

    def _stop(self) -> None:
        self.finish(None, was_stopped=True)
        self._session.wait_to_be_ended()  # an exception would run handlers, which may save

    def _caveats(self, observed: Observed, was_stopped: bool) -> list[Caveat]:
        steps, caveats = self._steps_made(), []
        if steps == 1 and self._has_optimizer:
            message = (
                "only one step ran; the second, with the optimizer's state, often peaks higher"
            )
            caveats.append(Caveat(CaveatKind.ONE_STEP, message))
        if steps < (self._script.steps or 0):
            caveats.append(Caveat(CaveatKind.FEW_STEPS, f"the script ended after {steps} steps"))
        if observed.shapes_varied:
            message = "input shapes varied between steps, so a batch that was not seen can peak "
            advice = "higher; measure the longest batch, or more steps"
            caveats.append(Caveat(CaveatKind.VARIED_SHAPES, message + advice))
        if was_stopped and not observed.evaluation:
            message = (
                f"the run was ended after {steps} steps, before any evaluation; if the script "
                "evaluates, that can peak higher, so have it do so within those steps"
            )
            caveats.append(Caveat(CaveatKind.NO_EVALUATION, message))
        return caveats
