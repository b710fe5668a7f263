"""Stands between the caller and a command, on Linux: sandboxes it, and leaves nothing of it.

    python -m memkit.sandbox.supervisor FOLDER

It ends as the command did. If the caller is killed, it ends the command.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import psutil

from memkit.common.errors import own_failure
from memkit.common.job_folder import JobFolder, read_pickle
from memkit.common.processes import end_with_parent
from memkit.sandbox.entering import NoProtectionError, enter_sandbox
from memkit.sandbox.policy import Policy

_SECONDS_TO_HEED_A_SIGNAL = 10
# A signal that comes this near the caller's request was sent to the whole process group.
_SAME_MOMENT = 0.2
_CORE_DUMPS, _ADOPT_ORPHANS, _NO_HUGE_PAGES = 4, 36, 41  # options of prctl(2)
_CANNOT_START = 126  # as a shell exits

if sys.platform == "linux":
    import fcntl

    # The caller asks by other signals, so that they can be told from those that all have got.
    REQUESTS = {signal.SIGINT: signal.SIGUSR1, signal.SIGTERM: signal.SIGUSR2}
    KILL_REQUEST = signal.SIGALRM
    HEARD = {*REQUESTS, *REQUESTS.values(), KILL_REQUEST, signal.SIGHUP, signal.SIGCHLD}


@dataclass(frozen=True)
class Order:
    words: Sequence[str]
    variables: Mapping[str, str]
    policy: Policy | None
    starts_with_zeros: bool  # as weights do on the null device
    caller: int
    lifeline: int  # a descriptor; once nobody has it open, the job's folder is cleared


class _Supervisor:
    def __init__(self, order: Order, variables: Mapping[str, str]) -> None:
        self._order = order
        self._received: dict[int, float] = {}  # when each signal last came
        self._status: int | None = None
        os.set_inheritable(order.lifeline, False)
        self._command = subprocess.Popen(
            order.words,
            env={**order.variables, **variables},
            preexec_fn=_in_command,
            close_fds=False,
        )

    def wait(self) -> int:
        while self._status is None and self._listen():
            pass
        if self._status is not None and _descendants():
            _send(signal.SIGTERM, _descendants())
            deadline = time.monotonic() + _SECONDS_TO_HEED_A_SIGNAL
            while _descendants() and time.monotonic() < deadline and self._listen():
                pass
        while remaining := _descendants():
            _send(signal.SIGSTOP, remaining)  # or a shell would go on to its next line
            _send(signal.SIGKILL, remaining)
            time.sleep(0.005)
            self._reap()
        self._reap()
        return -signal.SIGKILL if self._status is None else self._status

    def _listen(self) -> bool:
        """False if all is to be killed now."""
        heard = signal.sigtimedwait(HEARD, 0.1)
        self._reap()
        if self._order.policy:  # so that it tells until when the command was alive
            with suppress(OSError):
                os.utime(self._order.policy.journal)
        if heard is not None:
            self._received[heard.si_signo] = time.monotonic()
        for number, request in REQUESTS.items():
            asked = self._received.get(request)
            if asked is not None and time.monotonic() - asked > _SAME_MOMENT:
                del self._received[request]
                if asked - self._received.get(number, -1.0) > _SAME_MOMENT:
                    self._pass_on(number)
        return KILL_REQUEST not in self._received and os.getppid() == self._order.caller

    def _pass_on(self, number: int) -> None:
        """Ctrl-C goes to a process group, as from a terminal. SIGTERM goes to the command."""
        if number == signal.SIGINT:
            _send(number, [p for p in _descendants() if _group(p.pid) == os.getpgrp()])
        else:
            _send(number, [p for p in _descendants() if p.pid == self._command.pid])

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._command.pid:
                    self._status = self._command.returncode = os.waitstatus_to_exitcode(ended[1])


def _in_command() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    end_with_parent()


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _group(pid: int) -> int | None:
    with suppress(ProcessLookupError):
        return os.getpgid(pid)
    return None


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _end_as(status: int) -> NoReturn:
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(_CORE_DUMPS, 0, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status)


def main(name: str) -> NoReturn:
    folder, libc = JobFolder(name), ctypes.CDLL(None)
    order: Order = read_pickle(folder.order)
    libc.prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    if order.starts_with_zeros:
        libc.prctl(_NO_HUGE_PAGES, 1, 0, 0, 0)  # else one touched byte of a weight takes 2 MiB
    try:
        if order.policy and sys.platform == "linux":
            # It outlives a caller that is killed. Until it has ended, nobody may clear the files.
            fcntl.flock(os.open(order.policy.journal, os.O_RDONLY), fcntl.LOCK_SH)
        variables = enter_sandbox(order.policy, order.variables) if order.policy else {}
        supervisor = _Supervisor(order, variables)
        folder.supervised.write_text(str(os.getpid()))
        status = supervisor.wait()
    except Exception as error:
        is_expected = isinstance(error, NoProtectionError | OSError)
        with suppress(OSError):  # the caller then looks at the disk
            folder.refuse(str(error) if is_expected else own_failure(error))
        status = _CANNOT_START
    _end_as(status)


if __name__ == "__main__":
    main(sys.argv[1])
