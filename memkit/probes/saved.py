"""Counts what autograd keeps for backward.

The accounting follows `act_mem` in determined-examples (Determined AI, Apache-2.0).
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint

from memkit.compat.autograd import SavedTensorHooks, in_place_changes, innermost_saved_tensor_hooks
from memkit.compat.tensors import storage_identity
from memkit.probes.callers import running_site
from memkit.probes.storages import plain_tensors, storage_bytes
from memkit.records.caveats import Caveat, CaveatKind

_HIDDEN = (
    "only this checkpointed region's inputs are counted; its activations are recomputed in "
    "backward, and add to the peak there"
)


class SavedTensorTracker:
    """Bytes that the graph built inside the block holds for backward.

    Storages in `ignore` (and views of them) are left out. `bytes` falls as the graph is freed, so
    keep the forward's output alive until you have read it.
    """

    def __init__(self, ignore: Iterable[Tensor] | None = None) -> None:
        ignored = [ignore] if isinstance(ignore, Tensor) else list(ignore or ())
        if not all(isinstance(tensor, Tensor) for tensor in ignored):
            raise TypeError("ignore takes tensors, such as model.parameters()")
        storages = [part.untyped_storage() for tensor in ignored for part in plain_tensors(tensor)]
        # A weak reference frees the data, but keeps a later storage from taking the identity.
        self._ignored = {storage_identity(each): StorageWeakRef(each) for each in storages}
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._regions: dict[str | None, None] = {}
        self._open: list[torch.autograd.graph.saved_tensors_hooks] = []

    @property
    def bytes(self) -> int:
        parts = (
            part
            for saved in list(self._saved)
            for held in _held(saved)
            for part in plain_tensors(held)
        )
        return storage_bytes(
            p for p in parts if storage_identity(p.untyped_storage()) not in self._ignored
        )

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        """One for each line that entered a checkpointed region, whose contents `bytes` omits."""
        return tuple(
            Caveat(CaveatKind.CHECKPOINTED_REGION, _HIDDEN, source) for source in self._regions
        )

    def __enter__(self) -> Self:
        # Autograd runs the innermost hooks only, so those already in force are called from ours.
        outer = innermost_saved_tensor_hooks()
        hooks = torch.autograd.graph.saved_tensors_hooks(partial(self._pack, outer), _Saved.unpack)
        hooks.__enter__()
        self._open.append(hooks)
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.pop().__exit__(*exception)

    def _pack(self, outer: SavedTensorHooks | None, tensor: Tensor) -> _Saved:
        if _called_by_checkpoint():
            site = running_site()
            self._regions[str(site) if site else None] = None
        saved = _Saved(tensor, outer)
        self._saved.add(saved)
        return saved


class _Saved:
    def __init__(self, tensor: Tensor, outer: SavedTensorHooks | None) -> None:
        self.outer = outer
        self.version = in_place_changes(tensor)
        # Detached: an operator that saves its own output would otherwise keep its graph for ever.
        self.packed = outer[0](tensor) if outer else tensor.detach()

    def unpack(self) -> Tensor:
        if self.outer:
            return self.outer[1](self.packed)
        tensor: Tensor = self.packed
        # Autograd drops this check when hooks are installed, and would return wrong gradients.
        if in_place_changes(tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                f"{in_place_changes(tensor)}; expected version {self.version}"
            )
        return tensor


def _held(packed: Any) -> Iterator[Tensor]:
    if isinstance(packed, Tensor):
        yield packed
    elif isinstance(packed, _Saved):
        yield from _held(packed.packed)
    elif isinstance(packed, tuple | list):
        for member in packed:
            yield from _held(member)


def _called_by_checkpoint() -> bool:
    """True when the tensor being packed is an input that `checkpoint` keeps."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename in (__file__, torch.autograd.function.__file__):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename == checkpoint.__file__
