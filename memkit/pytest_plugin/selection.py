"""Follows what a run has selected, and why any of that was not measured."""

from __future__ import annotations

import os
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from memkit.gate.baseline import is_within, look_up
from memkit.pytest_plugin.ids import id_of
from memkit.records.results_file import UNMEASURED

if TYPE_CHECKING:
    from memkit.pytest_plugin.gating import Gate

GONE, NOT_RUN = "its test no longer exists", "its test did not run"
_NOT_COLLECTED = "pytest no longer collects its file"
_ABSENT = "its test is gone, or no longer measures"


class Selection:
    """Reasons are by test id. With no baseline to give the ids, also by file or folder."""

    def __init__(self, config: pytest.Config, gate: Gate | None) -> None:
        self._config, self._gate = config, gate
        self._selected: dict[str, str] = {}
        self.failed: set[str] = set()  # the tests that measured, and whose failure pytest shows
        self._uses_memkit = False
        self._collected: set[str] = set()
        self._files: set[str] = set()
        self._left_out: dict[str, str] = {}  # modules and folders that gave no tests, and why
        self._measured: set[str] = set()
        self._outcomes: dict[str, str] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(id_of(item.nodeid))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._files.add(report.nodeid)
        if report.skipped:
            self._left_out[report.nodeid] = f"its file was skipped: {_skip_reason(report)}"
        elif report.failed:
            self._left_out[report.nodeid] = "its file could not be collected"

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if "memory_benchmark" in getattr(item, "fixturenames", ()) or self._has_entry(item):
                self._selected[id_of(item.nodeid)] = NOT_RUN
                self._uses_memkit = True
        if self._gate:
            collected = set(map(self._gate.judge.known_as, self._collected))
            for name in self._gate.entries:
                if name not in collected and self._would_select(name):
                    self._selected[name] = self._why_not_collected(name)
        elif len(session.items) == len(self._collected) and not self._is_filtered():
            self._selected |= dict.fromkeys(self._scopes(self._config.args), _ABSENT)
            self._selected |= self._left_out
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["memkit"] = self._selected.copy(), self._uses_memkit

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under pytest-xdist the workers collect, and the controller gets the reports."""
        selected, uses_memkit = getattr(node, "workeroutput", {}).get("memkit", ({}, False))
        self._selected |= selected
        self._uses_memkit |= uses_memkit

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = id_of(report.nodeid)
        if hasattr(report, "memkit"):
            self._measured.add(name)
            if report.failed:
                self.failed.add(name)
        elif hasattr(report, "wasxfail") and report.skipped:
            self._outcomes[name] = "its test is marked xfail, and measured nothing"
        elif report.skipped:
            self._outcomes[name] = f"its test was skipped: {_skip_reason(report)}"
        elif report.failed:
            self._outcomes[name] = "its test failed before it measured"
        elif report.when == "call":
            self._outcomes[name] = "its test passed without calling memory_benchmark"

    def reasons(self) -> dict[str, str]:
        """Once the tests have run."""
        return {
            name: self._outcomes.get(name, reason)
            for name, reason in self._selected.items()
            if name not in self._measured
        }

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        if self._uses_memkit or self._gate:
            output_json[UNMEASURED] = self.reasons()

    def _has_entry(self, item: pytest.Item) -> bool:
        gate = self._gate
        return gate is not None and gate.judge.known_as(id_of(item.nodeid)) in gate.entries

    def _why_not_collected(self, name: str) -> str:
        file = name.partition("::")[0]
        if reason := look_up(name, self._left_out):
            return reason
        is_passed_over = file not in self._files and (self._config.rootpath / file).exists()
        return _NOT_COLLECTED if is_passed_over else GONE

    def _would_select(self, name: str) -> bool:
        """For a test that was not collected. Its marks are unknown, so -m cannot rule it out."""
        option, arguments = self._config.option, self._config.args
        file = name.partition("::")[0]
        scopes = self._scopes(arguments)
        if option.pyargs and file in self._files and not any("::" in a for a in arguments):
            scopes.append(file)
        ignored = self._scopes(option.ignore or [])
        globs = [os.path.abspath(self._start / glob) for glob in option.ignore_glob or []]
        path = self._config.rootpath / file
        return (
            any(is_within(name, scope) for scope in scopes)
            and not any(is_within(name, scope) for scope in ignored)
            and not any(fnmatch(str(p), glob) for p in (path, *path.parents) for glob in globs)
            and not name.startswith(tuple(option.deselect or ()))
            and _has_keywords(name, option.keyword)
            and not self._reruns_only_failures()
        )

    def _is_filtered(self) -> bool:
        option = self._config.option
        filters = option.keyword, option.deselect, option.ignore, option.ignore_glob
        return any(filters) or self._reruns_only_failures()

    def _reruns_only_failures(self) -> bool:
        """With --last-failed, pytest does not even collect the other tests."""
        if not self._config.getoption("lf", False):
            return False
        return bool(self._config.cache.get("cache/lastfailed", {}))

    @property
    def _start(self) -> Path:
        return self._config.invocation_params.dir

    def _scopes(self, arguments: list[str]) -> list[str]:
        """Paths of the command line, as the beginnings of test ids."""
        scopes = []
        for argument in arguments:
            file, separator, test = str(argument).partition("::")
            path, root = Path(os.path.abspath(self._start / file)), self._config.rootpath
            if root.is_relative_to(path):
                scopes.append("")
            elif path.is_relative_to(root):
                scopes.append(path.relative_to(root).as_posix() + separator + test)
            else:  # outside the root, pytest counts ids from the argument itself
                scopes.append(separator + test if test else "")
        return scopes


def _has_keywords(name: str, expression: str) -> bool:
    """As -k decides. pytest's public interface can only do so for a test that exists."""
    from _pytest.mark.expression import Expression

    def matches(word: str, /, **_: object) -> bool:
        return word.lower() in name.lower()

    if not expression.strip():
        return True
    try:
        return Expression.compile(expression).evaluate(matches)
    except Exception:  # pytest reports the mistake itself; its class differs between releases
        return False


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
    return str(reason).removeprefix("Skipped: ")
