"""Takes a job's connections in the place of their servers, and passes on only requests that read.

Not a byte of any other request, or of another protocol than HTTP, reaches a server.
"""

import functools
import hashlib
import http.client
import json
import re
import secrets
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from memkit.integrations import Reply, Request, libraries
from memkit.records.command import parse_host
from memkit.records.measurement import RefusedRequest
from memkit.sandbox.certificates import Certificates, name_asked_for
from memkit.sandbox.policy import Downloaded, Policy

_SECONDS_TO_SPEAK = 2  # a client that waits for the server to begin is no client of HTTP
_SECONDS_TO_CONNECT = 30
_TLS_HANDSHAKE, _BLOCK, _LARGEST_BODY = b"\x16", 2**20, 2**24
_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r?\n")
_OF_ONE_CONNECTION = {"connection", "keep-alive", "proxy-connection", "transfer-encoding", "expect"}
_MOST_NOTED = 1000


class Destination(NamedTuple):
    host: str  # an IP address, a socket's path, or "@" and a socket's abstract name
    port: int | None = None

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Proxy:
    """Use it only on threads that the kernel does not ask about."""

    def __init__(self, policy: Policy, certificates: Certificates) -> None:
        self.policy, self.certificates = policy, certificates
        self.services = [
            library.service(policy.folder) for library in libraries() if library.service
        ]
        self._listeners: dict[tuple[Destination, int], socket.socket] = {}
        self._addresses: set[Destination] = set()
        self._noted = 0

    def address_for(self, to: Destination, address: bytes) -> bytes:
        """A `struct sockaddr` of the same size. It leads to `to` for good: clients keep it."""
        if (to, len(address)) not in self._listeners:
            self._listeners[to, len(address)] = self._listen(to, len(address))
        own = self._listeners[to, len(address)].getsockname()
        if to.port is None:
            return address[:2] + bytes(own)
        loopback, port = socket.inet_aton(own[0]), int(own[1]).to_bytes(2)
        if int.from_bytes(address[:2], sys.byteorder) == socket.AF_INET:
            return address[:2] + port + loopback
        return address[:2] + port + bytes(14) + b"\xff\xff" + loopback

    def is_its_own(self, to: Destination) -> bool:
        return to in self._addresses

    def note(self, refused: RefusedRequest) -> None:
        self._noted += 1
        if self._noted <= _MOST_NOTED:
            self.policy.note(refused)

    def _listen(self, to: Destination, length: int) -> socket.socket:
        if to.port is None:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(b"\0" + (name := secrets.token_hex(length)[: length - 3]).encode())
            listener.listen()
            self._addresses.add(Destination(f"@{name}"))
        else:
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            self._addresses.add(Destination(*listener.getsockname()))

        def accept() -> None:
            while True:
                _in_background(_Connection(self, listener.accept()[0], to).serve)

        _in_background(accept)
        return listener


