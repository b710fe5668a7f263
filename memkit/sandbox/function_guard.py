"""For a function under `measure`, whose writes are real: guards the network and checkpoints.

checkpoints.py diverts the usual ways of saving. This stops any other, native code's too.
"""

import ctypes
import errno
import os
import queue
import re
import threading
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from memkit.common.errors import UnsupportedError
from memkit.common.words import printable, say
from memkit.sandbox.policy import NETWORK_VARIABLE, Policy

_MAY_READ_MEMORY = 0x59616D61  # an option of prctl(2), which Ubuntu's kernels ask for
_SNIFFED, _STANDARD_ERROR = 4096, 2
_CHECKPOINT_NAMES = re.compile(
    r"\.(pt|pt2|pth|ckpt|bin|safetensors|onnx|gguf|distcp|metadata)(\.(tar|gz|bz2|xz|zst))?$"
)
_OLD_TORCH = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


class Watcher:
    """A process that judges this one's calls, since a caller may hold the GIL.

    It is a grandchild, so that no `os.wait` finds it, and ends with the process group.
    """

    def __init__(self) -> None:
        self._line, theirs = Pipe()
        worker = os.getpid()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of other threads, which only wait
            if (child := os.fork()) == 0:
                try:
                    self._line.close()
                    if os.fork() == 0:
                        _watch(theirs, worker)
                except EOFError:  # it was not needed
                    pass
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
        theirs.close()
        os.waitpid(child, 0)

    def guard(self, policy: Policy, checkpoints_before: float | None) -> None:
        """For this thread and all that it starts.

        `checkpoints_before` is the time of the run's start, if its values are made up.
        """
        from memkit.sandbox import calls  # only Linux can import it

        self._line.send((policy, checkpoints_before, dict(os.environ), os.getcwd()))
        send_handle(self._line, _STANDARD_ERROR, 0)
        changing = (
            calls.Action.WRITE,
            calls.Action.REMOVE,
            calls.Action.RENAME,
            calls.Action.ALTER,
        )
        actions = {
            *(calls.NETWORK if policy.guards_network else ()),
            *(changing if checkpoints_before else ()),
        }

        def hand_over() -> None:
            with self._line:
                if (listener := handover.get()) is not None:
                    self._line.send(listener)
                    send_handle(self._line, listener.descriptor, 0)
                    listener.close()

        variables = self._line.recv()
        # From a thread that is older than the filter, so that the sending is not asked about.
        handover: queue.SimpleQueue[calls.Listener | None] = queue.SimpleQueue()
        (sending := threading.Thread(target=hand_over, name="memkit-guard")).start()
        ctypes.CDLL(None).prctl(_MAY_READ_MEMORY, ctypes.c_long(-1), 0, 0, 0)
        try:
            handover.put(calls.Listener(actions) if actions else None)
            os.environ.update(variables)
        except OSError as error:
            handover.put(None)
            if policy.guards_network and checkpoints_before:
                raise UnsupportedError(
                    "the network cannot be guarded here, for want of seccomp's user notification "
                    f"({error.strerror}). "
                    f"If the function sends nothing, set {NETWORK_VARIABLE}=all"
                ) from None
        finally:
            sending.join()


def _watch(line: Connection, worker: int) -> None:
    from memkit.sandbox import calls, entering

    policy, checkpoints_before, inherited, directory = line.recv()
    os.chdir(directory)
    os.dup2(recv_handle(line), _STANDARD_ERROR)
    network, variables = (
        entering.guard_network(policy, inherited) if policy.guards_network else (None, {})
    )
    line.send(variables)
    checkpoints = _EarlierCheckpoints(checkpoints_before or 0)
    changing = {calls.Action.WRITE, calls.Action.REMOVE, calls.Action.RENAME}

    def judge(call: calls.Call) -> calls.Answer:
        if network and call.action in calls.NETWORK:
            return network.judge(call)
        earlier = [path for path in call.paths if checkpoints.has(path)]
        if earlier and call.action in changing:
            advice = "is from before this run, whose values are made up; save under a new name"
            say(f"{printable(str(earlier[0]))} {advice}")
            raise OSError(errno.EPERM, "")
        return calls.Answer.GO_AHEAD

    listener: calls.Listener = line.recv()
    listener.descriptor = recv_handle(line)
    while os.path.exists(f"/proc/{worker}"):
        if listener.has_a_call(within=1):
            listener.answer_one(judge)


class _EarlierCheckpoints:
    def __init__(self, since: float) -> None:
        self._since = since
        self._known: set[tuple[int, int]] = set()  # a chmod would make a file look new

    def has(self, path: Path) -> bool:
        with suppress(OSError):
            status = path.lstat()
            if status.st_ctime < self._since and not path.is_symlink() and is_checkpoint(path):
                self._known.add((status.st_dev, status.st_ino))
            return (status.st_dev, status.st_ino) in self._known
        return False


def is_checkpoint(file: Path) -> bool:
    """Only what is known to be one, by its name or its start."""
    if not file.is_file():
        return False
    descriptor = os.open(file, os.O_RDONLY)  # `open` itself may be diverted
    try:
        start = os.read(descriptor, _SNIFFED)
    finally:
        os.close(descriptor)
    # torch writes a zip file, or once wrote a pickle with a magic number.
    is_from_torch = (start.startswith(b"PK") and b"data.pkl" in start) or _OLD_TORCH in start[:32]
    is_pickled_model = file.suffix in (".pkl", ".pickle") and b"torch" in start
    is_safetensors = start[4:10] == b'\0\0\0\0{"'  # 8 bytes of length, and then JSON
    return is_named_as_checkpoint(file.name) or is_from_torch or is_pickled_model or is_safetensors


def is_named_as_checkpoint(name: str) -> bool:
    return _CHECKPOINT_NAMES.search(name) is not None
