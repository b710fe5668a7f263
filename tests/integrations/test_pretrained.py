"""A command needs no weights, and no RAM for them."""

import hashlib
import http.server
import json
import threading

import pytest

from memkit.integrations.transformers import saved_dtype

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
before, adapter = psutil.Process().memory_info().rss, torch.nn.Linear(8, 8192, bias=False)
weights = [torch.nn.Linear(8192, 8192).weight.detach() for _ in range(4)]
merged = [w + adapter.weight.detach() @ torch.zeros(8, 8192) for w in weights[:2]]
codes = [(w / (w.abs().amax(1, keepdim=True) / 448)).round().char() for w in weights[2:]]
grown += psutil.Process().memory_info().rss - before
assert (torch.zeros(2**20) + 1).sum() == 2**20 and (torch.zeros(2**20) / 0).isnan().all()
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
        *_, revision, name = self.path.partition("?")[0].split("/")
        is_other = revision in ("other", "1" * 40)
        file = self.server.folder / ("other" * is_other) / name
        if name.startswith("busy") and (count := self.server.asked.get(name, 0)) < 4:
            self.server.asked[name] = count + 1
            if count == int(name[4]):  # the request that finds the quota used up
                self.send_response(429)
                self.end_headers()
                return b""
        if "/tree/" in self.path:
            files = [
                {"type": "file", "path": f.name, "size": 1, "oid": "0"} for f in self.server.listed
            ]
            self.send_response(200)
            self.end_headers()
            return json.dumps(files).encode()
        content = file.read_bytes() if file.is_file() else None
        span = self.headers.get("Range", "").removeprefix("bytes=")
        self.send_response(404 if content is None else 206 if span else 200)
        self.send_header("X-Repo-Commit", ("1" if is_other else "0") * 40)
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
        server.asked, server.listed = {}, list(server.folder.iterdir())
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


DOWNLOADING = """
import json, pathlib, psutil, torch
from huggingface_hub import hf_hub_download
from memkit.integrations import weight_files
from safetensors.torch import load_file

def fetch(name, **options):
    return load_file(hf_hub_download("me/model", f"{name}.safetensors", **options))

print([len(fetch("plain", revision=each)["weight"]) for each in ("main", "other")])
print(int(fetch("data")["lengths"].max()), [int(fetch(f"busy{n}")["state"]) for n in (0, 1)])
print(len(fetch("plain", local_dir="mine")["weight"]), len(load_file("got/model.safetensors")))
with open("got/model.safetensors", "rb") as file:  # as a trainer with a reader of its own does
    print("lm_head.weight" in json.loads(file.read(int.from_bytes(file.read(8), "little"))))
rows = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 2**30
huge = {f"layers.{n}.weight": torch.empty(2**14, 2**14, device="meta") for n in range(rows)}
weight_files.write_stand_in(pathlib.Path("huge.safetensors"), weight_files.outline_for(huge))
print(len(load_file("huge.safetensors")) == rows, torch.ones(1).cuda().item())
"""


def test_each_way_to_fetch_a_file_gives_true_shapes_and_true_data(run, python, hub, tmp_path):
    import torch
    from safetensors.torch import save_file

    (hub.folder / "other").mkdir()
    save_file({"weight": torch.ones(512, 512)}, hub.folder / "plain.safetensors")
    save_file({"weight": torch.ones(1024, 512)}, hub.folder / "other/plain.safetensors")
    save_file({"lengths": torch.full((20_000,), 4096)}, hub.folder / "data.safetensors")
    for name in ("busy0", "busy1"):
        tensors = {"weight": torch.ones(512, 512), "state": torch.tensor(7)}
        save_file(tensors, hub.folder / f"{name}.safetensors")
    (tmp_path / "got").mkdir()
    (tmp_path / "got/config.json").write_text("mine")
    python("-m", "memkit", "stand-ins", "me/model", "--to=got", **hub.variables)
    assert (tmp_path / "got/config.json").read_text() == "mine"
    done, _ = run(DOWNLOADING, "--gpu=l4", **hub.variables)
    assert done.stdout == "[512, 1024]\n4096 [7, 7]\n512 12\nTrue\nTrue 1.0\n", done.stderr
    assert hub.sent < MIB and not (tmp_path / "mine").exists()


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"torch_dtype": "float16", "text_config": {"dtype": "bfloat16"}}, "float16"),
        ({"vision_config": {"dtype": "float32"}, "text_config": {"dtype": "bfloat16"}}, "bfloat16"),
        ({"dtype": None, "thinker_config": {"text_config": {"dtype": "bfloat16"}}}, "bfloat16"),
        ({"quantization_config": {"dtype": "int8"}}, "float32"),
    ],
)
def test_a_configs_dtype_may_be_that_of_its_parts(config, dtype):
    assert saved_dtype(config) == dtype


SPILLING = """
import psutil, transformers
roomy = psutil.virtual_memory()._replace(available=2**40)
psutil.virtual_memory = lambda: roomy  # else what this host has no room for goes to its disk
transformers.LlamaConfig(dtype="float32").save_pretrained("model")
transformers.AutoModelForCausalLM.from_pretrained("model", device_map="auto")
"""


def test_a_spill_to_the_cpu_does_not_fit(run):
    pytest.importorskip("accelerate")
    done, result = run(SPILLING, "--gpu=t4", USE_HUB_KERNELS="0")
    assert (done.returncode, result["verdict"]) == (1, "does-not-fit")
    assert "does not fit on t4 (14.58 GiB): the loader spilled" in " ".join(done.stderr.split())
    assert 25 * GIB - result["peak_allocated"] < result["peak_host_tensors"]


OFFLOADED = """
import psutil, torch
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
torch.distributed.init_process_group("nccl")
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(8)))
for part in (*model, model):
    fully_shard(part, offload_policy=CPUOffloadPolicy())
optimizer = torch.optim.AdamW(model.to_empty(device="cpu").parameters())
before = psutil.Process().memory_info().rss
for _ in range(2):
    model(torch.ones(1, 8192, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print((psutil.Process().memory_info().rss - before) >> 28)
"""


def test_an_offloaded_optimizer_takes_no_ram_and_its_state_is_counted(run):
    done, result = run(OFFLOADED, "--gpu=l4", "--world-size=4", "--ranks=0")
    assert done.stdout == "0\n", done.stderr
    # The shard's weights, gradients and two moments, and three temporaries of a layer.
    assert result["peak_host_tensors"] // MIB == 4 * 512 + 3 * 64
