"""Queues jobs for workers, and decides which one starts next: one to a core, and one to a GPU."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from filelock import BaseFileLock

from memkit.backends.cards import try_to_claim
from memkit.backends.selection import Backend, usable_cores
from memkit.run.launch.fork import ServerConnection
from memkit.run.results import unstarted_result
from memkit.run.scripts import ScriptRun
from memkit.worker.protocol import Job, Result, Script

_SERVERS_KEPT = 2  # of a kind, so that trying a variable and going back costs one start, not two
_CARD_CHECK_SECONDS = 0.5


@dataclass(eq=False)
class Submission:
    """`on_result` is called once, on any thread, unless the job is withdrawn before it starts."""

    job: Job
    environment: Mapping[str, str]
    on_result: Callable[[Result], None]
    script: ScriptRun | None = None  # a command needs no server
    kill: Callable[[], None] | None = None  # once it has started
    claims: list[BaseFileLock] = field(default_factory=list)

    @property
    def server_kind(self) -> tuple[str, bool]:
        """Preloads get a server of their own, so that no other workload depends on them."""
        if isinstance(self.job.workload, Script):
            return "none", False
        return self.job.backend.name, bool(self.job.workload.preloads)

    def release_card(self) -> None:
        while self.claims:
            self.claims.pop().release()


class Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._waiting: deque[Submission] = deque()
        self._running: list[Submission] = []
        # By kind, with their environments; the last used comes first.
        self._servers: dict[object, list[tuple[Mapping[str, str], ServerConnection]]] = {}
        self._card_check: threading.Timer | None = None
        self._is_shut_down = False

    def submit(self, submission: Submission, urgent: bool = False) -> None:
        with self.lock:
            if urgent:
                self._waiting.appendleft(submission)
            else:
                self._waiting.append(submission)
            self._start_what_fits()

    def hurry(self, submission: Submission) -> None:
        """Moves it to the front, if it is still waiting."""
        with self.lock:
            if submission in self._waiting:
                self._waiting.remove(submission)
                self.submit(submission, urgent=True)

    def withdraw(self, submission: Submission) -> None:
        """Takes it from the queue, or has its worker killed."""
        with self.lock:
            if submission in self._waiting:
                self._waiting.remove(submission)
            elif submission in self._running and submission.kill is not None:
                submission.kill()

    def shut_down(self) -> None:
        with self.lock:
            self._is_shut_down = True
            servers = [server for known in self._servers.values() for _, server in known]
        for server in servers:
            server.shut_down()

    def _start_what_fits(self) -> None:
        """In the queue's order, but a backend that is full holds up no other."""
        full: list[Backend] = []

        def may_fit(submission: Submission) -> bool:
            return not any(map(submission.job.backend.is_same_kind, full))

        while not self._is_shut_down and (submission := next(filter(may_fit, self._waiting), None)):
            try:
                if self._has_room(submission.job.backend) and self._claim_a_card(submission):
                    self._start(submission)
                else:
                    full.append(submission.job.backend)
            except OSError as error:
                self._waiting.remove(submission)
                submission.release_card()
                submission.on_result(unstarted_result(error))

    def _has_room(self, backend: Backend) -> bool:
        most = _most_workers(backend)
        alike = [other for other in self._running if other.job.backend.is_same_kind(backend)]
        return len(alike) < most and len(self._running) < max(most, usable_cores())

    def _claim_a_card(self, submission: Submission) -> bool:
        """True also if it needs none. Another of memkit's runs on this machine may hold them."""
        cards = submission.job.backend.cards
        is_script = isinstance(submission.job.workload, Script)  # it may use all of them
        for card in cards:
            if claim := try_to_claim(card.uuid):
                submission.claims.append(claim)
                if not is_script:
                    submission.job = replace(submission.job, card=card.selector)
                    return True
        if len(submission.claims) == len(cards):
            return True
        submission.release_card()
        if self._card_check is None:
            self._card_check = threading.Timer(_CARD_CHECK_SECONDS, self._check_cards_again)
            self._card_check.name, self._card_check.daemon = "memkit-cards", True
            self._card_check.start()
        return False

    def _check_cards_again(self) -> None:
        with self.lock:
            self._card_check = None
            self._start_what_fits()

    def _start(self, submission: Submission) -> None:
        if submission.script is not None:
            submission.kill = submission.script.kill
            submission.script.run_in_background(functools.partial(self._finish, submission, None))
        while submission.kill is None:  # a server may end just as it is chosen
            server = self._server_for(submission)
            on_result = functools.partial(self._finish, submission, server)
            submission.kill = server.run(submission.job, on_result)
        self._waiting.remove(submission)
        self._running.append(submission)

    def _server_for(self, submission: Submission) -> ServerConnection:
        known = self._servers.setdefault(submission.server_kind, [])
        known[:] = [(used, server) for used, server in known if server.failure is None]
        wanted = submission.environment
        server = next((server for used, server in known if used == wanted), None)
        server = server or ServerConnection(submission.job.backend.name, wanted)
        known[:] = [(wanted, server), *(pair for pair in known if pair[1] is not server)]
        while len(known) > _SERVERS_KEPT:
            known.pop()[1].retire()
        return server

    def _finish(
        self, submission: Submission, server: ServerConnection | None, result: Result
    ) -> None:
        with self.lock:
            self._running.remove(submission)
            submission.release_card()
            ended = [submission]
            if server and server.failure is not None and not server.has_started_a_worker:
                ended += self._take_all_like(submission)  # their server could not start either
            for each in ended:
                each.on_result(result)  # first, so that a rerun gets the place that was freed
            self._start_what_fits()

    def _take_all_like(self, submission: Submission) -> list[Submission]:
        server = submission.server_kind, submission.environment
        alike = [each for each in self._waiting if (each.server_kind, each.environment) == server]
        for each in alike:
            self._waiting.remove(each)
        return alike


@functools.cache
def _most_workers(backend: Backend) -> int:
    """Asked once, since free memory falls as the workers start."""
    return backend.parallel_workers()


_pool = Pool()


def shared_pool() -> Pool:
    """The one of this process."""
    return _pool


def _start_afresh() -> None:
    global _pool
    _pool = Pool()


atexit.register(lambda: _pool.shut_down())
if sys.platform != "win32":
    # A fork of the caller has no listening threads, so it starts its own servers.
    os.register_at_fork(after_in_child=_start_afresh)
