"""Fast-forwarding against running every step, on random schedules of shapes, modes and freezing."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memkit.probes.allocator import ledger_for
from memkit.probes.events import ModelCalled, UpdateEnded, WorkSkipped
from memkit.probes.hooks import TorchEvents
from memkit.records.command import Command
from memkit.run.reruns import with_reruns
from memkit.worker.protocol import Job, Script
from memkit.worker.session import process_device
from memkit.worker.skipping.forwarder import Forwarder
from tests.conftest import run_in_worker
from tests.samples import ran

WIDTH = 2048


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.recomputes, self.features = False, None

    def forward(self, x, twice=False):
        for layer in [*self.layers] * (1 + twice):
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x).relu()
        if self.features is not None:
            self.features.append(x[0, :8].detach().clone())
        return {"all": x, "first": x[:, 0], "side": x.repeat(1, 1, 6).sum()}


def train(seed):
    chance = random.Random(seed)
    body, head = Body().cuda(), nn.Linear(WIDTH, 8 * WIDTH).cuda()
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()])
    accumulation, casts, has_own_rows = chance.choice([1, 3]), *chance.choices([False, True], k=2)
    changes = [
        lambda: body.requires_grad_(not body.layers[0].weight.requires_grad),
        lambda: setattr(body, "recomputes", not body.recomputes),
        lambda: setattr(body, "features", [] if chance.random() < 0.3 else None),
        lambda: kept.append(torch.empty(chance.randrange(2**27), device="cuda")),
        lambda: kept.clear(),
        lambda: evaluate(body, head, chance),
    ]
    kept = []
    body.requires_grad_(chance.random() < 0.5)
    for number in range(1, 181):
        if chance.random() < 0.04:
            chance.choice(changes)()
        with torch.autocast("cuda", torch.bfloat16, enabled=casts):
            hidden, _, side = body(batch(chance), twice=chance.random() < 0.01).values()
            if has_own_rows:
                hidden = hidden[:, :1].expand(-1, length(chance), -1)
            loss = head(hidden).float().logsumexp(-1).mean()
            if number > 90 and chance.random() < 0.05:
                loss = loss + side
        if chance.random() < 0.02:  # while the graph is alive
            torch.empty(chance.randrange(2**30), device="cuda")
        loss.backward()
        if not number % accumulation:
            optimizer.step()
            optimizer.zero_grad()


def length(chance):
    return int(chance.lognormvariate(6, 0.6)) + 2


def batch(chance):
    return torch.empty(chance.choice([8, 8, 8, 5]), length(chance), WIDTH, device="cuda")


@torch.no_grad()
def evaluate(body, head, chance):
    return [head(body(batch(chance))["first"]) for _ in range(12)]


def follow(seed, script, device):
    """Gives the peak, the suspects and how many calls were skipped. Without a script, none is."""
    events, ledger, skipped, forwarder = TorchEvents(), ledger_for(device), [], None
    whole = ledger.open()
    if script:
        forwarder = Forwarder(events, process_device("null"), ledger, script, 2**50, lambda: False)
        events.forward = forwarder.call
        events.subscribe({ModelCalled: id, UpdateEnded: lambda _: forwarder.end_step()})
        events.subscribe({WorkSkipped: lambda event: skipped.append(event.is_a_call)})
    train(seed)
    ledger.close(whole)
    return whole.peak_allocated, forwarder and forwarder.suspects, sum(skipped)


@pytest.mark.parametrize("seed", range(6))
def test_it_gives_the_peak_of_every_step(null, seed):
    skipped = []

    def execute(job):
        peak, suspects, count = run_in_worker(partial(follow, seed, job.script), null).value
        skipped.append(count)
        return ran(peak, suspects=suspects)

    job = replace(Job(Script(Command(["train.py"])), null), explain_oom=False)
    fast = with_reruns(job, execute(job), execute).memory.peak_allocated
    every_step, *_ = run_in_worker(partial(follow, seed, None), null).value
    assert fast == pytest.approx(every_step, rel=0.005)
    assert skipped[-1] > 50
