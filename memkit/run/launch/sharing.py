"""Adds up what processes that run at once take of one card."""

from collections.abc import Sequence
from dataclasses import replace

from memkit.catalog.gpus import GpuProfile
from memkit.common.sizes import format_bytes
from memkit.records.caveats import Caveat, CaveatKind
from memkit.worker.protocol import CardUse, Result


def with_its_cards_others(result: Result, everyone: Sequence[Result], gpu: GpuProfile) -> Result:
    """Its peaks become those of its card, if others used that too. Each has a context there."""
    own = max((use for use in result.cards if use.is_its_own), key=_allocated, default=None)
    if own is None or result.memory is None:
        return result
    sharers = [(each, use) for each in everyone for use in each.cards if use.card == own.card]
    # Those that are alive at once are so when the last of them starts.
    starts = [each.lifetime[0] for each, _ in sharers if _is_alive(result, each.lifetime[0])]
    groups = ([use for each, use in sharers if _is_alive(each, start)] for start in starts)
    uses = max(groups, key=lambda group: sum(map(_allocated, group)), default=[])
    if len(uses) < 2:
        return result
    allocated, reserved = sum(map(_allocated, uses)), sum(use.reserved for use in uses)
    room = gpu.memory - len(uses) * gpu.context
    kind = CaveatKind.SEVERAL_PROCESSES
    if reserved > room:
        # What a process has given back to the card, it may not have held while another peaked.
        highest = max(uses, key=_allocated)
        surely = sum(min(use.allocated, use.kept) for use in uses if use is not highest)
        is_too_much = highest.allocated + surely > room
        kind = CaveatKind.CROWDED_CARD if is_too_much else CaveatKind.TIGHT_CARD
    visitors = sum(not use.is_its_own for use in uses)
    who = f"{len(uses)} processes use one card at once"
    if visitors:
        who += (
            f", {visitors} of them ranks of other cards, as after torch.load without map_location"
        )
    message = (
        f"{who}; together they allocate {format_bytes(allocated)} and reserve "
        f"{format_bytes(reserved)}, and each has a context of {format_bytes(gpu.context)}"
    )
    return replace(
        result,
        memory=replace(result.memory, peak_allocated=allocated, peak_reserved=reserved),
        contexts=len(uses),
        caveats=(Caveat(kind, message), *result.caveats),
    )


def _allocated(use: CardUse) -> int:
    return use.allocated


def _is_alive(result: Result, time: float) -> bool:
    return result.lifetime[0] <= time <= result.lifetime[1]
