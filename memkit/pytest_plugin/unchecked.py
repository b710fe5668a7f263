"""Under `memkit run -m pytest`: a test that read made-up values has not checked them."""

import sys
from collections.abc import Generator
from typing import Any

import pytest

_REASON = "not checked: it read values that are made up on memkit's null device"


class UncheckedTests:
    def __init__(self) -> None:
        self._reads_before = 0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._reads_before = _made_up_reads()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and _made_up_reads() > self._reads_before:
            if report.passed:
                file, line, _ = item.location
                report.outcome, report.longrepr = "skipped", (file, (line or 0) + 1, _REASON)
            elif report.failed:
                report.sections.append(("memkit", _REASON))
        return report


def _made_up_reads() -> int:
    command = sys.modules.get("memkit.worker.command")  # there once torch has been imported
    return int(command.made_up_reads()) if command else 0
