"""Lets a job reach its own sockets, and leads every other connection to the proxy.

A call's address is replaced in the caller's memory, so no client needs to know of a proxy.
"""

import errno
import functools
import ipaddress
import os
import re
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from memkit.common.job_folder import JobFolder
from memkit.records.command import parse_host
from memkit.records.measurement import RefusedRequest
from memkit.sandbox.calls import Action, Answer, Call
from memkit.sandbox.policy import Policy
from memkit.sandbox.proxy import Destination, Proxy

# Through these, the C library looks up the names of hosts and users.
_NAME_SERVICES = (
    "/run/nscd/socket",
    "/var/lib/sss/pipes/nss",
    "/run/systemd/resolve",
    "/run/systemd/userdb",
)
_DNS_PORT, _WEB_PORTS = 53, (80, 443)
_MESSAGE = struct.Struct("PI52x")  # of a `struct mmsghdr`: the address, and its length
_LISTENING = "0A"


def open_sockets(policy: Policy) -> list[Path]:
    """The files, and folders of them, that the job may connect to."""
    named = (host for host in policy.hosts if host.startswith("/"))
    return [Path(os.path.realpath(path)) for path in (*_NAME_SERVICES, *named)]


class NetworkGuard:
    def __init__(self, policy: Policy, proxy: Proxy) -> None:
        self._policy, self._proxy = policy, proxy
        self.on_new_file: Callable[[Path], None] = lambda _: None
        self._own_sockets: set[str] = set()  # by their inodes
        self._own_files: set[Path] = set()
        self._open_files = open_sockets(policy)

    def judge(self, call: Call) -> Answer:
        descriptor = f"/proc/{call.thread}/fd/{call.arguments[0] & 0xFFFFFFFF}"
        if call.action is Action.BIND:
            self._own_sockets.add(os.readlink(descriptor).removeprefix("socket:[").rstrip("]"))
        for place, address in _addresses(call):
            (family,) = struct.unpack_from("H", address)
            if family in (socket.AF_UNSPEC, socket.AF_NETLINK):  # nobody, or the kernel
                continue
            to = _destination(call, family, address)
            if call.action is Action.BIND:
                self._note_file(to)
                continue
            is_stream = _is_a_stream(descriptor, family)
            if self._is_open(to, is_stream):
                continue
            if call.action is Action.CONNECT and is_stream:
                call.write(place, self._proxy.address_for(to, address))
                continue
            if call.action is Action.SEND or family == socket.AF_UNIX:
                self._proxy.note(RefusedRequest(str(to), "a datagram"))
            if call.action is Action.SEND:
                raise OSError(errno.EPERM, "")
            # Programs connect in order to learn their own address. Nothing can be sent after this.
            return Answer.PRETEND
        return Answer.GO_AHEAD

    def _note_file(self, bound: Destination) -> None:
        if bound.host.startswith("/") and not os.path.lexists(bound.host):
            self._own_files.add(Path(bound.host))
            self.on_new_file(Path(bound.host))

    def _is_open(self, to: Destination, is_stream: bool) -> bool:
        """Raises what the call would if nobody is there, since the proxy takes any connection."""
        if self._proxy.is_its_own(to) or self._is_allowed(to):
            return True
        if to.host.startswith("/"):
            if not (file := Path(to.host)).exists():
                raise OSError(errno.ENOENT, "")
            return file in self._own_files or any(map(file.is_relative_to, self._open_files))
        if to.port is not None and not _is_local(to.host):
            with socket.socket(to.family, socket.SOCK_DGRAM) as probe:
                probe.connect((to.host, to.port or 1))  # it sends nothing, but needs a route
            return False
        if not (listeners := _listeners(to, is_stream)):
            raise OSError(errno.ECONNREFUSED, "")
        is_a_service = to.port in JobFolder(self._policy.folder).service_ports()
        return listeners <= self._own_sockets and not is_a_service

    def _is_allowed(self, to: Destination) -> bool:
        """Many sites share one address, so on the web's ports the proxy goes by the name."""
        if self._policy.allows(to.host, to.port) or (
            to.port == _DNS_PORT and to.host in _name_servers()
        ):
            return True
        names = (
            name for name, port in map(parse_host, self._policy.hosts) if port in (None, to.port)
        )
        return to.port not in _WEB_PORTS and any(to.host in _addresses_of(name) for name in names)