class _Connection:
    """It takes one request. Its server is connected to only when there is something to pass on."""

    def __init__(self, proxy: Proxy, client: socket.socket, to: Destination) -> None:
        self._proxy, self._client, self._to = proxy, client, to
        self._name = to  # the host that the client means, once it has said so
        self._server: socket.socket | None = None
        self._open = ExitStack()

    def serve(self) -> None:
        with self._open, suppress(OSError, ValueError, http.client.HTTPException):
            self._open.enter_context(self._client)
            self._serve_from_the_start()

    def _serve_from_the_start(self) -> None:
        self._client.settimeout(_SECONDS_TO_SPEAK)
        try:
            start = self._client.recv(_BLOCK, socket.MSG_PEEK)
        except TimeoutError:
            return self._note("a connection that waited for its server")
        self._client.settimeout(None)
        if not start:  # it only wanted to know whether anybody is there
            return
        if self._to.port is None or not (start[:1] == _TLS_HANDSHAKE or start[:3].isupper()):
            return self._note("a message that is not HTTP")
        if start[:1] == _TLS_HANDSHAKE:
            size = 5 + int.from_bytes(start[3:5])
            hello = self._client.recv(size, socket.MSG_PEEK | socket.MSG_WAITALL)
            self._name = self._name._replace(host=name_asked_for(hello) or self._name.host)
            if self._proxy.policy.allows(*self._name):
                return self._join()
            self._start_tls()
        self._serve_request()

    def _start_tls(self) -> None:
        """The server's comes first, so that a client learns of a failure when it expects to."""
        certificates, host = self._proxy.certificates, self._name.host
        try:
            server = certificates.towards_servers.wrap_socket(self._connect(), server_hostname=host)
        except ssl.SSLCertVerificationError as error:
            self._note(f"HTTPS, since its certificate failed the check ({error.verify_message})")
            raise
        self._server = self._open.enter_context(server)
        try:
            client = certificates.as_server(host).wrap_socket(self._client, server_side=True)
        except ssl.SSLError:
            self._note("HTTPS from a client that trusts only authorities of its own")
            raise
        self._client = self._open.enter_context(client)

    def _serve_request(self) -> None:
        stream = self._open.enter_context(self._client.makefile("rb", buffering=0))
        self._client.settimeout(None if self._server else _SECONDS_TO_SPEAK)
        try:
            line = _REQUEST_LINE.fullmatch(first := stream.readline(_BLOCK))
        except TimeoutError:
            line, first = None, b"?"
        self._client.settimeout(None)
        if line is None:
            return self._note("a message that is not HTTP") if first else None
        headers = http.client.parse_headers(stream)  # type: ignore[arg-type]
        method, target = line[1].decode(), line[2].decode("latin-1")
        is_tls = isinstance(self._client, ssl.SSLSocket)
        if not is_tls and (named := target if method == "CONNECT" else headers["Host"]):
            host, port = parse_host(named)
            self._name = Destination(host, port or 80)
        if method == "CONNECT" and not is_tls:  # the job has a proxy of its own
            return self._tunnel(first + _lines(headers.items()))
        if self._proxy.policy.allows(*self._name):
            return self._join(first + _lines(headers.items()))

        def read_body() -> bytes:
            if headers["Expect"]:
                self._client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = b""
            while len(body) < min(size, _LARGEST_BODY) and (more := stream.read(size - len(body))):
                body += more
            return body

        size = int(headers["Content-Length"] or 0)
        request = Request(
            method,
            target,
            f"{'https' if is_tls else 'http'}://{headers['Host']}",
            functools.cache(read_body),
        )
        reply = next(filter(None, (service(request) for service in self._proxy.services)), None)
        has_body = size or headers["Transfer-Encoding"]
        only_reads = method in ("GET", "HEAD") and not (has_body or headers["Upgrade"])
        if reply is None and only_reads:
            return self._pass_on(request, headers, b"", None)
        if reply is not None and reply.is_for_a_read:
            return self._pass_on(request, headers, request.body(), reply if reply.status else None)
        self._note(f"{method} {request.path}")
        fix = f"memkit sent nothing; to send it for real, pass --allow-network {self._name}"
        self._reply(method, reply or Reply({"error": fix}, status=403))

    def _pass_on(
        self,
        request: Request,
        headers: http.client.HTTPMessage,
        body: bytes,
        if_missing: Reply | None,
    ) -> None:
        # As it is on the disk afterwards, so that its checksum will be found there.
        ours = {"Connection": "close", "Accept-Encoding": "identity"}
        sent = [
            pair
            for pair in headers.items()
            if pair[0].lower() not in (*_OF_ONE_CONNECTION, "accept-encoding")
        ]
        start = f"{request.method} {request.target} HTTP/1.1\r\n".encode("latin-1")
        self._connect().sendall(start + _lines([*sent, *ours.items()]) + body)
        response = http.client.HTTPResponse(self._connect(), method=request.method)
        self._open.callback(response.close)
        response.begin()
        if if_missing and response.status in (401, 404):
            return self._reply(request.method, if_missing)
        is_chunked = response.chunked and request.method != "HEAD"
        kept = [pair for pair in response.getheaders() if pair[0].lower() not in _OF_ONE_CONNECTION]
        kept += [("Connection", "close"), *[("Transfer-Encoding", "chunked")] * is_chunked]
        self._client.sendall(
            f"HTTP/1.1 {response.status} {response.reason}\r\n".encode("latin-1") + _lines(kept)
        )
        checksum = hashlib.sha256()
        while block := response.read1(_BLOCK):
            checksum.update(block)
            if response.length == 0 and response.status == 200:  # before the job can end
                self._proxy.policy.note(Downloaded(checksum.hexdigest()))
            self._client.sendall(b"%x\r\n%b\r\n" % (len(block), block) if is_chunked else block)
        if response.length is None and response.status == 200:
            self._proxy.policy.note(Downloaded(checksum.hexdigest()))
        self._client.sendall(b"0\r\n\r\n" if is_chunked else b"")

    def _reply(self, method: str, reply: Reply) -> None:
        body = json.dumps(reply.content).encode()
        headers = {**reply.headers, "Content-Type": "application/json", "Connection": "close"}
        start = f"HTTP/1.1 {reply.status} {http.client.responses[reply.status]}\r\n".encode()
        start += _lines([*headers.items(), ("Content-Length", str(len(body)))])
        self._client.sendall(start if method == "HEAD" else start + body)
        while self._client.recv(_BLOCK):  # or it would get a reset while it sends, and try again
            pass

    def _tunnel(self, request: bytes) -> None:
        self._connect().sendall(request)
        with self._connect().makefile("rb", buffering=0) as stream:
            answer = stream.readline(_BLOCK)
            self._client.sendall(answer + _lines(http.client.parse_headers(stream).items()))  # type: ignore[arg-type]
        if answer.split()[1:2] == [b"200"]:
            self._join() if self._proxy.policy.allows(*self._name) else self._serve_from_the_start()

    def _join(self, start: bytes = b"") -> None:
        """From here on the two talk as if there were no proxy."""

        def copy(source: socket.socket, target: socket.socket) -> None:
            with suppress(OSError):
                while block := source.recv(_BLOCK):
                    target.sendall(block)
                target.shutdown(socket.SHUT_WR)

        (server := self._connect()).sendall(start)
        _in_background(lambda: copy(self._client, server))
        copy(server, self._client)

    def _connect(self) -> socket.socket:
        if self._server is None:
            server = socket.create_connection(
                (self._to.host, self._to.port or 0), _SECONDS_TO_CONNECT
            )
            self._server = self._open.enter_context(server)
            server.settimeout(None)
        return self._server

    def _note(self, what: str) -> None:
        self._proxy.note(RefusedRequest(str(self._name), what))


def _lines(headers: Iterable[tuple[str, str]]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers).encode("latin-1") + b"\r\n"


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="memkit-proxy", daemon=True).start()
