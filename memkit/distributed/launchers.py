"""Lets a launcher find as many cards as it was asked for, and start only the ranks that run.

A rank that another launcher starts ends before its first line (worker/bootstrap.py).
"""

import argparse
import inspect
import os
import re
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from memkit.backends.null.card import play_card
from memkit.backends.null.runtime import provide_cards
from memkit.catalog.gpus import GpuProfile
from memkit.compat import patches
from memkit.distributed import ranks
from memkit.integrations import launcher_in


def prepare_launcher(played: GpuProfile | None) -> None:
    if played:
        play_card(played)
        adapt_launchers()


def adapt_launchers() -> None:
    provide_cards(cards_named(sys.orig_argv))
    patches.LAUNCH_AGENT.apply_on_import(_launch)


def cards_named(python_words: Sequence[str]) -> int:
    if not ((launcher := launcher_in(python_words)) and launcher.counts_cards):
        return 0
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--num_processes", "--num-processes", type=int, default=0)
    parser.add_argument("--num_machines", "--num-machines", type=int, default=1)
    parser.add_argument("--num_gpus", "--num_accelerators", type=int, default=0)
    parser.add_argument("--include", "--gpu_ids", "--gpu-ids", default="")
    try:
        options, _ = parser.parse_known_args(python_words[1:])
    except argparse.ArgumentError:  # the launcher will say what is wrong
        return 0
    named = [int(card) + 1 for card in re.findall(r"(?:^|[:,])(\d+)(?=$|[,@])", options.include)]
    return int(max(options.num_processes // max(1, options.num_machines), options.num_gpus, *named))


def _launch(_: object, config: Any, entrypoint: Any, arguments: list[Any], **__: Any) -> Any:
    """Stands for torchrun's agent, which would wait for the other nodes. accelerate uses it too."""
    from torch.distributed.elastic.multiprocessing import start_processes
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.utils.api import macros

    nodes, local = config.max_nodes, config.nproc_per_node
    first = int(config.rdzv_configs.get("rank", 0)) * local
    chosen = [first]
    if os.environ.get(ranks.RANKS_VARIABLE) != ranks.FIRST:
        chosen = [rank for rank in range(nodes * local) if ranks.is_chosen(rank, rank % local)]
    if not chosen:
        return {}
    shared = {"TORCHELASTIC_RUN_ID": config.run_id or uuid.uuid4().hex, "ROLE_NAME": config.role}
    variables = [ranks.as_from_torchrun(rank, nodes, local) | shared for rank in chosen]
    words = [tuple(macros.substitute(arguments, str(rank % local))) for rank in chosen]
    name = getattr(entrypoint, "__name__", None) or os.path.basename(entrypoint)
    processes = start_processes(
        config.role,
        entrypoint,
        dict(enumerate(words)),
        dict(enumerate(variables)),
        config.logs_specs,
        start_method=config.start_method,
    )
    try:
        result = processes.wait(period=0.1)
    finally:
        processes.close()
    assert result is not None
    if result.is_failed():
        raise ChildFailedError(name, {chosen[i]: each for i, each in result.failures.items()})
    return {chosen[index]: value for index, value in result.return_values.items()}


def adapt_spawn(has_rank: Callable[[], bool]) -> None:
    """`has_rank` says whether any process so far has turned out to be a rank."""
    patches.SPAWN.apply_on_import(partial(_spawn, has_rank))


@dataclass(frozen=True)
class _AsRank:
    """What `mp.spawn` calls in each process, with the index that it has among all."""

    function: Callable[..., Any]
    indices: list[int]

    def __call__(self, position: int, *arguments: Any) -> Any:
        ranks.become_rank(self.indices[position])
        return self.function(self.indices[position], *arguments)


def _spawn(has_rank: Callable[[], bool], start: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    call = inspect.signature(start).bind(*args, **kw)
    call.apply_defaults()
    function, everyone = call.arguments["fn"], range(call.arguments["nprocs"])
    chosen = [index for index in everyone if ranks.is_chosen(index, index)]
    if not chosen or (ranks.own_rank() is not None and has_rank()):  # a rank's own helpers
        return start(*args, **kw)
    provide_cards(len(everyone))

    def run(indices: list[int]) -> Any:
        call.arguments.update(fn=_AsRank(function, indices), nprocs=len(indices))
        return start(*call.args, **call.kwargs)

    result = run(chosen)
    others = [index for index in everyone if index not in chosen]
    if call.arguments["join"] and others and not has_rank():
        run(others)  # they are no ranks, but workers on the host, whose work is needed
    return result
