"""Makes a job's changes to a workload from outside, as the edit that each names would."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from memkit.compat import allocator, cuda, patches
from memkit.compat.patching import Call
from memkit.integrations import accelerate, bitsandbytes, lightning
from memkit.probes.events import (
    BackwardStarted,
    Events,
    ModuleEntered,
    ModuleLeft,
)
from memkit.records.advice import Application, Change
from memkit.techniques.checkpointing import (
    SWITCHES,
    apply_checkpointing,
    is_checkpointed,
    listed_blocks,
    repeats_a_block,
    use_own_checkpointing,
)

_ADAMS: tuple[type, ...] = (torch.optim.Adam, torch.optim.AdamW)
_NOTHING_TO_CHANGE = {
    Change.EXPANDABLE_SEGMENTS: "the GPU was not used",
    Change.FUSED_OPTIMIZER: "the optimizer is not torch's Adam or AdamW",
    Change.CHECKPOINTING: "no module with repeated blocks was trained",
    Change.BF16_AUTOCAST: "no module was called",
    Change.EIGHT_BIT_OPTIMIZER: "the optimizer is not torch's Adam or AdamW",
}
_NO_TRAINER = "no trainer's settings were read"
_EXPAND = "expandable_segments:True"


class Changes:
    """Make it before the workload starts."""

    def __init__(self, events: Events, wanted: Sequence[Change], length_cap: int = 0) -> None:
        self._wanted, self.length_cap = wanted, length_cap
        self._done: dict[Change, Application] = {}
        self._by_a_library: set[Change] = set()
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._autocast: ExitStack | None = None
        self._autocast_ends_with_the_call = False
        if Change.EXPANDABLE_SEGMENTS in wanted:
            cuda.when_cuda_starts(self._expand_segments)
        if Change.FUSED_OPTIMIZER in wanted:
            patches.NEW_ADAM.apply(self._fuse)
        if Change.EIGHT_BIT_OPTIMIZER in wanted:
            torch.optim.Adam.__new__ = staticmethod(self._new_optimizer)  # type: ignore[assignment,method-assign]
        if Change.CHECKPOINTING in wanted or Change.BF16_AUTOCAST in wanted:
            events.subscribe(
                {
                    ModuleEntered: self._enter,
                    ModuleLeft: self._leave,
                    BackwardStarted: self._end_autocast,
                }
            )

    def applications(self) -> tuple[Application, ...]:
        return tuple(
            self._done.get(change)
            or Application(change, False, _NOTHING_TO_CHANGE.get(change, _NO_TRAINER))
            for change in self._wanted
        )

    def applied(self, change: Change, edit: str) -> None:
        if change not in self._done or not self._done[change].was_applied:
            self._done[change] = Application(change, True, edit)

    def refused(self, change: Change, reason: str = "it is on already") -> None:
        self._done.setdefault(change, Application(change, False, reason))

    def _is_ours(self, change: Change) -> bool:
        return change in self._wanted and change not in self._by_a_library

    def take_over(self, change: Change) -> bool:
        """For a library that has a setting of its own for it. False if it is not wanted."""
        self._by_a_library.add(change)
        return change in self._wanted

    def _expand_segments(self) -> None:
        if allocator.take_snapshot()["allocator_settings"]["expandable_segments"]:
            return self.refused(Change.EXPANDABLE_SEGMENTS)
        allocator.change_settings(_EXPAND)
        self.applied(Change.EXPANDABLE_SEGMENTS, f"{allocator.settings_variable()}={_EXPAND}")

    def _fuse(self, construct: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if type(optimizer) in _ADAMS and self._is_ours(Change.FUSED_OPTIMIZER):
            if kwargs.get("fused"):
                self.refused(Change.FUSED_OPTIMIZER)
            else:
                kwargs |= {"fused": True, "foreach": None}
                self.applied(Change.FUSED_OPTIMIZER, f"{type(optimizer).__name__}(..., fused=True)")
        construct(optimizer, *args, **kwargs)

    def _new_optimizer(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        """Python does not call `__init__` on an object of another class."""
        change = Change.EIGHT_BIT_OPTIMIZER
        if kind not in _ADAMS or not self._is_ours(change) or not (args or kwargs):
            return object.__new__(kind)
        try:
            optimizer = bitsandbytes.in_eight_bits(kind, *args, **kwargs)
        except ImportError:
            self.refused(change, "it needs bitsandbytes: `pip install bitsandbytes`")
            return object.__new__(kind)
        name = f"{kind.__name__}8bit"
        self.applied(change, f"bitsandbytes.optim.{name}(...) in place of {kind.__name__}")
        return optimizer

    def _enter(self, call: ModuleEntered) -> None:
        if not call.is_outermost:
            return
        module = call.module
        is_new = call.with_gradients and module not in self._seen
        if is_new and self._is_ours(Change.CHECKPOINTING):
            self._seen.add(module)
            self._checkpoint(module)
        if self._autocast is None and self._is_ours(Change.BF16_AUTOCAST):
            self._start_autocast(module)

    def _leave(self, call: ModuleLeft) -> None:
        if call.is_outermost and self._autocast_ends_with_the_call:
            self._end_autocast()

    def _start_autocast(self, model: nn.Module) -> None:
        """From the model's call to backward, so that it covers the loss."""
        change = Change.BF16_AUTOCAST
        dtypes = {weight.dtype for weight in model.parameters() if weight.requires_grad}
        if torch.is_autocast_enabled("cuda") or accelerate.has_autocast():
            return self.refused(change, "autocast is on already")
        if torch.float32 not in dtypes:
            return self.refused(change, "no fp32 weights are trained")
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            return self.refused(change, "this card has no bf16")
        self._autocast, self._autocast_ends_with_the_call = ExitStack(), not torch.is_grad_enabled()
        self._autocast.enter_context(torch.autocast("cuda", torch.bfloat16))
        edit = 'with torch.autocast("cuda", torch.bfloat16): around forward and the loss'
        self.applied(change, lightning.autocast_edit() or edit)

    def _end_autocast(self, _: object = None) -> None:
        if self._autocast is not None:
            self._autocast.close()
            self._autocast = None

    def _checkpoint(self, model: nn.Module) -> None:
        change, members = Change.CHECKPOINTING, list(model.modules())
        flagged = [
            m for m in members if any(getattr(m, flag, False) is True for _, flag in SWITCHES)
        ]
        if flagged and not any(each.training for each in flagged):
            model.train()
            return self.applied(
                change, "model.train(), since it is switched on and skipped in eval mode"
            )
        if flagged or any(map(is_checkpointed, members)):
            return self.refused(change)
        if switch := use_own_checkpointing(model):
            return self.applied(change, switch)
        name, blocks = _repeated_blocks(model)
        if blocks:
            apply_checkpointing(model, blocks)
            chosen = "" if blocks == list(listed_blocks(model)) else f", blocks=model{name}"
            edit = f"memkit.techniques.apply_checkpointing(model{chosen})"
            self.applied(change, f"{edit} for the {type(model).__name__}")


def _repeated_blocks(model: nn.Module) -> tuple[str, list[nn.Module]]:
    """The list or sequence with the most weights whose members are alike, and its name."""

    def weights(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    found = [(name, each) for name, each in model.named_modules() if repeats_a_block(each)]
    if not found:
        return "", []
    name, container = max(found, key=lambda pair: weights(pair[1]))
    return name and f".{name}", list(container.children())
