"""The counters and the history of torch's CUDA caching allocator."""

import inspect
import os
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.utils.cpp_backtrace import get_cpp_backtrace

_IS_2_9 = torch.__version__ < "2.10"
_CAN_LEAVE_HISTORY_OUT = (
    "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
)


def read_statistics(device_index: int) -> dict[str, Any]:
    """The allocator's own figures: nested, unlike `memory_stats`, and past any patch of ours."""
    return inspect.unwrap(torch._C._cuda_memoryStats)(device_index)


def read_totals(device_index: int) -> tuple[int, int]:
    """The bytes that are allocated, and how many allocations and frees there have been."""
    statistics = read_statistics(device_index)
    counts = statistics["allocation"]["all"]
    return statistics["allocated_bytes"]["all"]["current"], counts["allocated"] + counts["freed"]


def take_segments(device_index: int | None = None) -> list[dict[str, Any]]:
    """Of that card, or of all. Much quicker than a whole snapshot."""
    without_history = {"include_traces": False} if _CAN_LEAVE_HISTORY_OUT else {}
    segments = torch.cuda.memory_snapshot(**without_history)
    return [segment for segment in segments if device_index in (None, segment["device"])]


def settings_variable() -> str:
    """The one that torch reads: the older, if that is set, or if it knows no other."""
    older = "PYTORCH_CUDA_ALLOC_CONF"
    return older if older in os.environ or _IS_2_9 else "PYTORCH_ALLOC_CONF"


def change_settings(settings: str) -> None:
    """As PYTORCH_ALLOC_CONF would, in its place."""
    if _IS_2_9:
        torch.cuda.memory._set_allocator_settings(settings)
    else:
        torch._C._accelerator_setAllocatorSettings(settings)


def reset_peaks(device_index: int) -> None:
    """Past any patch of ours."""
    inspect.unwrap(torch._C._cuda_resetPeakMemoryStats)(device_index)


def restart_history(most_entries: int, context: Literal["alloc"] | None = "alloc") -> None:
    """Drops the history so far, and records on. With `context`, allocations get Python stacks."""
    torch.cuda.memory._record_memory_history(
        "all", context, "python", most_entries, clear_history=True
    )
    if _IS_2_9:
        _labels.restart()


def stop_history() -> None:
    torch.cuda.memory._record_memory_history(None, clear_history=True)


def take_snapshot() -> dict[str, Any]:
    """Segments and history, of every device."""
    snapshot: dict[str, Any] = torch.cuda.memory._snapshot()
    if _IS_2_9:
        _labels.write_into(snapshot)
    return snapshot


def label_allocations(label: str) -> None:
    """What this thread allocates from now on has this `user_metadata` in the history."""
    if _IS_2_9:
        _labels.note(label)
    else:
        torch._C._cuda_setMemoryMetadata(label)  # type: ignore[attr-defined]


class _Labels:
    """torch 2.9 keeps none. Here a label holds from a place in the history on, for all threads."""

    def __init__(self) -> None:
        self._card = self._start = 0
        self._from_place = {0: ""}

    def restart(self) -> None:
        self._card = torch.cuda.current_device()
        self._start = read_totals(self._card)[1]
        self._from_place = {0: next(reversed(self._from_place.values()))}

    def note(self, label: str) -> None:
        self._from_place[read_totals(self._card)[1] - self._start] = label

    def write_into(self, snapshot: dict[str, Any]) -> None:
        history, label = snapshot["device_traces"][self._card], ""
        counted = (entry for entry in history if entry["action"] in ("alloc", "free_requested"))
        for place, entry in enumerate(counted):
            entry["user_metadata"] = label = self._from_place.get(place, label)


_labels = _Labels()


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def watch_for_out_of_memory(observer: Callable[[int, int], None]) -> None:
    """It gets the card and the bytes that were asked for, before the error is raised."""
    attach = torch._C._cuda_attach_out_of_memory_observer  # type: ignore[attr-defined]
    attach(lambda card, size, *_: observer(card, size))


def is_allocating_for_an_engine() -> bool:
    """For an observer of OOMs: True if a convolution asked for the workspace of a cuDNN engine.

    torch then catches the error itself, and tries the next engine. Only a workspace goes straight
    from the operator to the allocator; a tensor comes through `empty`. False where the C++ stack
    has no names.
    """
    innermost = re.search(r": (at::[\w:]+)\(", get_cpp_backtrace())
    return innermost is not None and "convolution" in innermost[1]
