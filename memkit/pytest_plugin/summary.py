"""Gathers the results of a whole run, from this process or from pytest-xdist's workers."""

from collections.abc import Generator
from typing import Any, NamedTuple

import msgspec
import pytest

from memkit.pytest_plugin import benchmark_json
from memkit.pytest_plugin.closing import Closing
from memkit.pytest_plugin.gating import Gate
from memkit.pytest_plugin.selection import Selection
from memkit.records.measurement import Measurement
from memkit.report.summary import render_summary


class ReportedResult(NamedTuple):
    """What a report carries of a test that measured, in types that pytest-xdist can send."""

    position: int
    nodeid: str
    name: str
    result: dict[str, Any]
    row: str | None


class RunSummary:
    def __init__(self, config: pytest.Config, gate: Gate | None, selection: Selection) -> None:
        self._config, self._gate, self._selection = config, gate, selection
        self._reported: dict[str, ReportedResult] = {}
        self._results: dict[str, Measurement] = {}
        self._closing: list[str] = []

    def add(self, reported: ReportedResult) -> None:
        self._reported[reported.nodeid] = reported

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Comes before pytest-benchmark's, which writes the JSON."""
        if not (hasattr(self._config, "workerinput") or self._config.option.collectonly):
            for reported in sorted(self._reported.values(), key=lambda reported: reported.position):
                self._results[reported.nodeid] = msgspec.convert(reported.result, Measurement)
                if reported.row is not None:
                    benchmark_json.import_row(reported.row, self._config)
            if self._gate:
                self._close_gate(self._gate, session)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        named: dict[str, Measurement] = {}
        for nodeid, result in self._results.items():
            name = self._reported[nodeid].name
            named[nodeid if name in named else name] = result
        if parts := [*([render_summary(named)] if named else []), *self._closing]:
            terminalreporter.section("memkit")
            terminalreporter.write_line("\n\n".join(parts))

    def _close_gate(self, gate: Gate, session: pytest.Session) -> None:
        """The gate has its own say, since xfail or an `except` can hide a test's failure."""
        would_pass = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        closing = Closing(self._config, gate, self._selection, self._results)
        if not closing.close(has_failed=not would_pass) and would_pass:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._closing = closing.paragraphs
