"""Measures for the tests of one process."""

from collections.abc import Generator, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pytest

from memkit.backends.capabilities import AUTO
from memkit.backends.selection import Backend, select_backend
from memkit.common.errors import BackendUnavailableError
from memkit.pytest_plugin import benchmark_json
from memkit.pytest_plugin.gating import Gate, limit_objection, vram_limit
from memkit.pytest_plugin.ids import id_of
from memkit.pytest_plugin.matrices import case_of
from memkit.pytest_plugin.options import backend_and_gpu
from memkit.pytest_plugin.summary import ReportedResult
from memkit.records.measurement import Measurement, Verdict, short_message
from memkit.report.comparison import verdict_text
from memkit.report.verdicts import verdict_line
from memkit.run.progress import ProgressBar
from memkit.run.runs import Run, Schedule, Workload

_FIXTURE = pytest.StashKey[Any]()


class Measurer:
    def __init__(self, config: pytest.Config, gate: Gate | None) -> None:
        self._config, self._gate = config, gate
        name, gpu = backend_and_gpu(config)
        try:
            self.backend = select_backend(name, gpu)
        except (ValueError, BackendUnavailableError) as error:
            raise pytest.UsageError(f"memkit: {error}") from None
        self._ahead: dict[Hashable, Run] = {}
        self._matrices: set[str] = set()  # the tests whose cases have been queued
        self._positions: dict[str, int] = {}
        self._tests_measured = 0
        self._bar: ProgressBar | None = None

    def run_ahead(
        self, workloads: Iterable[Workload], backend: str | None = None, **settings: Any
    ) -> None:
        """Queues what tests are going to ask for, with the same arguments, to fill all cores.

        Only if this run's backend runs no kernels. Otherwise tests are timed, one after another.
        """
        if self.backend.capabilities.runs_kernels:
            return
        chosen = self._choose_backend(backend, None)
        for workload in workloads:
            run = Run(workload, Schedule(**settings))
            if (run.identity, chosen) not in self._ahead:
                self._ahead[run.identity, chosen] = run
                run.start(chosen)

    def benchmark(
        self,
        item: pytest.Item,
        fixture: Any,
        workload: Workload,
        *,
        allow_oom: bool = False,
        backend: str | None = None,
        gpu: str | None = None,
        **settings: Any,
    ) -> Measurement:
        __tracebackhide__ = True
        if fixture._mode:
            pytest.fail("a test has room for one benchmark; parametrize it to measure more")
        limit = vram_limit(item)
        chosen = self._choose_backend(backend, gpu)
        if chosen.is_fallback and (self._gate or limit is not None):
            advice = "To judge CPU memory instead, pass --memkit-backend cpu"
            pytest.fail(f"VRAM cannot be measured here: {chosen.reason}. {advice}", pytrace=False)
        if workload == case_of(item) and chosen == self.backend:
            self._run_matrix_ahead(item, settings)
        result = self._measure(item, workload, Schedule(**settings), chosen)
        fixture.fullname = id_of(fixture.fullname)
        benchmark_json.record(fixture, result, self._config)
        item.stash[_FIXTURE] = fixture
        with self._with_the_terminal():  # whose width its tables must fit
            objection = self._objection(item, result, limit, allow_oom)
        if objection:
            pytest.fail(objection, pytrace=False)
        if result.status == "unsupported":
            pytest.skip(result.message or result.status)
        return result

    def _run_matrix_ahead(self, item: pytest.Item, settings: dict[str, Any]) -> None:
        """The rest of a matrix will be measured as its first case is."""
        test = item.nodeid.partition("[")[0]
        # Each pytest-xdist worker collects all tests, but runs only its share.
        if test in self._matrices or hasattr(self._config, "workerinput") or "snapshot" in settings:
            return
        self._matrices.add(test)
        others = [each for each in item.session.items if each.nodeid.startswith(f"{test}[")]
        self.run_ahead(filter(None, map(case_of, others[others.index(item) :])), **settings)

    def _objection(
        self, item: pytest.Item, result: Measurement, limit: int | None, allow_oom: bool
    ) -> str | None:
        is_allowed_oom = allow_oom and result.status == "oom"
        if result.status not in ("ok", "unsupported") and not is_allowed_oom:
            verdict = self._gate.verdict(id_of(item.nodeid), result) if self._gate else None
            if verdict and verdict.changes and result.status == "oom":
                return f"oom: {short_message(result.message)}\n{verdict_text(verdict)}"
            return f"{result.status}: {result.message}"
        if result.coverage and result.coverage.was_cut_short:
            return f"{result.coverage.ended_by}: the job was cut short; {verdict_line(result)}"
        if result.verdict is Verdict.DOES_NOT_FIT and not allow_oom:
            return verdict_line(result)
        objections = []
        if self._gate:
            objections.append(self._gate.objection(id_of(item.nodeid), result))
        if limit is not None:
            objections.append(limit_objection(limit, result))
        return "\n\n".join(filter(None, objections)) or None

    def _choose_backend(self, name: str | None, gpu: str | None) -> Backend:
        return select_backend(name or AUTO, gpu) if name or gpu else self.backend

    def _measure(
        self, item: pytest.Item, workload: Workload, schedule: Schedule, backend: Backend
    ) -> Measurement:
        run = Run(workload, schedule)
        if ahead := self._ahead.pop((run.identity, backend), None):
            run = ahead
        else:
            run.start(backend)
            run.hurry()
        try:
            self._wait(item, run)
            return run.result()
        finally:
            run.cancel()

    def _wait(self, item: pytest.Item, run: Run) -> None:
        if self._bar is None:
            names = [getattr(each, "fixturenames", ()) for each in item.session.items]
            self._bar = ProgressBar(sum("memory_benchmark" in n for n in names), self._count_done)
        with self._with_the_terminal(), self._bar.shown() as draw:
            run.wait(meanwhile=draw)
        self._tests_measured += 1

    def _with_the_terminal(self) -> AbstractContextManager[None]:
        """During a test, pytest's capture stands in its place. A pytest-xdist worker has none."""
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        if capture is None or hasattr(self._config, "workerinput"):
            return nullcontext()
        return capture.global_and_fixture_disabled()

    def _count_done(self) -> int:
        return self._tests_measured + sum(run.is_done for run in self._ahead.values())

    def pytest_report_collectionfinish(self) -> str:
        card = f", {self.backend.gpu_name}" if self.backend.gpu_name else ""
        return f"memkit: {self.backend.name} backend{card} ({self.backend.reason})"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        outcome = yield
        if item.get_closest_marker("vram_limit") and _FIXTURE not in item.stash:
            advice = "pass its workload to the memory_benchmark fixture"
            pytest.fail(
                f"this test has a vram_limit, but measured nothing; {advice}", pytrace=False
            )
        return outcome

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Results travel on reports, which is the one way out of a pytest-xdist worker."""
        report = yield
        if (fixture := item.stash.get(_FIXTURE, None)) is not None:
            del item.stash[_FIXTURE]
            if not self._positions:
                self._positions = {each.nodeid: i for i, each in enumerate(item.session.items)}
            row, position = (
                benchmark_json.export_row(fixture, self._config),
                self._positions[item.nodeid],
            )
            reported = ReportedResult(
                position, id_of(item.nodeid), item.name, fixture.extra_info["memkit"], row
            )
            report.memkit = list(reported)
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for run in reversed(self._ahead.values()):
            run.cancel()
        fixtures = [getattr(item, "fixturenames", ()) for item in session.items]
        if all("memory_benchmark" in names for names in fixtures if "benchmark" in names):
            benchmark_json.withdraw_xdist_warning(self._config)
