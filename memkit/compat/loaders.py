"""The iterator of a DataLoader."""

from typing import Any

from torch.utils.data import dataloader


def is_torchs_own(batches: Any) -> bool:
    """And over a data set that is indexed."""
    is_indexed = batches._dataset_kind == dataloader._DatasetKind.Map
    return is_indexed and type(batches).__module__ == dataloader.__name__


def index_sampler_of(batches: Any) -> Any:
    return batches._index_sampler


def set_index_sampler(batches: Any, sampler: Any) -> None:
    batches._index_sampler, batches._sampler_iter = sampler, iter(sampler)


def prefetching_of(batches: Any) -> tuple[int, int, bool]:
    """Its workers, the batches that each keeps ready, and whether those are pinned."""
    workers = getattr(batches, "_num_workers", 0)
    return workers, getattr(batches, "_prefetch_factor", 0) or 0, bool(batches._pin_memory)
