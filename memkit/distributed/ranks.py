"""Which rank this process is, and which ranks really run. That is decided nowhere else.

Any Python under a command runs this before its first line, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

# FIRST, ALL, or ranks as in "0,7". Where kernels run, it is not set, and every rank runs.
RANKS_VARIABLE = "MEMKIT_RANKS"
FIRST, ALL = "first", "all"
_CARDS_IN_A_NODE = 8

_given: int | None = None


def become_rank(rank: int) -> None:
    """For a process that is told its rank by an argument, as under `mp.spawn`."""
    global _given
    _given = rank


def own_rank() -> int | None:
    if _given is not None:
        return _given
    rank = _number("RANK")
    return _number("LOCAL_RANK") if rank is None else rank  # Lightning sets only the second


def local_rank() -> int:
    if _given is not None:
        return _given
    return _number("LOCAL_RANK") or 0


def was_told_its_rank() -> bool:
    return _given is not None


def announced_world_size() -> int:
    return _number("WORLD_SIZE") or 1


def is_chosen(rank: int, local: int) -> bool:
    choice = os.environ.get(RANKS_VARIABLE, ALL)
    if choice == FIRST:
        return local == 0
    return choice == ALL or str(rank) in choice.split(",")


def is_this_one_chosen() -> bool:
    rank = own_rank()
    return rank is None or is_chosen(rank, local_rank())


def runs_beside_this_one(rank: int) -> bool:
    return os.environ.get(RANKS_VARIABLE, FIRST) != FIRST and is_chosen(rank, rank)


def wants_seeds() -> bool:
    """On the null device, so that reruns and ranks see the same batches. Not a pool's worker."""
    return RANKS_VARIABLE in os.environ and "--multiprocessing-fork" not in sys.orig_argv


def split_into_nodes(world_size: int) -> tuple[int, int]:
    """How many nodes so many ranks would take, and how many ranks each."""
    local = _CARDS_IN_A_NODE if world_size % _CARDS_IN_A_NODE == 0 else world_size
    return world_size // local, local


def in_this_node(members: list[int]) -> int:
    """How many of these ranks are in this one's node."""
    size = _number("LOCAL_WORLD_SIZE") or _CARDS_IN_A_NODE
    node = (own_rank() or 0) // size
    return sum(rank // size == node for rank in members)


def as_from_torchrun(rank: int, nodes: int, local: int) -> dict[str, str]:
    """The variables that torchrun gives a rank, among `local` ranks on each node."""
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), nodes * local),
        "LOCAL_RANK": rank % local,
        "LOCAL_WORLD_SIZE": local,
        "GROUP_RANK": rank // local,
        "GROUP_WORLD_SIZE": nodes,
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    names = {"MASTER_ADDR": "localhost", "TORCHELASTIC_RUN_ID": "memkit", "ROLE_NAME": "default"}
    return {name: str(number) for name, number in numbers.items()} | names


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None  # -1 means "no rank" to many scripts
