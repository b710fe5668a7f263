"""Puts a Measurement into pytest-benchmark's JSON, also from a pytest-xdist worker.

pytest-benchmark's public interface can only time a call in this process, hence the private names.
"""

import json
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import pytest
from pytest_benchmark.stats import Metadata
from pytest_benchmark.utils import safe_dumps

from memkit.records.case import Case
from memkit.records.measurement import Measurement
from memkit.suite.benchmark_rows import extra_info_of, group_of, seconds_of


def record(fixture: Any, result: Measurement, config: pytest.Config) -> None:
    """Makes the worker's times the row's statistics."""
    fixture._mode = "memory_benchmark(...)"
    fixture.extra_info.update(extra_info_of(result))
    if fixture.group is None or not result.step_seconds:
        fixture.group = group_of(result)
    if fixture.params:
        fixture.params = {
            name: asdict(value) if isinstance(value, Case) else value
            for name, value in fixture.params.items()
        }
    session = _session(config)
    if not fixture.disabled or session.xdist_warning:
        statistics = fixture._make_stats(1)
        for seconds in seconds_of(result):
            statistics.update(seconds)
        if session.xdist_warning:  # or each worker would overwrite the others' file
            session.benchmarks.remove(statistics)


def export_row(fixture: Any, config: pytest.Config) -> str | None:
    """The row of a pytest-xdist worker's test, to be sent to the controller."""
    if fixture.stats is None or not _session(config).xdist_warning:
        return None
    return safe_dumps(fixture.stats.as_dict())


def import_row(exported: str, config: pytest.Config) -> None:
    row = json.loads(exported)
    statistics = Metadata(
        SimpleNamespace(**row, cprofile_stats=None, has_error=False), 1, row["options"]
    )
    for seconds in row["stats"]["data"]:
        statistics.update(seconds)
    _session(config).benchmarks.append(statistics)


def withdraw_xdist_warning(config: pytest.Config) -> None:
    """pytest-benchmark says that xdist disables benchmarks, which is not so for ours."""
    _session(config).xdist_benchmark_found = False


def _session(config: Any) -> Any:
    return config._benchmarksession
