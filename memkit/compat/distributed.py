"""torch's fake process group, which sends nothing."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def register_fake_backend() -> None:
    """Makes "fake" a backend of `init_process_group`."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401


def import_distributed_tensors() -> None:
    """By their older name too, which torchao uses."""
    import torch.distributed._tensor  # noqa: F401


def rename_backend(group: Any, name: Any, store: Any) -> None:
    """Makes `get_backend(group)` give this name."""
    torch.distributed.distributed_c10d._world.pg_map[group] = name, store


@contextmanager
def passing_for_fake(group: Any) -> Iterator[None]:
    """Undoes `rename_backend` for a while."""
    name, store = torch.distributed.distributed_c10d._world.pg_map[group]
    rename_backend(group, "fake", store)
    try:
        yield
    finally:
        rename_backend(group, name, store)


def finished_work(tensors: list[Tensor]) -> Any:
    """What the kernel of a collective returns, if it is over at once and these are its result."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def reduction_of(boxed: Any) -> int:
    """The value of the ReduceOp that a collective's kernel was given."""
    if hasattr(boxed, "op"):
        return int(boxed.op())
    # torch 2.9 shows nothing of it, so the caller is asked. C++ only ever sums.
    kinds = torch.distributed.ReduceOp
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "torch.distributed.distributed_c10d" and "op" in frame.f_locals:
            return int(getattr(frame.f_locals["op"], "op", frame.f_locals["op"]).value)
        if module == "torch.distributed._functional_collectives" and "reduceOp" in frame.f_locals:
            return int(getattr(kinds, frame.f_locals["reduceOp"].upper()).value)
    return int(kinds.SUM.value)
