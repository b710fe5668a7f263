"""Has the kernel ask before each system call that could change something (seccomp_unotify(2)).

That needs no privilege, so it works in a container too. If whoever answers is killed, each such
call fails.
"""

import ctypes
import errno
import fcntl
import functools
import os
import platform
import re
import select
import struct
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, cast


class Action(Enum):
    WRITE = auto()  # opens a file for writing, and may create it
    CREATE = auto()  # fails if the name is taken
    ALTER = auto()  # the mode, owner, times or size
    REMOVE = auto()
    LINK = auto()
    RENAME = auto()
    READ = auto()  # opens a file for reading
    ENTER = auto()  # a folder
    BIND = auto()  # or listen
    CONNECT = auto()
    SEND = auto()  # to an address of its own


FILE_CHANGES = frozenset(
    {Action.WRITE, Action.CREATE, Action.ALTER, Action.REMOVE, Action.LINK, Action.RENAME}
)
NETWORK = frozenset({Action.BIND, Action.CONNECT, Action.SEND})


class Name(NamedTuple):
    """Which arguments name a file: a descriptor, a path, or a path from a folder's descriptor."""

    descriptor: int | None
    path: int | None


class Kind(NamedTuple):
    x86_64: int
    aarch64: int | None
    action: Action
    names: tuple[Name, ...] = ()
    follows_links: bool = False
    flags: int | None = None  # the argument with O_ or AT_ flags


_PATH, _AT, _OPEN_FILE = (Name(None, 0),), (Name(0, 1),), (Name(0, None),)
_TWO_PATHS, _TWO_AT = (Name(None, 0), Name(None, 1)), (Name(0, 1), Name(2, 3))
# What takes a descriptor that is open for writing is left out: its opening was asked about.
_KINDS = {
    "open": Kind(2, None, Action.WRITE, _PATH, True, flags=1),
    "openat": Kind(257, 56, Action.WRITE, _AT, True, flags=2),
    "creat": Kind(85, None, Action.WRITE, _PATH, True),
    "truncate": Kind(76, 45, Action.WRITE, _PATH, True),
    "mkdir": Kind(83, None, Action.CREATE, _PATH),
    "mkdirat": Kind(258, 34, Action.CREATE, _AT),
    "mknod": Kind(133, None, Action.CREATE, _PATH),
    "mknodat": Kind(259, 33, Action.CREATE, _AT),
    "symlink": Kind(88, None, Action.CREATE, (Name(None, 1),)),
    "symlinkat": Kind(266, 36, Action.CREATE, (Name(1, 2),)),
    "link": Kind(86, None, Action.LINK, _TWO_PATHS),
    "linkat": Kind(265, 37, Action.LINK, _TWO_AT),
    "rename": Kind(82, None, Action.RENAME, _TWO_PATHS),
    "renameat": Kind(264, 38, Action.RENAME, _TWO_AT),
    "renameat2": Kind(316, 276, Action.RENAME, _TWO_AT),
    "unlink": Kind(87, None, Action.REMOVE, _PATH),
    "unlinkat": Kind(263, 35, Action.REMOVE, _AT),
    "rmdir": Kind(84, None, Action.REMOVE, _PATH),
    "chmod": Kind(90, None, Action.ALTER, _PATH, True),
    "fchmod": Kind(91, 52, Action.ALTER, _OPEN_FILE),
    "fchmodat": Kind(268, 53, Action.ALTER, _AT, True),
    "chown": Kind(92, None, Action.ALTER, _PATH, True),
    "fchown": Kind(93, 55, Action.ALTER, _OPEN_FILE),
    "lchown": Kind(94, None, Action.ALTER, _PATH),
    "fchownat": Kind(260, 54, Action.ALTER, _AT, True, flags=4),
    "utime": Kind(132, None, Action.ALTER, _PATH, True),
    "utimes": Kind(235, None, Action.ALTER, _PATH, True),
    "futimesat": Kind(261, None, Action.ALTER, _AT, True),
    "utimensat": Kind(280, 88, Action.ALTER, _AT, True, flags=3),
    "setxattr": Kind(188, 5, Action.ALTER, _PATH, True),
    "lsetxattr": Kind(189, 6, Action.ALTER, _PATH),
    "fsetxattr": Kind(190, 7, Action.ALTER, _OPEN_FILE),
    "removexattr": Kind(197, 14, Action.ALTER, _PATH, True),
    "lremovexattr": Kind(198, 15, Action.ALTER, _PATH),
    "fremovexattr": Kind(199, 16, Action.ALTER, _OPEN_FILE),
    "chdir": Kind(80, 49, Action.ENTER, _PATH, True),
    "bind": Kind(49, 200, Action.BIND),
    "listen": Kind(50, 201, Action.BIND),
    "connect": Kind(42, 203, Action.CONNECT),
    "sendto": Kind(44, 206, Action.SEND),
    "sendmsg": Kind(46, 211, Action.SEND),
    "sendmmsg": Kind(307, 269, Action.SEND),
}
# Newer ways to do the same. Programs fall back on the ones above if told that these are missing.
_UNAVAILABLE = {
    "io_uring_setup": 425,
    "openat2": 437,
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
}
# The kernel's code for each architecture, and its number of seccomp(2).
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

