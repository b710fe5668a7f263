"""A command needs no weights, and no RAM for them."""

import hashlib
import http.server
import json
import threading

import pytest

pytestmark = [pytest.mark.usefixtures("null"), pytest.mark.slow]
MIB, GIB = 2**20, 2**30

ON_THE_HOST = """
import os, psutil, shutil, torch
before = psutil.Process().memory_info().rss
model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(16)))
for layer in model:
    torch.nn.init.trunc_normal_(layer.weight, std=0.02, a=0.01, b=0.05)
model.bfloat16()
grown = psutil.Process().memory_info().rss - before
torch.save(model.cuda().state_dict(), "model.pt")
torch.nn.init.trunc_normal_(torch.empty(64, device="cuda"), std=0.02, a=-0.06, b=0.06)
saved = os.stat(shutil.copy("model.pt", "best.pt"))
torch.load("best.pt", mmap=True, map_location="cpu")
data = torch.randn(2**20)
print(grown >> 28, saved.st_size >> 30, saved.st_blocks * 512 >> 28, data.std().round())
"""


def test_a_model_on_the_host_takes_no_ram_or_disk_and_data_stays_real(run):
    done, result = run(ON_THE_HOST, "--gpu=l4")
    assert done.stdout == "0 2 0 tensor(1.)\n", done.stderr
    # All of it in fp32, and one layer's cast.
    assert result["peak_host_tensors"] // MIB == 4 * 1024 + 128


LOADING = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).cuda()
ids = torch.ones(2, 64, dtype=torch.long, device="cuda")
model(ids, labels=ids).loss.backward()
model.push_to_hub("me/model") if sys.argv[2:] else None
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder` as any model's files, and counts the bytes that it sends."""

    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        content = file.read_bytes() if file.is_file() else None
        span = self.headers.get("Range", "").removeprefix("bytes=")
        self.send_response(404 if content is None else 206 if span else 200)
        self.send_header("X-Repo-Commit", "0" * 40)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
            content = b""
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        if span:
            first, last = map(int, span.split("-"))
            content = content[first : last + 1]
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.server.sent += self.wfile.write(self.do_HEAD())

    def do_POST(self):
        self.server.posted.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = f"http://127.0.0.1:{self.server.server_port}/me/model"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"url": address}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 2048}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.sent, server.posted = tmp_path / "served", 0, []
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_HUB_OFFLINE": "0",
            "USE_HUB_KERNELS": "0",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_headers_or_a_config_give_the_peaks_of_real_weights(run, hub, tmp_path):
    def load(*words):
        done, result = run(LOADING, "--gpu=l4", target=words, **hub.variables)
        assert result["status"] == "ok", done.stderr
        is_unread = "unread-weights" in [caveat["kind"] for caveat in result["caveats"]]
        assert is_unread == ("--real-weights" not in words)
        return result["phase_peaks"], result["peak_reserved"], result["peak_host_tensors"] // MIB

    from_headers = load("train.py", "me/model", "and push")
    assert hub.sent < MIB and list(tmp_path.glob("home/**/*.safetensors")) == []
    assert hub.posted == []
    assert load("--real-weights", "train.py", "me/model")[:2] == from_headers[:2]
    assert len(list(tmp_path.glob("home/**/*.safetensors"))) == 1
    (tmp_path / "served/model.safetensors").unlink()
    assert load("train.py", "served") == (*from_headers[:2], 18)


SPILLING = """
import transformers
transformers.LlamaConfig(dtype="float32").save_pretrained("model")
transformers.AutoModelForCausalLM.from_pretrained("model", device_map="auto")
"""


def test_a_spill_to_the_cpu_does_not_fit(run):
    pytest.importorskip("accelerate")
    done, result = run(SPILLING, "--gpu=t4", USE_HUB_KERNELS="0")
    assert (done.returncode, result["verdict"]) == (1, "does-not-fit")
    assert "does not fit on t4 (14.58 GiB): the loader spilled" in " ".join(done.stderr.split())
    assert 25 * GIB - result["peak_allocated"] < result["peak_host_tensors"]
