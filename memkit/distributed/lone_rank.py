"""Lets one process play a rank of many, on torch's fake process group."""

import inspect
import multiprocessing
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from memkit.backends.null.runtime import Runtime
from memkit.compat import patches
from memkit.compat.distributed import register_fake_backend, rename_backend
from memkit.distributed import ranks
from memkit.distributed.collectives import Collectives
from memkit.distributed.communication import Communication
from memkit.distributed.objects import ObjectExchange
from memkit.records.caveats import Caveat, CaveatKind


class LoneRank:
    """Whatever backend is asked for, nothing is sent; the other ranks hold what this one holds.

    `mark_as_made_up` is told of each tensor whose value depends on that.
    """

    def __init__(
        self,
        mark_as_made_up: Callable[[Tensor], None],
        objects: ObjectExchange | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        self.world_size, self._runtime = 1, runtime
        self.objects = objects  # for a command, of which several ranks may run
        self._collectives: Collectives | None = None
        self._mark_as_made_up = mark_as_made_up
        patches.RENDEZVOUS.apply(_rendezvous_alone)
        patches.NEW_PROCESS_GROUP.apply(self._new_group)
        patches.SHARDED_SAVE.apply_on_import(self._save_shards)

    def caveats(self) -> list[Caveat]:
        message = (
            f"one rank of {self.world_size}, on a fake process group; NCCL's own buffers are "
            "outside torch's allocator, so only the headroom allows for them"
        )
        has_received = self._collectives is not None and self._collectives.has_received
        missed = self.objects.caveats(has_received) if self.objects else []
        return [Caveat(CaveatKind.DISTRIBUTED, message), *missed] if self.world_size > 1 else []

    def _new_group(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create).bind(*args, **kwargs)
        if self._collectives is None:
            register_fake_backend()
            self._collectives = Collectives(
                self._mark_as_made_up,
                Communication(self._runtime),
                self.objects.pass_on if self.objects else None,
            )
            if self.objects is not None:
                self.objects.open(call.arguments["group_rank"], call.arguments["group_size"])
        asked = call.arguments["backend"]
        call.arguments.update(backend="fake", backend_options=None, device_id=None)
        group, store = create(*call.args, **call.kwargs)
        self.world_size = max(self.world_size, call.arguments["group_size"])
        if store is not None:  # so that code which asks for the backend takes NCCL's branch
            rename_backend(group, asked, store)
            self._collectives.backends[group.group_name] = str(asked)
        return group, store

    def _save_shards(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The ranks' plans would not add up to whole tensors, which torch checks."""
        if self.world_size > 1:
            kwargs["use_collectives"] = False
        return save(*args, **kwargs)


def _rendezvous_alone(
    _: object, url: str, rank: int = -1, world_size: int = -1, **options: Any
) -> Iterator[tuple[Any, int, int]]:
    if world_size < 0 and "WORLD_SIZE" not in os.environ:
        raise ValueError(
            "this script is written for a launcher; put `memkit run` in front of the whole command "
            "that starts it, as in `memkit run torchrun --nproc-per-node 8 train.py`"
        )
    if rank < 0:
        rank = int(os.environ.get("RANK", 0))
    if multiprocessing.parent_process() and not ranks.was_told_its_rank():
        # Its parent has started every rank itself, and only now is it plain which this is.
        ranks.become_rank(rank)
        if not ranks.is_this_one_chosen():
            os._exit(0)
    if world_size < 0:
        world_size = int(os.environ["WORLD_SIZE"])
    yield dist.HashStore(), rank, world_size  # type: ignore[attr-defined]