# Instructions of a filter, and its verdicts.
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, ASK, FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_NEW_LISTENER, _IGNORES_SIGNALS, _NO_NEW_PRIVILEGES = 8, 32, 38
_FIRST_THAT_LETS_CALLS_GO_AHEAD = 5, 5  # release of Linux
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _GO_AHEAD = 0xC0502100, 0xC0182101, 0x40182103, 1
_REQUEST = struct.Struct("=QIIiIQ6Q")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FROM_CURRENT_FOLDER, _AT_SYMLINK_NOFOLLOW, _LONGEST_PATH = -100, 0x100, 4096

Instruction = tuple[int, int, int, int]  # its code, how far it jumps if true and if false, a value


class Call:
    """One that waits for its answer."""

    def __init__(self, request: bytes, kinds: Mapping[int, str]) -> None:
        self.number, self.thread, _, system_call, _, _, *arguments = _REQUEST.unpack(request)
        self.name, self.arguments = kinds[system_call], cast(list[int], arguments)
        self._kind = kind = _KINDS[self.name]
        self.action = kind.action
        self.flags = os.O_TRUNC if self.name == "creat" else 0
        if kind.action is Action.WRITE and kind.flags is not None:
            self.flags = arguments[kind.flags]
            self.action = Action.WRITE if self.flags & _WRITING else Action.READ

    @functools.cached_property
    def paths(self) -> tuple[Path, ...]:
        """Absolute, with links resolved as the call would."""
        return tuple(_resolve(self, self._kind, name) for name in self._kind.names)

    @property
    def link(self) -> Path:
        """The first path, with a link at its end left as it is."""
        return _resolve(self, self._kind._replace(follows_links=False), self._kind.names[0])

    def read(self, address: int, count: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), count, address)

    def write(self, address: int, content: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), content, address)


class Answer(Enum):
    """A judge gives one of these or a file to open instead, or raises the call's error."""

    GO_AHEAD = auto()
    PRETEND = auto()  # that the call has succeeded


Judge = Callable[[Call], Answer | Path]


