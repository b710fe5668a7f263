"""Commands that start the training process, or several."""

import os

import pytest

from memkit.backends.selection import select_backend
from memkit.records.command import Command
from memkit.run.launch.command_line import command_line
from tests.conftest import needs_torch

pytestmark = pytest.mark.usefixtures("null")
MIB = 2**20

JOB = """
import os, sys, torch, torch.distributed as dist

def train(rank=None):
    if rank is None:
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size=4)
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    rows = [1 if (node := int(os.environ.get("GROUP_RANK", 0))) else 256]
    dist.broadcast_object_list(rows)
    print(dist.get_rank(), dist.get_world_size(), torch.cuda.device_count(), *rows, flush=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(rows[0] << 2 * node, 512, device="cuda")).sum().backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=4) if sys.argv[1:] else train()
"""


@pytest.mark.slow
def test_every_way_to_start_a_job_runs_its_first_rank_and_gives_one_peak(run, tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "go.sh").write_text(
        "export PYTHONPATH=. LD_LIBRARY_PATH=/nowhere\ntorchrun --nproc-per-node 4 train.py"
    )
    peaks = set()
    for words in (
        "--world-size 4 train.py",
        "go.sh",
        "accelerate launch --multi_gpu --num_processes 4 train.py",
        "python train.py spawn",
    ):
        done, result = run(JOB, "--gpu=l4", target=words.split())
        assert (done.returncode, done.stdout) == (0, "0 4 4 256\n"), done.stderr
        assert result["environment"]["world_size"] == 4
        assert result["observed"]["parallelism"] == ["DDP"]
        peaks.add((result["peak_allocated"], result["peak_reserved"]))
    assert len(peaks) == 1


@pytest.mark.slow
def test_chosen_ranks_of_several_nodes_run_and_the_worst_is_reported(run):
    words = ["torchrun", "--nnodes=2", "--nproc-per-node=2", "train.py"]
    done, result = run(JOB, "--gpu=l4", "--ranks=0,3", "--steps=2", target=words)
    assert sorted(done.stdout.splitlines()) == ["0 4 2 256", "3 4 2 256"]
    first, last = result["rank_peaks"]
    assert first < last == result["peak_allocated"] and "the worst rank (3)" in done.stderr


PIPELINE = """
import torch, torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
dist.init_process_group("nccl")
torch.cuda.set_device(rank := dist.get_rank())
layer = torch.nn.Linear(256, (256, 1024)[rank], bias=False, device="cuda")
stage = PipelineStage(layer, rank, 2, torch.device("cuda", rank))
schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
batch = torch.randn(8, layer.out_features, device="cuda")
schedule.step(target=batch) if rank else schedule.step(batch)
"""


@pytest.mark.slow
@needs_torch((2, 11), "a first stage is told nothing")
def test_stages_tell_each_other_their_shapes_and_a_lone_one_asks_for_the_rest(run):
    done, result = run(PIPELINE, "--gpu=l4", "--world-size=2", "--ranks=all")
    assert done.returncode == 0, done.stderr
    assert len(result["rank_peaks"]) == 2 and result["breakdown"]["parameters"] == MIB
    _, result = run(PIPELINE, "--gpu=l4", "--world-size=2")
    assert result["status"] == "unsupported" and "--ranks all" in result["message"]


CARDS = """
import os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = "3,5"
import torch
cards = range(torch.cuda.device_count())
kept = [torch.empty(8 + card << 30, dtype=torch.uint8, device=card) for card in cards]
"""


@pytest.mark.slow
def test_each_card_has_its_own_memory_and_the_fullest_counts(run):
    _, result = run(CARDS, "--gpu=t4")
    assert result["peak_allocated"] == 9 * 2**30


def test_what_would_reach_another_host_is_not_run(run, tmp_path):
    (stand_in := tmp_path / "ssh").write_text("#!/bin/sh\necho reached")
    stand_in.chmod(0o755)
    done, result = run("", "--gpu=t4", target=["sh", "-c", "./ssh node python train.py"])
    assert (done.returncode, done.stdout, result["status"]) == (1, "", "unsupported")
    assert "through ssh" in result["message"]


@pytest.mark.parametrize(
    ("name", "text", "before"),
    [
        ("train.py", "#!/usr/bin/env bash", "--"),
        ("train", "print()", "--"),
        ("train", "#!/usr/bin/env python3", "--"),
        ("train", "#!/bin/sh -e\r\n", "-e"),
        ("go.sh", "python train.py", "sh"),
    ],
)
def test_a_file_goes_to_the_interpreter_that_it_is_for(tmp_path, name, text, before):
    (tmp_path / name).write_text(text)
    backend = select_backend("null")
    command = Command(["SEED=1", tmp_path / name, "--lr", 0.1])
    words, variables = command_line(command, backend, os.environ)
    assert words[-3:] == [str(tmp_path / name), "--lr", "0.1"]
    assert words[-4].endswith(before) and variables["SEED"] == "1"
