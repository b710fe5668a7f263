"""`memkit run`, as its users run it."""

import pickle

import pytest

import memkit
from memkit.cli import main

MIB, GIB = 2**20, 2**30


RESETTING = """
import os, sys
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
import torch
torch.empty(30 * 2**20, dtype=torch.uint8, device="cuda")
before = torch.cuda.max_memory_allocated()
torch.cuda.reset_peak_memory_stats()
print(__name__, sys.argv[1:], input(), before, torch.cuda.max_memory_allocated())
"""


@pytest.mark.slow
def test_the_script_runs_as_under_python_and_its_resets_hide_nothing(null, run):
    done, result = run(
        RESETTING, "--gpu", "t4", target=["train.py", "--steps", "-m"], stdin="typed"
    )
    assert (done.returncode, done.stdout) == (0, f"__main__ ['--steps', '-m'] typed {30 * MIB} 0\n")
    assert (result["peak_allocated"], result["peak_reserved"]) == (30 * MIB, 40 * MIB)
    assert "expandable" in result["environment"]["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    assert "peak allocated 30.00 MiB" in " ".join(done.stderr.split()) and "headroom" in done.stderr


ENDLESS = """
import itertools, sys, torch
pair = [torch.nn.Linear(8, 8, device=sys.argv[1]) for _ in range(2)]
optimizers = [torch.optim.SGD(model.parameters()) for model in pair]
try:
    for step in itertools.count(1):
        print(step)
        for model, optimizer in zip(pair, optimizers):
            model(model.weight).sum().backward()
            optimizer.step()
finally:
    print("saving")
"""


@pytest.mark.slow
def test_steps_ends_a_module_when_all_its_optimizers_have_stepped(backend, run):
    device = "cuda" if backend == "null" else "cpu"
    done, result = run(ENDLESS, "--backend", backend, "--steps=3", target=["-m", "train", device])
    assert (done.returncode, done.stdout.split()) == (0, ["1", "2", "3"])
    assert result["steady_peak_allocated"] and all(result["phase_peaks"].values())


@pytest.mark.slow
def test_an_oom_says_what_was_asked_for_and_what_the_run_would_need(null, run):
    script = "import torch; print('once'); [torch.empty(10 << 28, device=0) for _ in 'abc']"
    done, result = run(script, "--gpu=t4")
    assert (done.returncode, done.stdout) == (1, "once\n")
    assert (result["status"], result["peak_allocated"], result["needed_allocated"]) == (
        "oom",
        None,
        30 * GIB,
    )
    assert "Tried to allocate 10.00 GiB" in done.stderr and "it needs 30.00 GiB" in done.stderr


FORKING = """
import subprocess, sys, torch
child = "import ctypes as c; c.CDLL(None).cudaMalloc(c.byref(c.c_void_p()), 1)"
sys.exit(2 + subprocess.call([sys.executable, "-c", child]))
"""


@pytest.mark.slow
def test_a_process_without_torch_that_uses_the_gpu_leaves_no_figure(null, run):
    done, result = run(FORKING, "--gpu=t4")
    assert (done.returncode, result["status"], result["peak_allocated"]) == (1, "error", None)
    assert "used the GPU, but memkit could not join it" in done.stderr


def test_a_script_that_never_uses_the_gpu_has_no_peak_of_zero(null, run):
    done, result = run("print('hello')", "--gpu=t4")
    assert (done.returncode, result["status"], result["peak_allocated"]) == (1, "unsupported", None)


RANKS = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(sys.argv[1])
mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
dist.all_reduce(count := torch.ones(1, device="cuda"))
ways = [torch.nn.parallel.DistributedDataParallel, fully_shard]
ways += [lambda layer: parallelize_module(layer, mesh, ColwiseParallel())]
sizes = []
for spread in ways[: int(sys.argv[2])]:
    model = spread(torch.nn.Linear(1024, 1024, bias=False, device="cuda"))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(torch.randn(4, 1024, device="cuda")).sum().backward()
        optimizer.step()
    sizes.append(__import__("memkit").memory_report(model, optimizer).parameter_bytes)
print(dist.get_backend(), count.item(), torch.cuda.device_count(), *sizes)
"""


@pytest.mark.slow
def test_a_script_for_torchrun_plays_one_rank_of_many(null, run):
    done, result = run(RANKS, "--gpu=h100", "--world-size=16", target=["train.py", "nccl", "3"])
    assert done.stdout.split() == ["nccl", "16.0", "8", *map(str, [4 * MIB, MIB // 4, MIB // 4])]
    assert result["environment"]["world_size"] == 16 and "NCCL's own buffers" in done.stderr
    card = result["environment"]
    room = card["gpu_memory"] - card["context_allowance"] - result["peak_reserved"]
    most, least = (memkit.format_bytes(room - size) for size in card["nccl_allowance"])
    assert f"headroom {least} to {most} of" in " ".join(done.stderr.split())


UNEVEN = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.empty((1 + dist.get_rank()) * 2**20, dtype=torch.uint8, device="cuda")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_on_the_cuda_backend_real_ranks_run_under_torchrun(pretend_cuda, run):
    done, result = run(UNEVEN, "--backend=cuda", "--world-size=2", **pretend_cuda)
    assert (done.returncode, result["rank_peaks"], result["peak_allocated"]) == (
        0,
        [MIB, 2 * MIB],
        2 * MIB,
    )
    assert "each rank" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ([], "name a script"),
        (["trian.py"], "there is no script or program trian.py"),
        (["python train.py"], "one by one"),
        (["--allow-writes=train.py", "train.py"], "takes a folder"),
        (["--ranks=first", "train.py"], "as in 0,7"),
        (["--steps=0", "train.py"], "steps must be at least 1"),
        (["--gpu=rtx9090", "train.py"], "rtx4090"),
        (["--json=train.py", "train.py"], "would be lost"),
    ],
)
def test_bad_input_gets_one_line_before_anything_runs(
    tmp_path, monkeypatch, capsys, arguments, hint
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("raise SystemExit(7)")
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert hint in line


WAITING = """
import torch
def converge():
    while torch.randn(8, device="cuda").norm().item() > 0.1:
        pass
converge()
"""


@pytest.mark.slow
def test_a_timeout_names_the_line_that_waits(null, run):
    done, result = run(WAITING, "--gpu=t4", "--timeout=12")
    assert (done.returncode, result["status"], result["peak_allocated"]) == (124, "timeout", None)
    assert result["message"].startswith("no result after 12 s; the likely cause is a loop")
    assert "train.py:4" in result["message"].splitlines()[0] and "in converge" in result["message"]


@pytest.mark.slow
def test_a_script_that_is_stuck_before_it_imports_torch_times_out_too(null, run):
    done, result = run("import time; time.sleep(600)", "--gpu=t4", "--timeout=0.1")
    assert (done.returncode, result["status"]) == (124, "timeout")
    assert result["message"] == "no result after 0.1 s; raise --timeout, or set --steps"


@pytest.mark.slow
def test_the_snapshot_holds_the_step_with_the_peak(null, run, tmp_path):
    script = f"import torch\ntorch.empty({3 * MIB}, dtype=torch.uint8, device='cuda')"
    run(script, "--gpu=t4", "--snapshot=peak.pickle")
    trace = pickle.loads((tmp_path / "peak.pickle").read_bytes())["device_traces"][0]
    (event,) = [event for event in trace if event["action"] == "alloc"]
    frame = event["frames"][0]
    assert (event["size"], frame["filename"], frame["line"]) == (3 * MIB, f"{tmp_path}/train.py", 2)