def install_filter(program: Iterable[Instruction], flags: int = 0) -> int:
    """For this thread, and for all that it starts from now on."""
    if platform.machine() not in _MACHINES:
        raise OSError(errno.ENOSYS, f"the system calls of {platform.machine()} are not known")
    code = b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
    buffer = ctypes.create_string_buffer(code)
    header = struct.pack("@HP", len(code) // 8, ctypes.addressof(buffer))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    result: int = libc.syscall(_MACHINES[platform.machine()][1], 1, flags, header)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def why_no_listener(release: str = platform.release()) -> str | None:
    """Before Linux 5.5 one can be made, but cannot let a call go ahead."""
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _FIRST_THAT_LETS_CALLS_GO_AHEAD:
        return f"this kernel is Linux {release}, or says so as gVisor does, and that takes 5.5"
    return None


class Listener:
    """The thread that makes it is asked about too, so another, older one has to answer."""

    def __init__(self, actions: Collection[Action]) -> None:
        """Raises OSError if the kernel cannot."""
        if reason := why_no_listener():
            raise OSError(errno.ENOSYS, reason)
        self._actions = actions
        numbers = {
            getattr(kind, platform.machine(), None): name
            for name, kind in _KINDS.items()
            if kind.action in actions
        }
        self._kinds = {number: name for number, name in numbers.items() if number is not None}
        try:
            self.descriptor = install_filter(self._program(), _NEW_LISTENER | _IGNORES_SIGNALS)
        except OSError:  # before Linux 5.19
            self.descriptor = install_filter(self._program(), _NEW_LISTENER)

    def close(self) -> None:
        os.close(self.descriptor)

    def has_a_call(self, within: float) -> bool:
        poll = select.poll()
        poll.register(self.descriptor, select.POLLIN)
        return bool(poll.poll(1000 * within))

    def answer_one(self, judge: Judge) -> None:
        """Waits for the next call. One that cannot be judged fails."""
        request = bytearray(_REQUEST.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, request)
        except (FileNotFoundError, InterruptedError):  # the caller was killed meanwhile
            return
        call = Call(bytes(request), self._kinds)
        try:
            answer = judge(call)
            value = self._give(call, answer) if isinstance(answer, Path) else 0
            reply = call.number, value, 0, _GO_AHEAD if answer is Answer.GO_AHEAD else 0
        except (OSError, OverflowError, ValueError, struct.error) as error:
            reply = call.number, 0, -(getattr(error, "errno", None) or errno.EFAULT), 0
        with suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, _SEND, struct.pack("=QqiI", *reply))

    def _give(self, call: Call, file: Path) -> int:
        """Opens it as the call would have opened its own. Returns its descriptor over there."""
        flags = call.flags | (os.O_WRONLY if call.name == "creat" else 0)
        own = os.open(file, flags & ~(os.O_EXCL | os.O_NOFOLLOW))
        try:
            order = struct.pack("=QIIII", call.number, 0, own, 0, flags & os.O_CLOEXEC)
            return fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, bytearray(order))
        except OSError:  # before Linux 5.9
            raise OSError(errno.EPERM, "") from None
        finally:
            os.close(own)

    def _program(self) -> Iterable[Instruction]:
        # A filter reads the call's number at 0, its architecture at 4, and its arguments from 16.
        yield LOAD, 0, 0, 4
        yield IF_EQUAL, 1, 0, _MACHINES[platform.machine()][0]
        yield RETURN, 0, 0, FAIL | errno.ENOSYS  # a 32-bit program, which has other numbers
        yield LOAD, 0, 0, 0
        for number in _UNAVAILABLE.values():
            yield from ((IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | errno.ENOSYS))
        for number, name in self._kinds.items():
            kind = _KINDS[name]
            if name == "sendto":  # only with an address, whose length is its last argument
                yield from ((IF_EQUAL, 0, 4, number), (LOAD, 0, 0, 16 + 8 * 5))
                yield from ((IF_EQUAL, 1, 0, 0), (RETURN, 0, 0, ASK), (RETURN, 0, 0, ALLOW))
            elif kind.action is Action.WRITE and kind.flags and Action.READ not in self._actions:
                yield from ((IF_EQUAL, 0, 4, number), (LOAD, 0, 0, 16 + 8 * kind.flags))
                yield from ((IF_ANY_BIT, 0, 1, _WRITING), (RETURN, 0, 0, ASK))
                yield RETURN, 0, 0, ALLOW
            else:
                yield from ((IF_EQUAL, 0, 1, number), (RETURN, 0, 0, ASK))
        yield RETURN, 0, 0, ALLOW


def _resolve(call: Call, kind: Kind, name: Name) -> Path:
    process, arguments, path = f"/proc/{call.thread}", call.arguments, ""
    if name.path is not None and arguments[name.path]:
        path = os.fsdecode(call.read(arguments[name.path], _LONGEST_PATH).partition(b"\0")[0])
    if path in ("/dev/stdout", "/dev/stderr"):  # the user has chosen where these lead
        return Path("/dev/null")
    for own in ("/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/"):
        if path.startswith(own):
            path = f"{process}/fd/{path.removeprefix(own)}"
    descriptor = _FROM_CURRENT_FOLDER
    if name.descriptor is not None:
        descriptor = ctypes.c_int(arguments[name.descriptor]).value
    start = f"{process}/cwd" if descriptor == _FROM_CURRENT_FOLDER else f"{process}/fd/{descriptor}"
    follows = kind.follows_links
    if kind.action is Action.ALTER and kind.flags is not None:
        follows = not arguments[kind.flags] & _AT_SYMLINK_NOFOLLOW
    whole = Path(start, path)
    if follows or not path or whole.name == "..":
        return Path(os.path.realpath(whole))
    return Path(os.path.realpath(whole.parent), whole.name)
