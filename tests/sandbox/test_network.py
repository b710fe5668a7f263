"""What docs/sandbox.md promises about the network. Each server is a mock on loopback."""

import http.server
import json
import os
import socketserver
import ssl
import sys
import tempfile
import threading
import urllib.request
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

import memkit
from memkit.records.command import parse_host
from tests.sandbox.projects import RUN, contents, finish

CLIENTS = sys.executable, "-P", str(Path(__file__).with_name("clients.py"))
WRITERS = "post", "secure_post", "curl_delete", "database", "daemon", "datagram"
NO_LOOK_UPS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "no_proxy": "*",
}


@pytest.fixture
def mocks(null, tmp_path):
    """`variables` lead clients.py to them, and `writes` has what has arrived."""
    writes = []

    class Web(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_there = self.path.endswith("/file")
            body = b"content" if is_there else b'{"error_code": "RESOURCE_DOES_NOT_EXIST"}'
            self.send_response(200 if is_there or self.command != "GET" else 404)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            writes.append(f"{self.command} {self.path}")
            self.do_GET()

        do_PUT = do_DELETE = do_PATCH = do_POST

        def log_message(self, *_):
            pass

    class Stream(socketserver.BaseRequestHandler):
        def handle(self):
            if message := self.request.recv(100):
                writes.append(message)
                self.request.sendall(b"ok")

    class Datagram(socketserver.BaseRequestHandler):
        def handle(self):
            writes.append(self.request[0])

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(trusted := str(tmp_path / "authority.pem"))
    here, folder = ("127.0.0.1", 0), tempfile.TemporaryDirectory()  # a socket's path must be short
    web, secure = (http.server.ThreadingHTTPServer(here, Web) for _ in range(2))
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    database, datagrams = (
        socketserver.TCPServer(here, Stream),
        socketserver.UDPServer(here, Datagram),
    )
    daemon = socketserver.UnixStreamServer(os.path.join(folder.name, "daemon.sock"), Stream)
    servers = web, secure, database, datagrams, daemon
    for server in servers:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    variables = {
        **NO_LOOK_UPS,
        **dict.fromkeys(
            ("WEB", "WANDB_BASE_URL", "HF_ENDPOINT"), f"http://127.0.0.1:{web.server_port}"
        ),
        **dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE"), trusted),
        "SECURE": f"https://127.0.0.1:{secure.server_port}",
        "DATABASE": str(database.server_address[1]),
        "DATAGRAMS": str(datagrams.server_address[1]),
        "DAEMON": daemon.server_address,
        "WANDB_API_KEY": "0" * 40,
        "WANDB_MODE": "online",
        "HF_TOKEN": "dummy",
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path / "hf"),
        "TORCH_HOME": str(tmp_path / "torch"),
    }
    with folder:
        yield SimpleNamespace(variables=variables, writes=writes)
        for server in servers:
            server.shutdown()
            server.server_close()


def outcomes(project, mocks, before, *names, **variables):
    output, report = finish(project, *before, *CLIENTS, *names, **mocks.variables | variables)
    assert output, report
    return json.loads(output.splitlines()[-1]), report


def test_downloads_and_own_sockets_work_and_no_write_arrives(kernel, project, mocks):
    found, report = outcomes(
        project, mocks, kernel + RUN, "downloads", "own_sockets", "cache", *WRITERS
    )
    assert found == {
        "downloads": ["content"] * 4,
        "own_sockets": "done",
        "cache": "done",
        **dict.fromkeys(WRITERS, "refused"),
    }, report
    assert mocks.writes == []
    assert f"with --allow-network {mocks.variables['WEB'].removeprefix('http://')} its" in report
    assert os.listdir(project.parent / "torch/hub/checkpoints") == ["whole.pt"]


def test_allowed_hosts_get_their_writes_and_no_others(project, mocks):
    known = mocks.variables
    allowed = known["SECURE"], f"127.0.0.1:{known['DATABASE']}", known["DAEMON"]
    options = [f"--allow-network={host}" for host in allowed]
    found, _ = outcomes(project, mocks, RUN + options, *WRITERS)
    assert [name for name in WRITERS if found[name] == "done"] == [
        "secure_post",
        "database",
        "daemon",
    ]
    assert mocks.writes == ["POST /metrics", b"\0insert a row", b"\0insert a row"]


def test_a_servers_certificate_is_still_checked(project, mocks):
    trustme.CA().cert_pem.write_to_path(mocks.variables["SSL_CERT_FILE"])
    found, report = outcomes(project, mocks, RUN, "cache")
    assert found == {"cache": "refused"} and "its certificate failed the check" in report


def test_trackers_and_the_hub_go_on_and_a_store_is_only_read(project, mocks):
    before = contents(project)
    found, report = outcomes(project, mocks, RUN, "s3", "mlflow", "wandb", "hub")
    assert found == {"s3": "refused", "mlflow": "done", "wandb": "done", "hub": "done"}, report
    assert mocks.writes == [] and "PUT /runs/last.pt" in report and contents(project) == before


@pytest.mark.skipif(not find_spec("comet_ml"), reason="`make trainers` installs it")
def test_comet_goes_on(project, mocks):
    server = {"COMET_URL_OVERRIDE": mocks.variables["WEB"], "COMET_API_KEY": "dummy"}
    found, report = outcomes(project, mocks, RUN, "comet", **server)
    assert found == {"comet": "done"} and mocks.writes == [], report


def test_a_function_is_guarded_too(mocks):
    url = mocks.variables["WEB"]

    def workload(device):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"{url}/file").read() == b"content"
        return lambda: opener.open(f"{url}/metrics", b"loss=1")

    result = memkit.measure(workload, gpu="t4")
    assert "403" in result.message and mocks.writes == []
    assert [each.request for each in result.held_back.requests] == ["POST /metrics"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("Example.org", ("example.org", None)),
        ("https://example.org:8443/api", ("example.org", 8443)),
        ("[::1]:5000", ("::1", 5000)),
    ],
)
def test_a_host_is_read_as_people_type_it(typed, expected):
    assert parse_host(typed) == expected


def test_what_is_no_host_is_refused():
    with pytest.raises(ValueError, match="--allow-network takes HOST"):
        memkit.Command(["train.py"], allow_network=["example.org:port"])
