"""When a command gets a stand-in, and what it is told of the card."""

import importlib.util
import shutil
import subprocess

import pytest

from memkit import Command
from memkit.common.extensions import Interest
from memkit.integrations import extensions
from memkit.records.command import EXTENSIONS
from memkit.run.extensions import with_needed_extensions
from memkit.worker.protocol import Job, Result, Script

MIB = 2**20
GLANCES = tuple((name, Interest.GLANCED) for name in EXTENSIONS)


@pytest.mark.parametrize(
    "typed", ["flash_attn, xformers", ["XFormers", "fa2"], "xformers flash-attn==2.8.3"]
)
def test_extensions_are_taken_as_people_type_them(typed):
    assert Command(["a.py"], extensions=typed).extensions == ("flash-attn", "xformers")


def test_an_unknown_extension_is_refused_with_the_known_ones():
    assert sorted(extensions()) == sorted(EXTENSIONS)
    with pytest.raises(ValueError, match="xformers"):
        Command(["a.py"], extensions="apex")


@pytest.mark.parametrize(
    ("message", "given"),
    [
        ("ImportError: FlashAttention2 has been toggled on\n", ("flash-attn",)),
        ("ImportError: FlashAttention3 has been toggled on\n", ("flash-attn-3",)),
        ("ValueError: xformers is not available\n", ("xformers",)),
        ('KeyError: 1\n  File "modeling_flash_attention_utils.py"\n    flash_attn()', ()),
    ],
)
def test_only_an_error_that_names_an_extension_brings_its_stand_in(message, given):
    failed = Result("error", message, extensions=GLANCES)
    job, result = with_needed_extensions(
        Job(Script(Command(["a.py"])), None), failed, lambda _: Result("ok")
    )
    assert (job.command.extensions, result.status) == (given, "ok" if given else "error")


def test_a_stand_in_that_changes_nothing_is_not_kept():
    failed = Result("error", "ValueError: flash_attn is a bad name\n", extensions=GLANCES)
    job, _ = with_needed_extensions(Job(Script(Command(["a.py"])), None), failed, lambda _: failed)
    assert job.command.extensions == ()


NEEDING = """
import ctypes, importlib.metadata, subprocess, torch
from flash_attn import flash_attn_varlen_func
q = torch.randn(4096, 32, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
starts = torch.tensor([0, 1024, 4096], device="cuda", dtype=torch.int32)
for _ in range(3):
    flash_attn_varlen_func(q, q, q, starts, starts, 3072, 3072).sum().backward()
ask = "nvidia-smi --query-gpu=name,memory.total,memory.free --format=csv,noheader,nounits"
print(importlib.metadata.version("flash-attn"), subprocess.getoutput(ask))
print(*(size >> 20 for size in torch.cuda.mem_get_info()))
"""


def kinds(result):
    return {caveat["kind"]: caveat["message"] for caveat in result["caveats"]}


def test_a_job_that_fails_without_flash_attn_gets_it_and_sees_the_played_card(null, run):
    done, result = run(NEEDING, "--gpu=l4")
    assert (done.returncode, result["observed"]["attention"]) == (0, ["flash-attn 2 (stand-in)"])
    assert "the GPU machine needs" in kinds(result)["stand-in"]
    # Two products forward, and five backward.
    assert result["work"]["flops"] == {"bf16": 7 * 2 * (1024**2 + 3072**2) * 32 * 128}
    first, second = done.stdout.splitlines()
    free, total = second.split()
    assert first == f"2.8.3 NVIDIA L4, {total}, {free}"
    assert importlib.util.find_spec("flash_attn") is None


WANTING_MORE = """
import torch
from flash_attn.ops.activation import swiglu
print("imported", flush=True)
try:
    swiglu(torch.ones(1, device="cuda"))
except Exception:
    print("went on")
"""


def test_a_part_that_a_stand_in_lacks_can_be_imported_and_not_called(null, run):
    done, result = run(WANTING_MORE, "--gpu=l4", "--with=flash-attn")
    assert (done.stdout, result["status"]) == ("imported\n", "unsupported")
    assert "flash_attn.ops.activation.swiglu" in result["message"]


LOOKING = """
import torch
try:
    from xformers.ops import memory_efficient_attention as attend
except ImportError:
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v
q = torch.randn(16, 2048, 64, device="cuda", dtype=torch.float16, requires_grad=True)
attend(q, q, q).sum().backward()
"""


def test_a_job_that_goes_on_without_one_is_told_what_it_would_change(null, run):
    _, result = run(LOOKING, "--gpu=l4")
    assert result["observed"]["attention"] == ["eager (matmul and softmax)"]
    assert result["peak_allocated"] > 3 * 128 * MIB
    assert "pass --with xformers: it then peaks at 32." in kinds(result)["without-extension"]


KERNEL = """__global__ void add(float *x) { x[threadIdx.x] += 1; }
extern "C" int go(float *x) { add<<<1, 32>>>(x); return cudaGetLastError(); }"""
LAUNCHING = """
import ctypes, torch
x = torch.zeros(32, device="cuda")
for name in "whole", "stripped":
    print(ctypes.CDLL(f"./{name}.so").go(ctypes.c_void_p(x.data_ptr())) == 0)
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs the CUDA toolkit")
def test_an_extension_with_its_own_runtime_runs_or_is_refused_by_name(null, run, tmp_path):
    (tmp_path / "k.cu").write_text(KERNEL)
    build = "nvcc -shared -Xcompiler -fPIC k.cu -o whole.so && strip whole.so -o stripped.so"
    if subprocess.run(build, shell=True, cwd=tmp_path).returncode:
        pytest.skip("this toolkit cannot link")
    done, result = run(LAUNCHING, "--gpu=l4")
    assert (done.stdout.split(), result["status"]) == (["True", "False"], "unsupported")
    assert "stripped.so has its own copy of the CUDA runtime" in result["message"]


CONSOLE_SCRIPT = "import sys\nfrom acme import main\nsys.exit(main())\n"
TRAINER = """import torch
def main():
    small = torch.ones(2**20, device="cuda")
    large = torch.ones(2**22, device="cuda")
"""


def test_under_a_console_script_the_lines_are_the_trainers(null, run, tmp_path):
    files = {
        "bin/acme": CONSOLE_SCRIPT,
        "site-packages/acme/__init__.py": TRAINER,
        "site-packages/acme-1.dist-info/METADATA": "Name: acme\nVersion: 1",
        "site-packages/acme-1.dist-info/entry_points.txt": "[console_scripts]\nacme = acme:main",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    words = f"PYTHONPATH={tmp_path}/site-packages", "python", "bin/acme"
    _, result = run("", "--gpu=l4", target=words)
    lines = [(line["file"], line["number"]) for line in result["attribution"]["peak"]["lines"]]
    assert lines == [("acme/__init__.py", 4), ("acme/__init__.py", 3)]
