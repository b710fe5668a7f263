"""Queues jobs, and decides which one starts next: one to a core, and one to a GPU."""

import functools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Protocol

from filelock import BaseFileLock

from memkit.backends.cards import try_to_claim
from memkit.backends.selection import Backend, usable_cores
from memkit.run.launch.combining import unstarted_result
from memkit.worker.protocol import Job, Result

_CARD_CHECK_SECONDS = 0.5
INTERRUPTED = Result("error", "it was interrupted")


class Launcher(Protocol):
    """Starts the jobs of one Run: see launch/. `kill` and `pass_on` may come from any thread."""

    @property
    def shares_files(self) -> bool:
        """Whether its jobs would meet in a file, so that they must run one at a time."""

    def start(self, job: Job, on_result: Callable[[Result], None]) -> None: ...
    def kill(self) -> None: ...
    def pass_on(self, number: signal.Signals) -> None: ...


@dataclass(eq=False)
class Submission:
    job: Job
    launcher: Launcher
    result: Future[Result] = field(default_factory=Future)
    claims: list[BaseFileLock] = field(default_factory=list)

    def release_card(self) -> None:
        while self.claims:
            self.claims.pop().release()


class Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._waiting: deque[Submission] = deque()
        self._running: list[Submission] = []
        self._card_check: threading.Timer | None = None
        self._is_shut_down = False

    def submit(self, submission: Submission, urgent: bool = False) -> Future[Result]:
        with self.lock:
            if urgent:
                self._waiting.appendleft(submission)
            else:
                self._waiting.append(submission)
            self._start_what_fits()
        return submission.result

    def is_waiting(self, launcher: Launcher) -> bool:
        return bool(self._waiting_for(launcher))

    def _waiting_for(self, launcher: Launcher) -> list[Submission]:
        return [each for each in list(self._waiting) if each.launcher is launcher]

    def hurry(self, launcher: Launcher) -> None:
        """Moves its jobs to the front."""
        with self.lock:
            for submission in self._waiting_for(launcher):
                self._waiting.remove(submission)
                self.submit(submission, urgent=True)

    def withdraw(self, launcher: Launcher) -> None:
        """Takes its jobs from the queue, and kills those that have started."""
        with self.lock:
            launcher.kill()
            for submission in self._waiting_for(launcher):
                self._waiting.remove(submission)
                submission.result.set_result(INTERRUPTED)

    def shut_down(self) -> None:
        self._is_shut_down = True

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
                submission.result.set_result(unstarted_result(error))

    def _has_room(self, backend: Backend) -> bool:
        most = _most_workers(backend)
        alike = [other for other in self._running if other.job.backend.is_same_kind(backend)]
        return len(alike) < most and len(self._running) < max(most, usable_cores())

    def _claim_a_card(self, submission: Submission) -> bool:
        """True also if it needs none. Another of memkit's runs on this machine may hold them."""
        cards = submission.job.backend.cards
        is_script = submission.job.command is not None  # it may use all of them
        if is_script and "LOCAL_RANK" in os.environ:  # memkit is one rank, and its siblings do too
            return True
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
        submission.launcher.start(submission.job, functools.partial(self._finish, submission))
        self._waiting.remove(submission)
        self._running.append(submission)

    def _finish(self, submission: Submission, result: Result) -> None:
        with self.lock:
            self._running.remove(submission)
            submission.release_card()
            submission.result.set_result(result)
            self._start_what_fits()


@functools.cache
def _most_workers(backend: Backend) -> int:
    """Asked once, since free memory falls as the workers start."""
    return backend.parallel_workers()


def shared_pool() -> Pool:
    """The one of this process. A fork has none of its threads, and so gets its own."""
    return _pool_of(os.getpid())


@functools.cache
def _pool_of(pid: int) -> Pool:
    return Pool()
