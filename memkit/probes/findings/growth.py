"""Memory that grows from step to step, or in any loop within a step."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise

from memkit.common.sizes import KIB, format_bytes
from memkit.probes.attribution.holders import Survey
from memkit.probes.attribution.origins import makes_graph_nodes
from memkit.probes.attribution.replay import Block
from memkit.probes.findings.evidence import Evidence, main_source, total, within_library
from memkit.probes.findings.holding import Explanation, explain
from memkit.records.attribution import Finding

_LEAST_LEAK = 32 * KIB  # a step; a list of losses stays below it
_FEWEST_ROUNDS = 4
_GROWING_SHARE = 0.8  # of a loop's rounds
_KEEP_LESS = "Keep only what is needed, and move that to the host with .cpu() or .item()"
_FEWER_ROUNDS = (
    "It is made anew, and longer, in each round, as a key-value cache is: generate fewer tokens, "
    "or for a smaller batch"
)


def leak_between_steps(seen: Evidence) -> Iterator[Finding]:
    each = sum(line.bytes for line in seen.leaks)
    if each >= _LEAST_LEAK:
        places, found = {line.place for line in seen.leaks}, seen.surveys.latest
        kept = [b for b in seen.surveys.blocks if str(b.site) in places and not b.is_claimed]
        why = _explain(found, kept)
        message = (
            f"a leak: {format_bytes(each)} more of what this line makes stays allocated after each "
            f"step, so a longer run will run out of memory. {why.text}"
        )
        size = round(each * seen.leaking_steps * why.share)
        yield Finding("leak", size, seen.leaks[0].place, message)


def _explain(found: Survey | None, kept: Sequence[Block], cure: str = _KEEP_LESS) -> Explanation:
    may_be_graphs = total(b for b in kept if makes_graph_nodes(b.site)) > total(kept) / 2
    return explain(found, {b.address: b.requested for b in kept}, may_be_graphs, cure)


def growth_in_a_loop(seen: Evidence) -> Iterator[Finding]:
    # What backward uses was kept for a reason.
    blocks = [
        block
        for block, came in seen.history.changes
        if came and not (block.is_claimed or block.freed_in_backward or block.is_loose_gradient)
        if block.kind
        not in ("autocast_cache", "library_workspace", "transfer_buffers", "saved_state")
        if not block.has_made_up_size
    ]
    loops = (_grown(rounds, own, seen) for rounds, own in _loops(seen, blocks))
    size, rounds, kept = max(loops, key=lambda loop: loop[0], default=(0, 0, []))
    if not seen.matters(size):
        return
    found, then = _survey_of(kept, seen)
    why = _explain(
        found, then, _FEWER_ROUNDS if _is_made_anew_each_round(kept, seen) else _KEEP_LESS
    )
    source = main_source(kept)
    if why.graph_address is None:
        for block in (block for block in kept if block.kind == "temporaries"):
            block.kind = "other"
    else:
        assert found is not None
        keepers = [b for b in _alive_at(found.time, seen) if b.address == why.graph_address]
        source = main_source(keepers) or source
    growth = f"memory grows by {format_bytes(size // rounds)} in each of {rounds} rounds of a loop"
    yield Finding(
        "leak", round(size * why.share), source, f"{growth}{within_library(kept)}. {why.text}"
    )


def _alive_at(time: int, seen: Evidence) -> list[Block]:
    return [b for b in seen.history.made() if b.born < time and (b.died is None or b.died >= time)]


def _survey_of(kept: Sequence[Block], seen: Evidence) -> tuple[Survey | None, list[Block]]:
    """The one that was taken while most of such blocks were alive, and those."""
    sites, history = {(b.site, b.library_site) for b in kept}, seen.history
    pairs = [
        (
            each,
            [
                b
                for b in _alive_at(each.time, seen)
                if (b.site, b.library_site) in sites and not b.is_claimed
            ],
        )
        for each in seen.surveys.every
        if history.start <= each.time <= history.start + len(history.changes)
    ]
    return max(pairs, key=lambda pair: total(pair[1]), default=(None, []))


def _is_made_anew_each_round(kept: Sequence[Block], seen: Evidence) -> bool:
    calls = [call for call in seen.history.calls if call.start < seen.time]
    since = calls[-2].start if len(calls) > 1 else seen.time
    return total(b for b in kept if b.is_from_a_forward and b.born >= since) > total(kept) * 0.9


def _loops(seen: Evidence, blocks: list[Block]) -> Iterator[tuple[list[int], list[Block]]]:
    """When each round of a loop begins, and the blocks that it may have kept."""
    by_model: dict[int, list[int]] = defaultdict(list)
    for call in seen.history.calls:
        by_model[call.model].append(call.start)
    yield from ((starts, blocks) for starts in by_model.values())
    # Without a model, a round is another allocation by the same line. Set-up and the first step
    # make weights and optimizer state in that way.
    if seen.history.step > 1 or not seen.steps:
        frees = list(accumulate(not came for _, came in seen.history.changes))
        by_line: dict[Hashable, list[Block]] = defaultdict(list)
        for block in blocks:
            if (
                block.record["frames"]
                and not _is_part_of_a_copy(block)
                and not block.is_from_a_forward
                and block.phase != "optimizer"
            ):
                by_line[block.site, block.library_site].append(block)
        for own in by_line.values():
            # With nothing freed between them, they are one call's, or a list that is being loaded.
            firsts = {frees[block.born - seen.history.start]: block for block in reversed(own)}
            yield sorted(block.born for block in firsts.values()), own


def _is_part_of_a_copy(block: Block) -> bool:
    """Of a model, as to keep the best one. That is one call, although it loops."""
    return any(frame["name"] == "deepcopy" for frame in block.record["frames"])


def _grown(rounds: list[int], blocks: list[Block], seen: Evidence) -> tuple[int, int, list[Block]]:
    """By how much the rounds before the peak have grown, how many did, and what is left of it."""
    rounds = [time for time in rounds if time <= seen.time]
    if len(rounds) < _FEWEST_ROUNDS:
        return 0, 0, []
    changes = [0] * (len(rounds) + 1)
    for block in blocks:
        changes[bisect_right(rounds, block.born)] += block.requested
        if block.died is not None:
            changes[bisect_right(rounds, block.died)] -= block.requested
    # Only the last run of rounds counts, since the same model may have been trained before.
    levels = list(accumulate(changes[:-1]))
    lowest = min(range(len(levels)), key=lambda index: (levels[index], -index))
    steps = [after - before for before, after in pairwise(levels[lowest:])]
    growing = sum(step > 0 for step in steps)
    if growing < max(_FEWEST_ROUNDS - 1, _GROWING_SHARE * len(steps)):
        return 0, 0, []
    # The first round may leave its result in a variable, which later ones only replace.
    size = sum(steps[1:])
    last = rounds[-1]
    kept = [b for b in blocks if rounds[lowest] <= b.born < last and (b.died or last) >= last]
    return (size, len(steps) - 1, kept) if kept else (0, 0, [])