def _addresses(call: Call) -> Iterator[tuple[int, bytes]]:
    """Each `struct sockaddr` that the call names, and where it is."""
    arguments = call.arguments
    if call.name in ("sendmsg", "sendmmsg"):
        count = min(arguments[2], 1024) if call.name == "sendmmsg" else 1
        headers = (call.read(arguments[1] + index * _MESSAGE.size, 12) for index in range(count))
        places = [struct.unpack("PI", header) for header in headers]
    else:
        first = 4 if call.name == "sendto" else 1
        places = [] if call.name == "listen" else [(arguments[first], arguments[first + 1] & 0xFF)]
    return ((place, call.read(place, length)) for place, length in places if place and length)


def _destination(call: Call, family: int, address: bytes) -> Destination:
    if family == socket.AF_UNIX:
        if address[2:3] in (b"\0", b""):  # an abstract name, which is no file
            return Destination("@" + os.fsdecode(address[3:].replace(b"\0", b"@")))
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        return Destination(os.path.realpath(os.path.join(f"/proc/{call.thread}/cwd", path)))
    if family not in (socket.AF_INET, socket.AF_INET6):
        raise OSError(errno.EAFNOSUPPORT, "")
    host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
    return Destination(
        str(getattr(host, "ipv4_mapped", None) or host), int.from_bytes(address[2:4])
    )


def _is_a_stream(descriptor: str, family: int) -> bool:
    protocol = os.getxattr(descriptor, "system.sockprotoname")
    if family != socket.AF_UNIX:
        return b"TCP" in protocol
    inode = os.readlink(descriptor).removeprefix("socket:[").rstrip("]")
    return any(row[6] == inode and int(row[4], 16) == socket.SOCK_STREAM for row in _table("unix"))


def _is_local(host: str) -> bool:
    with suppress(OSError), socket.socket(Destination(host).family) as probe:
        probe.bind((host, 0))
        return True
    return False


def _listeners(to: Destination, is_stream: bool) -> set[str]:
    """The inodes of the sockets on this machine that would get it."""
    if to.port is None:
        return {row[6] for row in _table("unix") if row[7:] == [to.host] and row[5] == "01"}
    found, protocol = set(), "tcp" if is_stream else "udp"
    for row in (*_table(protocol), *_table(f"{protocol}6")):
        address, port = row[1].split(":")
        if int(port, 16) == to.port and (row[3] == _LISTENING or not is_stream):
            words = (int(address[at : at + 8], 16) for at in range(0, len(address), 8))
            bound = ipaddress.ip_address(
                b"".join(word.to_bytes(4, sys.byteorder) for word in words)
            )
            bound = getattr(bound, "ipv4_mapped", None) or bound
            wanted = ipaddress.ip_address(to.host)
            is_any = bound.is_unspecified and (bound.version == 6 or wanted.version == 4)
            if is_any or bound == wanted or (wanted.is_unspecified and bound.is_loopback):
                found.add(row[9])
    return found


def _table(name: str) -> list[list[str]]:
    with suppress(FileNotFoundError):  # without IPv6
        lines = os.fsdecode(Path("/proc/net", name).read_bytes()).splitlines()[1:]
        return [line.split(None, 7 if name == "unix" else -1) for line in lines]
    return []


@functools.cache
def _name_servers() -> list[str]:
    with suppress(OSError):
        return re.findall(r"(?m)^nameserver\s+([^\s%]+)", Path("/etc/resolv.conf").read_text())
    return []


@functools.cache
def _addresses_of(name: str) -> set[str]:
    with suppress(OSError, UnicodeError):
        return {str(found[4][0]) for found in socket.getaddrinfo(name, None)}
    return set()
