"""Runs searches side by side, on all cores."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from memkit.common.sizes import format_bytes
from memkit.plan.batches import BatchSearch, Trial
from memkit.plan.hardware import Hardware
from memkit.plan.scales import Scale
from memkit.records.case import Case, describe_case
from memkit.records.measurement import Measurement, short_message
from memkit.run.progress import ProgressBar
from memkit.run.runs import Run, Schedule, Workload

Say = Callable[[str], None]
_POLL_SECONDS = 0.02
_FAILURES = ("error", "crashed")


@dataclass(eq=False)
class Search:
    """One configuration's search, on one kind of hardware. Its keys are points of the scale.

    `case` is None for a workload of the user's own. `scout_at` is for a scout that differs.
    """

    case: Case | None
    hardware: Hardware
    scale: Scale
    at: Callable[[int], Workload]
    batches: BatchSearch
    scout_at: Callable[[int], Workload] | None = None
    running: dict[Trial, Run] = field(default_factory=dict)
    runs: int = 0

    @property
    def is_over(self) -> bool:
        return not (self.running or self.batches.wanted())

    @property
    def may_fit(self) -> bool:
        return bool(self.batches.best) or not self.is_over

    def __str__(self) -> str:
        what = describe_case(self.case) if self.case else "the workload"
        cards = self.hardware.card.key if self.case else self.hardware
        return f"{what} on {cards}"


class Searcher:
    """`started` survives an interrupt."""

    def __init__(self, schedule: Schedule, for_scouts: Schedule, say: Say | None, slots: int):
        self._schedule, self._for_scouts, self._say, self._slots = schedule, for_scouts, say, slots
        self._in_company: set[Run] = set()  # have run beside another
        self.started: list[Search] = []

    def run(self, searches: Sequence[Search], limit: int, one_each: bool = False) -> None:
        """Takes them up in order until `limit` fit; with `one_each`, all on different hardware."""
        bar = ProgressBar(limit, lambda: sum(s.is_over and s.may_fit for s in self.started))
        try:
            while True:
                self._take_up(searches, limit, one_each)
                if all(search.is_over for search in self.started):
                    return
                self._start_runs()
                with bar.shown() as draw:
                    while not self._finished_runs():
                        time.sleep(_POLL_SECONDS)
                        if self._say:
                            draw()
                self._collect()
        finally:
            for search in self.started:
                for run in search.running.values():
                    run.cancel()

    def _take_up(self, searches: Sequence[Search], limit: int, one_each: bool) -> None:
        alive = [search for search in self.started if search.may_fit]
        for search in searches:
            if len(alive) >= limit:
                return
            is_taken = one_each and any(search.hardware == other.hardware for other in alive)
            if search not in self.started and not is_taken:
                self.started.append(search)
                alive.append(search)
                if self._say and len(searches) > 1:
                    self._say(f"trying {search}")

    def _start_runs(self) -> None:
        """Each search's next run comes before any one's second."""
        for place in (0, 1):
            for search in self.started:
                if sum(len(each.running) for each in self.started) >= self._slots:
                    return
                waiting = [each for each in search.batches.wanted() if each not in search.running]
                if waiting and len(search.running) == place:
                    search.running[waiting[0]] = self._start(search, waiting[0])
                    if len(runs := [r for s in self.started for r in s.running.values()]) > 1:
                        self._in_company.update(runs)

    def _start(self, search: Search, trial: Trial) -> Run:
        at, schedule = search.at, self._schedule
        if trial.is_scout:
            at, schedule = search.scout_at or at, self._for_scouts
        schedule = replace(schedule, likely_allowances=search.batches.allowances_at(trial.batch))
        run = Run(at(trial.batch), schedule, assume_steps_alike=True)
        return run.start(search.hardware.backend)

    def _finished_runs(self) -> list[tuple[Search, Trial]]:
        return [(s, trial) for s in self.started for trial, run in s.running.items() if run.is_done]

    def _collect(self) -> None:
        for search, trial in self._finished_runs():
            if trial not in search.running:
                continue
            result = (run := search.running.pop(trial)).result(quiet=True)
            search.runs += run.jobs_run
            if run.job.command and run in self._in_company and result.status in _FAILURES:
                self._slots = 1  # two may have met at a port, so this one is tried again, alone
                continue
            search.batches.note(trial, result, run.jobs_run)
            for moot in [other for other in search.running if other not in search.batches.wanted()]:
                search.running.pop(moot).cancel()
            if self._say:
                label = search.scale.label(trial.batch) + ", for an estimate" * trial.is_scout
                self._say(f"{search}, {label}: {_outcome(result)}")


def _outcome(result: Measurement) -> str:
    if result.peak_allocated is not None:
        verdict = "" if result.has_fitted else f", but its verdict is {result.verdict}"
        return format_bytes(result.peak_allocated) + verdict
    if result.status == "oom":
        return "out of memory"
    return f"{result.status}: {short_message(result.message)}"
