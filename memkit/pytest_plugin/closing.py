"""The gate's last word on a run: its verdicts, what it writes to the baseline, and its advice."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import pytest

from memkit.gate.baseline import Entries, entries_of, entry_of, lowered, update_baseline
from memkit.gate.comparison import FAILING, Comparison
from memkit.pytest_plugin.gating import Gate
from memkit.pytest_plugin.options import KEEP_IMPROVEMENTS, PRUNE, UPDATE
from memkit.pytest_plugin.selection import GONE, NOT_RUN, Selection
from memkit.records.measurement import Measurement
from memkit.report.comparison import add_to_job_summary, render_text

_RECORDED_STATUSES = ("ok", "oom")


class Closing:
    def __init__(
        self,
        config: pytest.Config,
        gate: Gate,
        selection: Selection,
        results: Mapping[str, Measurement],
    ) -> None:
        self._config, self._gate, self._selection, self._results = config, gate, selection, results
        self._unmeasured = selection.reasons()
        self._removed: list[str] = []
        self.paragraphs: list[str] = []

    def close(self, has_failed: bool) -> bool:
        """False if the run must fail, whatever its tests did."""
        gate = self._gate
        if PRUNE in gate.writing:
            self._removed = [name for name, why in self._unmeasured.items() if why == GONE]
        comparison = self._compare(has_failed)
        if gate.updating:
            return self._update(comparison)
        if self._is_about_other_tests(comparison):
            return True
        self.paragraphs.append(render_text(comparison, explained=self._selection.failed))
        with suppress(OSError):
            add_to_job_summary(comparison)
        self._advise(comparison)
        improvements = self._improvements(comparison) if KEEP_IMPROVEMENTS in gate.writing else {}
        if (improvements or self._removed) and not self._write(improvements):
            return False
        if failing := comparison.count(*FAILING):
            self.paragraphs.append(f"FAILED: {failing} did not pass against {gate.path}")
            return False
        if comparison.is_empty and not self._removed:
            self.paragraphs.append(
                f"FAILED: no test was compared with {gate.path}. "
                f"To record a baseline: {gate.command_with(UPDATE)}"
            )
            return False
        return True

    def _compare(self, has_failed: bool) -> Comparison:
        gate, verdicts = self._gate, []
        for name, result in self._results.items():
            verdict = gate.verdict(name, result)
            # A workload that fails can have no entry. Its test has failed, or is expected to.
            if verdict.ruling == "missing" and result.status not in _RECORDED_STATUSES:
                verdict = replace(verdict, ruling="skipped")
            verdicts.append(verdict)
        unmeasured = {
            name: reason
            for name, reason in self._unmeasured.items()
            if name not in self._removed and not (has_failed and reason == NOT_RUN)  # as after -x
        }
        comparison = gate.judge.conclude(verdicts, unmeasured)
        # Of the entries that were not selected, only those whose file is gone are worth a word.
        stale = [
            name
            for name in comparison.stale
            if name not in self._removed
            and not (self._config.rootpath / name.partition("::")[0]).exists()
        ]
        return replace(comparison, stale=tuple(stale))

    def _is_about_other_tests(self, comparison: Comparison) -> bool:
        """With the baseline in the configuration file, running some other test is no accident."""
        is_configured = self._config.option.memkit_baseline is None and bool(self._gate.entries)
        return is_configured and not (self._unmeasured or self._results or comparison.stale)

    def _advise(self, comparison: Comparison) -> None:
        gate = self._gate
        if comparison.count("improved") and KEEP_IMPROVEMENTS not in gate.writing:
            self.paragraphs.append(
                f"To keep the improvements: {gate.command_with(KEEP_IMPROVEMENTS)}"
            )
        unchecked = [verdict for verdict in comparison.verdicts if verdict.ruling == "unchecked"]
        if any(verdict.reason == GONE for verdict in unchecked):
            self._advise_pruning()
        if others := [verdict.name for verdict in unchecked if verdict.reason != GONE]:
            exemption = json.dumps({others[0]: "the reason"})
            self.paragraphs.append(
                f'To exempt a test on purpose, write in {gate.path.name}:\n  "exempt": {exemption}'
            )

    def _advise_pruning(self) -> None:
        command = self._gate.command_with(PRUNE)
        self.paragraphs.append(f"To remove the entries of deleted tests: {command}")

    def _improvements(self, comparison: Comparison) -> Entries:
        improved: Entries = {}
        for verdict in comparison.verdicts:
            if verdict.ruling == "improved":
                name = self._gate.judge.known_as(verdict.name)
                new = entry_of(self._results[verdict.name])
                improved[name] = {new.device: lowered(self._gate.entries[name][new.device], new)}
        return improved

    def _update(self, comparison: Comparison) -> bool:
        """Shows what it accepts. A new entry is no news here, and a deleted test no failure."""
        gone = [verdict.name for verdict in comparison.verdicts if verdict.reason == GONE]
        verdicts = [
            replace(verdict, is_old_entry=False)
            for verdict in comparison.verdicts
            if verdict.ruling not in ("missing", "skipped") and verdict.reason != GONE
        ]
        shown = replace(comparison, verdicts=tuple(verdicts), stale=(*gone, *comparison.stale))
        if shown.verdicts or shown.stale:
            accepted = {verdict.name for verdict in verdicts if verdict.ruling == "regressed"}
            self.paragraphs.append(render_text(shown, explained=accepted))
        if gone:
            self._advise_pruning()
        measured = {
            self._gate.judge.known_as(name): result
            for name, result in self._results.items()
            if result.status in _RECORDED_STATUSES
        }
        if not (measured or self._removed):
            self.paragraphs.append(
                f"FAILED: nothing was measured, so {self._gate.path} is unchanged"
            )
            return False
        return self._write(entries_of(measured))

    def _write(self, entries: Entries) -> bool:
        try:
            update_baseline(self._gate.path, entries, self._removed)
        except (OSError, ValueError) as error:
            self.paragraphs.append(f"FAILED: the baseline is unchanged: {error}")
            return False
        removed = f", {len(self._removed)} removed" if self._removed else ""
        self.paragraphs.append(
            f"Updated {self._gate.path}: {len(entries)} written{removed}, all others kept."
        )
        return True
