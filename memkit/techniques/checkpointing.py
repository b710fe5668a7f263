"""Activation checkpointing: keep each block's input, and recompute the rest in backward."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from memkit.integrations import libraries

# A library's own switch, and the flag that its modules then have.
SWITCHES = [switch for library in libraries() for switch in library.checkpointing.items()]


def apply_checkpointing(model: nn.Module, blocks: Iterable[nn.Module] | None = None) -> nn.Module:
    """Checkpoints `blocks` in place; by default, the members of the outermost `nn.ModuleList`s.

    Parameter names do not change, and a block that is already checkpointed is left alone.
    """
    chosen = list(listed_blocks(model) if blocks is None else blocks)
    if not chosen:
        raise ValueError(
            f"found nothing to checkpoint in {type(model).__name__}: keep its blocks in an "
            "nn.ModuleList, or pass them as blocks=[...]"
        )
    for block in chosen:
        if not is_checkpointed(block):
            block.forward = _Checkpointed(block.forward)
    return model


def is_checkpointed(block: nn.Module) -> bool:
    return isinstance(block.forward, _Checkpointed)


class _Checkpointed:
    """An object rather than a closure, so that a copy of the model calls its own blocks."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(self.forward, **kwargs), *args, use_reentrant=False)


def listed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from listed_blocks(child)


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists and sequences that repeat a block."""
    if repeats_a_block(module):
        return [
            block
            for child in module.children()
            for block in (child if isinstance(child, nn.ModuleList) else [child])
            if any(block.children())
        ]
    return [block for child in module.children() for block in repeated_blocks(child)]


def repeats_a_block(module: nn.Module) -> bool:
    kinds = Counter(type(child) for child in module.children() if any(child.children()))
    is_container = isinstance(module, nn.ModuleList | nn.Sequential)
    return is_container and max(kinds.values(), default=0) > 1


def use_own_checkpointing(model: nn.Module) -> str | None:
    """Calls the switch that transformers, diffusers or timm gave the model, and names it."""
    for member in model.modules():
        for switch, flag in SWITCHES:
            if hasattr(member, switch) and any(hasattr(m, flag) for m in member.modules()):
                getattr(member, switch)()
                return f"{type(member).__name__}: .{switch}()"
    return None
