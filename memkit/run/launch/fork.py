"""Has a server (worker/server.py) fork a worker for each job of a Case or a function."""

from __future__ import annotations

import atexit
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from memkit.common.job_folder import JobFolder, write_pickle
from memkit.common.processes import describe_exit, kill_tree
from memkit.records.measurement import HeldBack
from memkit.run.launch.combining import missing_result
from memkit.run.launch.environment import worker_variables
from memkit.run.pool import shared_pool
from memkit.sandbox.holding_back import refused_requests
from memkit.sandbox.policy import allowed_hosts, read_journal
from memkit.worker.protocol import Job, Result
from memkit.worker.reports import Ended, Started, decode_report

_QUOTED_OUTPUT = 4 * 1024
_SERVERS_KEPT = 2  # of a kind, so that trying a variable and going back costs one start, not two
_job_numbers = itertools.count()
_servers: dict[
    tuple[int, str, bool], list[ServerConnection]
] = {}  # by kind; the last used comes first


class ForkLauncher:
    """The pool's lock is held during `start`."""

    shares_files = False

    def __init__(self, job: Job) -> None:
        self._inherited, self._since = dict(os.environ), time.monotonic()
        self._variables = {job.backend.name: worker_variables(job.backend, self._inherited)}
        start_method(self._inherited)  # bad ones raise here, and not in the pool
        allowed_hosts((), self._inherited)
        self._kills: list[Callable[[], None]] = []

    def start(self, job: Job, on_result: Callable[[Result], None]) -> None:
        name, kill = job.backend.name, None
        if name not in self._variables:
            self._variables[name] = worker_variables(job.backend, self._inherited)
        while kill is None:  # a server may end just as it is chosen
            server = self._server_for(job, self._variables[name])
            if server.failure is not None and not server.has_started_a_worker:
                raise OSError(server.failure.message)
            kill = server.run(job, on_result)
        self._kills.append(kill)

    def kill(self) -> None:
        for kill in self._kills:
            kill()

    def pass_on(self, number: signal.Signals) -> None:
        self.kill()

    def _server_for(self, job: Job, variables: Mapping[str, str]) -> ServerConnection:
        """Preloads get a server of their own, so that no other workload depends on them."""
        known = _servers.setdefault((os.getpid(), job.backend.name, bool(job.loop.preloads)), [])
        # One that could not start since this run was queued would fail again, once for each run.
        known[:] = [
            s
            for s in known
            if not s.failure or (not s.has_started_a_worker and s.failed_at > self._since)
        ]
        server = next((each for each in known if each.environment == variables), None)
        server = server or ServerConnection(job.backend.name, variables)
        known[:] = [server, *(each for each in known if each is not server)]
        while len(known) > _SERVERS_KEPT:
            known.pop().retire()
        return server


@atexit.register
def _shut_down() -> None:
    """A fork of the caller has no listening threads, so it has servers of its own."""
    shared_pool().shut_down()
    for (owner, *_), known in list(_servers.items()):
        for server in known if owner == os.getpid() else ():
            server.shut_down()


@dataclass
class _Sent:
    job: Job
    on_result: Callable[[Result], None]
    since: float = field(default_factory=time.monotonic)
    started: Started | None = None


class ServerConnection:
    """A server keeps the environment that it started in, so each environment needs its own."""

    def __init__(self, backend: str, environment: Mapping[str, str]) -> None:
        self.environment, self.failed_at = environment, 0.0
        self._lock = threading.RLock()
        self._sent: dict[str, _Sent] = {}
        self._is_retired = False
        self.has_started_a_worker = False
        self.failure: Result | None = None  # what its jobs get, once it has ended
        self._root = Path(tempfile.mkdtemp(prefix="memkit-"))
        arguments = backend, start_method(environment), str(self._root), str(os.getpid())
        with JobFolder(self._root).output.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "memkit.worker.server", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C goes to the caller, which decides what to end
            )
        threading.Thread(target=self._listen, name="memkit-server", daemon=True).start()

    def run(self, job: Job, on_result: Callable[[Result], None]) -> Callable[[], None] | None:
        """`on_result` is called on another thread. Returns a function that kills the worker.

        Returns None instead if the server has ended.
        """
        name = str(next(_job_numbers))
        with self._lock:
            if self.failure is not None:
                return None
            (self._root / name).mkdir()
            write_pickle(JobFolder(self._root / name).job, job)
            self._sent[name] = _Sent(job, on_result)
            self._request(f"run {name}")
        return lambda: self._request(f"kill {name}")

    def retire(self) -> None:
        """Ends the server once the jobs that it has are done."""
        with self._lock:
            self._is_retired = True
            if not self._sent:
                self._hang_up()

    def shut_down(self) -> None:
        self._hang_up()
        if not self.has_started_a_worker:  # still importing, so it hears nothing
            self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        shutil.rmtree(self._root, ignore_errors=True)

    def _request(self, line: str) -> None:
        assert self._process.stdin is not None
        with self._lock, suppress(OSError, ValueError):  # `_listen` sees to a server that is gone
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _hang_up(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for report in map(decode_report, lines):
                if isinstance(report, Started):
                    self._sent[report.name].started = report
                    self.has_started_a_worker = True
                elif isinstance(report, Ended):
                    self._finish(report)
        self._fail_what_is_left(self._process.wait())

    def _finish(self, report: Ended) -> None:
        folder = JobFolder(self._root / report.name)
        with self._lock:
            sent = self._sent.pop(report.name)
            result = _collect(sent.job, folder, report)
            shutil.rmtree(folder.path, ignore_errors=True)
            if self._is_retired:
                self.retire()
        method = sent.started.start_method if sent.started else None
        sent.on_result(replace(result, seconds=report.seconds, start_method=method))

    def _fail_what_is_left(self, exit_code: int) -> None:
        log = JobFolder(self._root).last_output()[-_QUOTED_OUTPUT:]
        message = f"the process that starts workers {describe_exit(exit_code)}\n{log}".strip()
        with self._lock:
            self.failed_at, self.failure = time.monotonic(), Result("crashed", message)
            self._hang_up()
        shutil.rmtree(self._root, ignore_errors=True)
        for sent in self._sent.values():
            if sent.started is not None:
                kill_tree(sent.started.pid)
            sent.on_result(replace(self.failure, seconds=time.monotonic() - sent.since))


def start_method(environment: Mapping[str, str]) -> str:
    """Forking is safe on Linux alone: macOS's system libraries do not survive it."""
    method = environment.get("MEMKIT_START_METHOD") or "fork"
    if method not in ("fork", "spawn"):
        raise ValueError(f"MEMKIT_START_METHOD must be 'fork' or 'spawn', not {method!r}")
    return method if sys.platform == "linux" else "spawn"


def _collect(job: Job, folder: JobFolder, report: Ended) -> Result:
    output = folder.last_output()
    try:
        results = folder.read_results()
    except Exception as error:
        return Result("error", f"the worker's result cannot be read: {error!r}", output=output)
    if results:
        requests = refused_requests(read_journal(folder.journal))
        held_back = HeldBack(requests=requests) if requests else None
        return replace(results[0], output=output, held_back=held_back)
    result = missing_result(job, folder, report.exit_code, report.timed_out)
    message = f"{result.message}\n{output[-_QUOTED_OUTPUT:]}".strip()
    return replace(result, message=message, output=output)
