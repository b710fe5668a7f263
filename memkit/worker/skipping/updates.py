"""Skips the step of an optimizer whose gradients all come from skipped calls."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from memkit.integrations import libraries
from memkit.probes.events import Events, UpdateEnded, UpdateStarted, WorkSkipped
from memkit.probes.ledger import Ledger

_WARM_STEPS = 2
_MOST_KINDS = 256
_TOLERANCE = 0.001  # of the level
_STEADY = tuple(module for library in libraries() for module in library.steady_optimizers)


@dataclass
class _Seen:
    runs: int = 0
    level: int = 0  # the highest at the start of one


class UpdateSkipper:
    """Only those that do the same in each step. Others may refresh a projection now and then."""

    def __init__(self, events: Events, ledger: Ledger, may_skip: Callable[[], bool]) -> None:
        self._events, self._ledger, self._may_skip = events, ledger, may_skip
        self._has_skipped = self._has_seen_another_kind = False
        self._seen: dict[Hashable, _Seen] = {}
        self._hidden: list[tuple[dict[str, Any], Any]] = []  # each group, and its parameters
        events.subscribe({UpdateStarted: self._start})
        events.subscribe({UpdateEnded: self._end})

    @property
    def needs_gradients(self) -> bool:
        """Of a call that is skipped."""
        return self._has_seen_another_kind or not self._has_skipped

    def _start(self, event: UpdateStarted) -> None:
        optimizer = event.optimizer
        if event.has_closure or self._hidden or not type(optimizer).__module__.startswith(_STEADY):
            self._has_seen_another_kind = True
            return
        groups = optimizer.param_groups
        updated = tuple(id(p) for group in groups for p in group["params"] if p.grad is not None)
        if len(self._seen) > _MOST_KINDS:
            self._seen.clear()
        seen = self._seen.setdefault((id(optimizer), len(optimizer.state), hash(updated)), _Seen())
        level = self._ledger.update().requested
        is_covered = seen.runs >= _WARM_STEPS and level <= seen.level * (1 + _TOLERANCE)
        if not (is_covered and self._may_skip()):
            seen.runs, seen.level = seen.runs + 1, max(seen.level, level)
            return
        self._has_skipped = True
        self._hidden = [(group, group["params"]) for group in groups]
        for group in groups:
            group["params"] = []
        self._events.send(WorkSkipped())

    def _end(self, _: UpdateEnded) -> None:
        while self._hidden:
            group, parameters = self._hidden.pop()
            group["params"] = parameters
