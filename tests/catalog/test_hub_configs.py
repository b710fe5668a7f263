import http.server
import threading

import pytest

from memkit.catalog.hub_configs import read_config

ANSWERS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound")}
ASK = """
from memkit.cli import main
for name in ("gated", "missing"):
    assert main(["predict", f"someone/{name}", "--seq-len=8"]) == 2
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS.get(self.path.split("/")[2], (404, "EntryNotFound"))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_gated_and_a_missing_model_each_get_their_own_advice(python, tmp_path):
    pytest.importorskip("huggingface_hub")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        errors = python("-c", ASK, HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1", **hub).stderr
        server.shutdown()
    assert "someone/gated: it is gated; accept its terms" in errors
    assert "someone/missing: no folder or model has this name" in errors


@pytest.mark.parametrize("source", ["./nowhere", "nowhere/config.json", "/no/such/folder"])
def test_a_path_that_does_not_exist_is_not_looked_for_on_the_hub(source):
    with pytest.raises(ValueError, match="no such file or folder"):
        read_config(source)
