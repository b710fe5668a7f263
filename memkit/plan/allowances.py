"""Finds out whether a run has room for its allowances, by taking them off the card.

Headroom alone cannot tell. The allocator keeps freed blocks while there is room, and cuDNN's
workspaces can double what it reserves that way; it gives them back when memory is short.
"""

from __future__ import annotations

from dataclasses import replace

from memkit.common.sizes import format_bytes
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Measurement


def _allowed(result: Measurement) -> int:
    return (result.workspace_allowance or 0) + max(result.environment.nccl_allowance or [0])


def memory_for_second_run(result: Measurement) -> int | None:
    """The card's size less the allowances. None if a run on that could not change the answer."""
    if result.status != "ok" or result.has_fitted or result.has_caveat(CaveatKind.OOM_CAUGHT):
        return None
    card = result.environment
    memory = (card.gpu_memory or 0) - _allowed(result)
    least = max((result.peak_allocated or 0) - (result.largest_workspace or 0), 1)
    return memory if least + (card.context_allowance or 0) <= memory else None


def after_second_run(first: Measurement, second: Measurement) -> Measurement:
    """The second if it shows that the batch fits, with its headroom on the whole card."""
    note = Caveat(
        CaveatKind.SET_ASIDE,
        f"measured with the allowances, {format_bytes(_allowed(first))}, taken off the card; with "
        "all of it, torch reserves more and may take larger workspaces",
    )
    environment = replace(second.environment, gpu_memory=first.environment.gpu_memory)
    second = replace(second, environment=environment, caveats=(*second.caveats, note))
    return second if second.has_fitted else first
