"""Splits a run's peak by phase, with no help from the workload."""

from collections.abc import Callable

from memkit.common.sizes import MIB
from memkit.probes.events import (
    BackwardEnded,
    BackwardStarted,
    Events,
    GradientsCleared,
    SavingEnded,
    SavingStarted,
    UpdateEnded,
    UpdateStarted,
)
from memkit.probes.ledger import Ledger, Window
from memkit.records.measurement import PhasePeaks


class PhaseProbe:
    """Cuts time at each call of backward and of an optimizer's `step`.

    What leads up to a backward is "forward". What leads up to an optimizer's step (unscaling,
    clipping) is "optimizer". What ends a step belongs to the phase before it.
    """

    def __init__(
        self, events: Events, ledger: Ledger, on_cut: Callable[[str, Window], None] | None = None
    ) -> None:
        """`on_cut` gets the phase that has ended, and what happened in it."""
        self._ledger, self._on_cut = ledger, on_cut
        self._peaks: dict[str, int] = {}
        self._latest = "setup"
        self._inference: str | None = None
        self._in_backward = self._in_update = self._builds_graph = self._after_saving = False
        self._has_called = False  # a model, since the last cut
        self._saving: Window | None = None
        self._window = ledger.open()
        self._subscription = events.subscribe(
            {
                BackwardStarted: self._start_backward,
                BackwardEnded: self._end_backward,
                UpdateStarted: self._cut_at_update,
                UpdateEnded: self._cut_at_update,
                GradientsCleared: self._drop_old_gradients,
                SavingStarted: self._start_saving,
                SavingEnded: self._end_saving,
            }
        )

    @property
    def peaks(self) -> PhasePeaks:
        return PhasePeaks(**self._peaks)

    @property
    def present(self) -> str:
        """As far as can be told before it ends."""
        if self._in_backward:
            return "second_order" if self._builds_graph else "backward"
        if self._saving and self._latest != "setup":
            return "saving"
        if self._in_update:
            return "optimizer"
        return "setup" if self._latest == "setup" else self._inference or "forward"

    def close(self) -> None:
        self._subscription.close()
        self._ledger.close(self._window)

    def end_step(self) -> None:
        """Ends set-up, the first time, and a step after that."""
        self._cut(self._latest, ends_step=True)

    def count_set_up_as_forward(self) -> None:
        """It has ended at a backward, so a forward without a module lay in it."""
        self._peaks["forward"] = self._peaks.pop("setup", 0)

    def restart(self) -> None:
        """All so far was set-up."""
        self._peaks = {"setup": max(self._peaks.values(), default=0)}

    def enter_inference(self, phase: str | None) -> None:
        """An evaluation or a generation begins, or with None training goes on."""
        if phase != self._inference:
            # What was made since training's last call was made for what comes now.
            if self._inference or self._has_called or self._latest == "setup":
                has_allocated = self._ledger.update().allocated != self._window.first.allocated
                self._cut(self._latest if has_allocated or self._inference else None)
            self._inference = phase
        self._has_called = True

    def _cut(self, phase: str | None, ends_step: bool = False) -> None:
        """Books the time since the last cut to `phase`. None drops it if it allocated nothing."""
        if self._in_backward:  # an optimizer that is fused into it
            return
        if phase is None:
            if self._ledger.update().allocated == self._window.first.allocated:
                self._window = self._ledger.reopen(self._window)
            return
        past, self._window = self._window, self._ledger.reopen(self._window)
        booked = "setup" if self._latest == "setup" else self._inference or phase
        if self._after_saving and ends_step and not self._has_called:  # the state is still there
            booked = "saving"
        self._after_saving = False
        self._peaks[booked] = max(self._peaks.get(booked, 0), past.peak_allocated)
        self._latest = "forward" if ends_step or self._inference else booked
        self._inference, self._has_called = None, False
        if self._on_cut:
            self._on_cut(booked, past)

    def _start_backward(self, event: BackwardStarted) -> None:
        self._cut("forward")
        self._in_backward, self._builds_graph = True, event.builds_graph

    def _end_backward(self, _: BackwardEnded) -> None:
        self._in_backward = False
        self._cut("second_order" if self._builds_graph else "backward")

    def _start_saving(self, _: SavingStarted) -> None:
        if self._latest != "setup" and not (self._in_backward or self._in_update):
            self._saving = self._ledger.open()

    def _end_saving(self, _: SavingEnded) -> None:
        """Most states are only views, and then the phase goes on."""
        if (saving := self._saving) is None:
            return
        self._saving = None
        self._ledger.close(saving)
        if saving.last.allocated - saving.first.allocated < MIB:
            return
        latest, inference, self._inference = self._latest, self._inference, None
        self._cut("saving" if saving.peak_allocated >= self._window.peak_allocated else latest)
        self._latest, self._after_saving = latest, True
        self._inference = inference

    def _cut_at_update(self, event: UpdateStarted | UpdateEnded) -> None:
        self._in_update = not (isinstance(event, UpdateEnded) and event.is_outermost)
        self._cut("optimizer")

    def _drop_old_gradients(self, _: GradientsCleared) -> None:
        # Otherwise the last step's gradients, alive until now, would pass for forward's peak.
        if self._latest == "forward" and not self._inference:
            self._cut(None)
