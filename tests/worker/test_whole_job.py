"""`memkit run` without --steps. docs/whole-job.md has a job with a long tail, which is run too."""

import pytest

pytestmark = pytest.mark.usefixtures("null")
MIB = 2**20

# Each rank has one of the two batches of a step. Rank 1 has the long one, and the head.
RANKS = """
import os, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("nccl"); torch.cuda.set_device(rank := dist.get_rank())
lengths = [8] * 400; lengths[301] = 2**16
sampler = DistributedSampler(lengths, shuffle=False)
batches = DataLoader(lengths, sampler=sampler, collate_fn=lambda b: torch.empty(b[0], 1))
model = torch.nn.Linear(1, 1024 if rank else 512, device="cuda")
on_the_first_card = torch.empty(2**26, device="cuda:0")
optimizer = torch.optim.SGD(model.parameters())
for batch in batches:
    model(batch.cuda()).sum().backward(); optimizer.step()
"""
# The first passes try batch sizes. Then the loss decides, and at last SIGTERM comes.
CUT_SHORT = """
import os, signal, torch
model = torch.nn.Linear(1024, 1024, device="cuda")
for rows in (1, 2, 4): model(torch.empty(rows, 1024, device="cuda")).sum().backward()
optimizer = torch.optim.SGD(model.parameters())
for step in range(5):
    loss = model(torch.empty(8, 1024, device="cuda")).sum()
    loss.backward(); optimizer.step()
    if loss < 0.5:
        torch.empty(2**34, device="cuda")
os.kill(os.getpid(), signal.SIGTERM)
"""


def test_another_ranks_batch_and_layers_count_and_what_it_puts_on_the_first_card(run):
    done, result = run(RANKS, "--gpu=l4", "--world-size=2")
    assert (done.returncode, result["verdict"]) == (0, "fits"), done.stderr
    first, second = (peak // MIB for peak in result["rank_peaks"])
    assert 2 * 256 < first < 2 * 256 + 64 and second >= 256  # its output
    assert "2 processes use one card at once" in done.stderr


def test_sigterm_leaves_the_steps_so_far_without_the_trials_and_with_their_doubt(run):
    done, result = run(CUT_SHORT, "--gpu=l4")
    coverage = result["coverage"]
    assert (done.returncode, coverage["steps"], coverage["ended_by"]) == (143, 5, "signal")
    assert result["verdict"] == "uncertain"
    assert "train.py:9: a made-up value chose this branch" in done.stderr
