"""The settings of a process's modules that bear on memory. They are read while the modules live."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from memkit.integrations import libraries

_FLAGS = {flag for library in libraries() for flag in library.checkpointing.values()}


class Checkpointing(NamedTuple):
    """It is switched on."""

    names: tuple[str, ...]  # of the modules that would be recomputed
    blocks: int
    is_in_eval_mode: bool


class Settings(NamedTuple):
    checkpointing: Checkpointing | None = None
    copies_gradients: bool = False  # into DDP's buckets


def read_settings(modules: Sequence[tuple[nn.Module, str]]) -> Settings:
    wrappers = (m for m, _ in modules if isinstance(m, nn.parallel.DistributedDataParallel))
    copies = any(not vars(wrapper).get("gradient_as_bucket_view", True) for wrapper in wrappers)
    switched = {m: name for m, name in modules if any(vars(m).get(f) is True for f in _FLAGS)}
    innermost = [m for m in switched if not any(each in switched for each in list(m.modules())[1:])]
    if not innermost:
        return Settings(None, copies)
    # transformers has the switch on each block, and diffusers and timm on what has the blocks.
    lists = [
        each for each in innermost[0].modules() if isinstance(each, nn.ModuleList | nn.Sequential)
    ]
    blocks = len(innermost) if len(innermost) > 1 else max(map(len, lists), default=1)
    names = tuple(dict.fromkeys(switched[each] for each in innermost))
    return Settings(Checkpointing(names, blocks, not any(m.training for m in innermost)), copies)
