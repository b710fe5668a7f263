"""Gives the rank that stands for all of them the largest of their batches, in each step.

A sampler that knows its rank can be asked for any other's samples too.
"""

import copy
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from memkit.compat import patches
from memkit.compat.loaders import index_sampler_of, is_torchs_own, set_index_sampler
from memkit.compat.patching import Call
from memkit.compat.tensors import nested_leaves

# What samplers call their rank and the number of ranks: torch's, and accelerate's.
_NAMES = ("rank", "num_replicas"), ("process_index", "num_processes")
_INNER = "batch_sampler", "sampler"
_BATCHES_ALIKE = 3  # after so many in a row, only this rank's are loaded, until one differs
_MOST_REMEMBERED = 1024


class _EveryRanks(NamedTuple):
    indices: dict[int, Any]  # this rank's first


class _Chosen(NamedTuple):
    rank: int
    batch: Any


class LargestBatches:
    def __init__(self) -> None:
        self._chosen: deque[tuple[list[tuple[int, ...]], int]] = deque(maxlen=_MOST_REMEMBERED)
        # By fetcher: the shapes of all its batches, and their count. None once any has differed.
        self._alike: WeakKeyDictionary[Any, tuple[object, int] | None] = WeakKeyDictionary()
        patches.START_LOADING.apply(self._start)
        patches.FETCH_BATCH.apply(self._fetch)
        patches.NEXT_BATCH.apply(self._next)

    def rank_with(self, is_an_input: Callable[[tuple[int, ...]], bool]) -> int | None:
        """Whose the latest batch was that has a tensor of such a shape."""
        ranks = (rank for shapes, rank in reversed(self._chosen) if any(map(is_an_input, shapes)))
        return next(ranks, None)

    def _start(self, start: Call, batches: Any, *args: Any, **kwargs: Any) -> None:
        start(batches, *args, **kwargs)
        if is_torchs_own(batches) and _path_to_rank(sampler := index_sampler_of(batches)):
            set_index_sampler(batches, _AllSamplers(sampler))

    def _fetch(self, fetch: Call, fetcher: Any, index: Any) -> Any:
        """In a loader's worker, if it has any."""
        if not isinstance(index, _EveryRanks):
            return fetch(fetcher, index)
        (own, indices), *others = index.indices.items()
        largest = _Chosen(own, fetch(fetcher, indices))
        shapes = _shapes(largest.batch)
        usual, count = self._alike.get(fetcher, (shapes, 0)) or (None, 0)
        are_alike = shapes == usual
        for rank, indices in () if are_alike and count >= _BATCHES_ALIKE else others:
            batch = fetch(fetcher, indices)
            are_alike &= _shapes(batch) == shapes
            if _elements(batch) > _elements(largest.batch):
                largest = _Chosen(rank, batch)
        self._alike[fetcher] = (shapes, count + 1) if are_alike else None
        return largest

    def _next(self, take: Call, batches: Any) -> Any:
        chosen = take(batches)
        if not isinstance(chosen, _Chosen):
            return chosen
        self._chosen.append((_shapes(chosen.batch), chosen.rank))
        return chosen.batch


class _AllSamplers:
    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[_EveryRanks]:
        path = _path_to_rank(self._sampler)
        shard, (rank_name, count_name) = path[-1], _names_of(path[-1]) or _NAMES[0]
        own, count = getattr(shard, rank_name), getattr(shard, count_name)
        ranks = [own, *(rank for rank in range(count) if rank != own)]
        # What it deals out must be drawn once, since each draw may shuffle anew.
        source = _inner_name(shard)
        draws = itertools.tee(getattr(shard, source), count) if source else ()
        streams = {}
        for rank in ranks:
            twin = copy.copy(shard)
            setattr(twin, rank_name, rank)
            if source:
                setattr(twin, source, _Drawn(getattr(shard, source), draws[rank]))
            for outer in reversed(path[:-1]):
                twin, inner = copy.copy(outer), twin
                setattr(twin, str(_inner_name(outer)), inner)
            streams[rank] = iter(twin)
        for indices in streams.pop(own):
            others = {rank: next(stream, None) for rank, stream in streams.items()}
            yield _EveryRanks({own: indices} | {r: i for r, i in others.items() if i is not None})


class _Drawn:
    """A sampler, with the samples that it has given."""

    def __init__(self, sampler: Any, samples: Iterator[Any]) -> None:
        self._sampler, self._samples = sampler, samples

    def __iter__(self) -> Iterator[Any]:
        return self._samples

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


def _path_to_rank(sampler: Any) -> list[Any]:
    """It, and those within it as far as the one that knows its rank. Empty if none does."""
    if _names_of(sampler):
        return [sampler]
    name = _inner_name(sampler)
    inner = _path_to_rank(getattr(sampler, name)) if name else []
    return [sampler, *inner] if inner else []


def _names_of(sampler: Any) -> tuple[str, str] | None:
    own = getattr(sampler, "__dict__", {})
    pairs = (names for names in _NAMES if all(type(own.get(name)) is int for name in names))
    return next((names for names in pairs if own[names[1]] > 1), None)


def _inner_name(sampler: Any) -> str | None:
    own = getattr(sampler, "__dict__", {})
    return next((name for name in _INNER if hasattr(own.get(name), "__iter__")), None)


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    leaves = nested_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]


def _elements(batch: Any) -> int:
    return sum(map(math.prod, _shapes(batch)))
