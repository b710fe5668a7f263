"""memkit's pytest plugin. It is inert in a project that does not use it."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from memkit.common.job_folder import JOB_VARIABLE
from memkit.pytest_plugin.options import (
    add_options,
    baseline_path,
    check_json_path,
    make_json_path_optional,
    writing_options,
)

if TYPE_CHECKING:
    from memkit.pytest_plugin.gating import Gate
    from memkit.pytest_plugin.measuring import Measurer
    from memkit.pytest_plugin.selection import Selection
    from memkit.pytest_plugin.summary import RunSummary
    from memkit.records.measurement import Measurement

_MEASURER = pytest.StashKey["Measurer"]()
_SUMMARY = pytest.StashKey["RunSummary"]()
_GATE = pytest.StashKey["Gate | None"]()
_SELECTION = pytest.StashKey["Selection"]()
_BAD_FILE = 2  # as `memkit compare` exits


def memory_session(config: pytest.Config) -> Measurer:
    """The state of this pytest run, made on first use."""
    if _MEASURER not in config.stash:
        from memkit.pytest_plugin.measuring import Measurer

        check_json_path(config)
        config.stash[_MEASURER] = Measurer(config, _gate(config))
        config.pluginmanager.register(config.stash[_MEASURER], "memkit-session")
    return config.stash[_MEASURER]


def _gate(config: pytest.Config) -> Gate | None:
    if _GATE not in config.stash:
        path = baseline_path(config)
        if path is None and (writing := writing_options(config)):
            raise pytest.UsageError(f"{writing[0]} needs --memkit-baseline=FILE")
        config.stash[_GATE] = _open_gate(config, path) if path else None
    return config.stash[_GATE]


def _open_gate(config: pytest.Config, path: Path) -> Gate:
    from memkit.common.errors import BadFileError
    from memkit.pytest_plugin.gating import Gate

    try:
        return Gate(config, path)
    except BadFileError as error:
        pytest.exit(f"memkit: {error}", returncode=_BAD_FILE)
    except ValueError as error:
        raise pytest.UsageError(f"memkit: {error}") from None


def _selection(config: pytest.Config) -> Selection:
    if _SELECTION not in config.stash:
        from memkit.pytest_plugin.selection import Selection

        config.stash[_SELECTION] = Selection(config, _gate(config))
        config.pluginmanager.register(config.stash[_SELECTION], "memkit-selection")
    return config.stash[_SELECTION]


def _summary(config: pytest.Config) -> RunSummary:
    if _SUMMARY not in config.stash:
        from memkit.pytest_plugin.summary import RunSummary

        config.stash[_SUMMARY] = RunSummary(config, _gate(config), _selection(config))
        config.pluginmanager.register(config.stash[_SUMMARY], "memkit-summary")
    return config.stash[_SUMMARY]


class _Listener:
    """Hands the results that reports carry to the summary, which is made for the first one."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if reported := getattr(report, "memkit", None):
            from memkit.pytest_plugin.summary import ReportedResult

            _summary(self._config).add(ReportedResult(*reported))


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser)
    make_json_path_optional(parser, pluginmanager)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "matrix(default=None, **axes): give memory_benchmark's test a `case` for each combination "
        "of a Case's fields; marks add up. `default` lists those that run without --memkit-matrix",
    )
    config.addinivalue_line(
        "markers", "vram_limit(size): fail if memory_benchmark's peak_allocated is above this size"
    )
    config.pluginmanager.register(_Listener(config), "memkit-listener")
    if JOB_VARIABLE in os.environ:
        from memkit.pytest_plugin.unchecked import UncheckedTests

        config.pluginmanager.register(UncheckedTests(), "memkit-unchecked")
    if _gate(config):
        _summary(config)
    elif config.getoption("benchmark_json", None):  # which `memkit compare` may judge later
        _selection(config)
    if config.option.memkit_model is not None:
        from memkit.pytest_plugin.matrices import chosen_model

        chosen_model(config)
    if config.option.memkit_backend or config.option.memkit_gpu:  # a mistake there stops the run
        memory_session(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Another project's `matrix` mark is left alone, and so is a `case` that has its values."""
    is_ours = {"case", "memory_benchmark"} <= set(metafunc.fixturenames)
    if is_ours and metafunc.definition.get_closest_marker("matrix"):
        from memkit.pytest_plugin import matrices

        # pytest has no public way to ask what is parametrized already.
        if not any("case" in call.params for call in metafunc._calls):
            matrices.parametrize(metafunc, matrices.declared_cases(metafunc))


def pytest_collection_finish(session: pytest.Session) -> None:
    """Bad options stop the run here, before any test."""
    if any(
        "memory_benchmark" in getattr(item, "fixturenames", ())
        or item.get_closest_marker("vram_limit")
        for item in session.items
    ):
        memory_session(session.config)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_benchmark_group_stats() -> Generator[None, Any, Any]:
    """Keeps host times out of pytest-benchmark's own table, where they would pass for a GPU's."""
    groups = yield
    kept = [(name, [row for row in rows if not _is_host_timed(row)]) for name, rows in groups]
    return [(name, rows) for name, rows in kept if rows]


def _is_host_timed(row: dict[str, Any]) -> bool:
    extra = row.get("extra_info") or {}
    return "memkit" in extra and extra.get("timing") == "host"


@pytest.fixture
def memory_benchmark(request: pytest.FixtureRequest, benchmark: Any) -> Callable[..., Measurement]:
    """`memory_benchmark(workload, allow_oom=False, ...)`, with the arguments of `memkit.measure`.

    Measures a workload in its own process, records it as this test's benchmark and returns the
    Measurement. Fails the test unless the status is ok, and skips it if that is `unsupported`.
    """
    return partial(memory_session(request.config).benchmark, request.node, benchmark)
