"""The one rank that runs gets the largest of all ranks' batches."""

from contextlib import ExitStack

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from memkit.compat.patching import Patch
from memkit.distributed.batches import LargestBatches

LENGTHS = [3, 9, 4, 2, 5, 1, 1, 7]


@pytest.fixture
def batches(monkeypatch):
    with ExitStack() as undo:
        apply = Patch.apply
        monkeypatch.setattr(Patch, "apply", lambda *args: undo.push(apply(*args)))
        yield LargestBatches()


def padded(lengths):
    return {"ids": torch.zeros(len(lengths), max(lengths))}


@pytest.mark.parametrize("workers", [0, 1])
def test_with_torchs_sampler(batches, workers):
    sampler = DistributedSampler(LENGTHS, num_replicas=4, rank=0, shuffle=False)
    loader = DataLoader(LENGTHS, 1, sampler=sampler, collate_fn=padded, num_workers=workers)
    assert [batch["ids"].shape[1] for batch in loader] == [9, 7]
    assert [batches.rank_with((1, size).__eq__) for size in (9, 7, 3)] == [1, 3, None]


def test_with_accelerates_which_shuffles_once_for_all(batches):
    shard = pytest.importorskip("accelerate.data_loader").BatchSamplerShard
    sampler = shard(DataLoader(LENGTHS, 2, shuffle=True).batch_sampler, num_processes=4)
    for _ in range(10):
        (batch,) = DataLoader(LENGTHS, batch_sampler=sampler, collate_fn=padded)
        assert batch["ids"].shape == (2, 9)


def test_batches_of_one_shape_are_soon_loaded_for_one_rank_only(batches):
    loaded, data = [], [5] * 6400
    sampler = DistributedSampler(data, num_replicas=64, rank=0)
    list(DataLoader(data, sampler=sampler, collate_fn=lambda b: loaded.append(b) or padded(b)))
    assert len(loaded) == 100 + 3 * 63
