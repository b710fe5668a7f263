"""Passes Python objects between those ranks of a fake process group that really run.

Ranks tell each other sizes in this way: a pipeline stage the shape of its output, or the first rank
a batch's. Each object is a file in the job's folder. Of tensors, only a few integers that are
broadcast are sent.
"""

import inspect
import os
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from memkit.backends.null.values.store import UNKNOWN, ValueStore
from memkit.common.errors import UnsupportedError
from memkit.common.job_folder import JobFolder, read_pickle, write_pickle
from memkit.compat import patches
from memkit.compat.distributed import passing_for_fake
from memkit.compat.patching import Call
from memkit.distributed import ranks
from memkit.records.caveats import Caveat, CaveatKind

_POLL_SECONDS = 0.01
_OTHER_STAGES = Caveat(
    CaveatKind.PIPELINE,
    "this rank gets tensors from one other, as a pipeline's stage does, so other ranks may peak "
    "higher; --ranks all runs them too",
)


class ObjectExchange:
    def __init__(self, folder: JobFolder, store: ValueStore) -> None:
        self._store = store
        self._job, self._folder = folder, folder.objects
        self._counts: Counter[str] = Counter()
        self._missed: set[int] = set()
        self._is_a_stage = False  # of a pipeline
        patches.SEND_OBJECTS.apply_on_import(self._send)
        patches.RECEIVE_OBJECTS.apply_on_import(self._receive)
        patches.BROADCAST_OBJECTS.apply_on_import(self._broadcast)
        patches.PIPELINE_WARM_UP.apply_on_import(self._warm_up)

    def open(self, rank: int, world_size: int) -> None:
        self._job.note_world_size(world_size)
        self._folder.mkdir(exist_ok=True)
        self._write(f"pid-{rank}", os.getpid())

    def caveats(self, has_received_tensors: bool) -> list[Caveat]:
        message = (
            "rank {0} did not run, so the objects that it would broadcast were left as this rank "
            "had them; if a size depends on them, add {0} to --ranks"
        )
        caveats = [
            Caveat(CaveatKind.ABSENT_RANK, message.format(rank)) for rank in sorted(self._missed)
        ]
        is_a_stage = self._is_a_stage or has_received_tensors
        if is_a_stage and os.environ.get(ranks.RANKS_VARIABLE) == ranks.FIRST:
            caveats.append(_OTHER_STAGES)
        return caveats

    def _send(self, send: Call, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(send).bind(*args, **kwargs).arguments
        name = self._next_name(call, dist.get_rank(), _peer(call, "dst"))
        self._write(name, list(call["object_list"]))

    def _receive(self, receive: Call, *args: Any, **kwargs: Any) -> int:
        call = inspect.signature(receive).bind(*args, **kwargs).arguments
        sender = _peer(call, "src")
        if not self._fill(call, self._next_name(call, sender, dist.get_rank()), sender):
            raise UnsupportedError(
                f"rank {dist.get_rank()} waits for an object from rank {sender}, as a pipeline's "
                "stages do, and that rank is not running; pass --ranks all"
            )
        return sender

    def _broadcast(self, broadcast: Call, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(broadcast).bind(*args, **kwargs).arguments
        sender = _peer(call, "src")
        name = self._next_name(call, sender, "all")
        if sender == dist.get_rank():
            broadcast(*args, **kwargs)
            if os.environ.get(ranks.RANKS_VARIABLE) != ranks.FIRST:
                self._write(name, list(call["object_list"]))
        elif not self._fill(call, name, sender):
            self._missed.add(sender)

    def pass_on(self, tensor: Tensor, group: Any, root: int) -> None:
        sender = dist.get_global_rank(group, root)
        if not ranks.runs_beside_this_one(sender):
            return
        name = self._next_name({"group": group}, sender, "tensors")
        if sender == dist.get_rank():
            self._write(name, [self._known_value(tensor)])
            return
        call: dict[str, Any] = {"object_list": [None]}
        self._fill(call, name, sender)
        (value,) = call["object_list"]
        if value is not None and value.shape == tuple(tensor.shape):
            tensor.copy_(torch.from_numpy(value))

    def _known_value(self, tensor: Tensor) -> Any:
        return (
            None if self._store.certainty(tensor) == UNKNOWN else self._store.read(tensor).numpy()
        )

    def _warm_up(
        self, warm_up: Call, schedule: Any, stages: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Stages vote by tensors on whether all of them know their shapes.

        On a group that it knows to be fake, torch lets each decide alone, or raises if it does not.
        """
        self._is_a_stage = True
        with suppress(RuntimeError), ExitStack() as groups:
            for group in {stage.group or dist.group.WORLD for stage in stages}:
                groups.enter_context(passing_for_fake(group))
            return warm_up(schedule, stages, *args, **kwargs)
        return warm_up(schedule, stages, *args, **kwargs)

    def _next_name(self, call: dict[str, Any], sender: int, receiver: int | str) -> str:
        members = dist.get_process_group_ranks(_group(call))
        channel = f"{hash(tuple(members))}-{sender}-{receiver}"
        self._counts[channel] += 1
        return f"{channel}-{self._counts[channel]}"

    def _fill(self, call: dict[str, Any], name: str, sender: int) -> bool:
        file = self._folder / name
        while not file.exists() and self._may_still_send(sender):
            time.sleep(_POLL_SECONDS)
        if file.exists():
            call["object_list"][:] = read_pickle(file)
        return file.exists()

    def _may_still_send(self, rank: int) -> bool:
        if not ranks.runs_beside_this_one(rank):
            return False
        if not (file := self._folder / f"pid-{rank}").exists():  # it is still starting
            return True
        pid = read_pickle(file)
        with suppress(psutil.Error):
            has_ended = pid in self._job.ended_processes()
            return not has_ended and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    def _write(self, name: str, content: object) -> None:
        write_pickle(self._folder / name, content)


def _group(call: dict[str, Any]) -> Any:
    return call.get("group") or dist.group.WORLD


def _peer(call: dict[str, Any], role: str) -> int:
    """A call names it by its rank among all, or by that in the group."""
    within = call.get(f"group_{role}")
    if within is not None:
        return dist.get_global_rank(_group(call), within)
    return int(call.get(role) or 0)
