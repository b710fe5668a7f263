"""Memory that is held twice, or after its last use."""

from collections.abc import Iterator

from memkit.common.sizes import format_bytes
from memkit.probes.attribution.replay import Block
from memkit.probes.attribution.totals import peak_without
from memkit.probes.findings.evidence import Evidence, main_source, total
from memkit.probes.findings.holding import by_name
from memkit.records.attribution import Finding


def _backwards(seen: Evidence) -> list[tuple[int, int]]:
    """When each starts and ends."""
    history = seen.history
    starts = [0, *(end for end, _ in history.phases)]
    spans = zip(starts, history.phases, strict=False)
    return [(history.start + s, history.start + e) for s, (e, name) in spans if name == "backward"]


def _saved_without(seen: Evidence, gone_from: dict[Block, int]) -> int:
    return peak_without(seen.history, {}) - peak_without(seen.history, gone_from)


def gradient_buckets(seen: Evidence) -> Iterator[Finding]:
    if not seen.settings.copies_gradients:
        return
    buckets = [b for b in seen.alive if b.kind == "gradients" and not b.is_claimed]
    blocks = (*seen.history.before, *seen.history.made())
    gradients = {b: seen.history.start for b in blocks if b.kind == "gradients" and b.is_claimed}
    if seen.matters(size := min(total(buckets), _saved_without(seen, gradients))):
        message = (
            f"DDP holds the gradients twice: in .grad, and in {format_bytes(total(buckets))} of "
            "buckets. Pass gradient_as_bucket_view=True"
        )
        yield Finding("gradient-buckets", size, main_source(buckets), message)


def old_gradients(seen: Evidence) -> Iterator[Finding]:
    """Those of the step before, which this one clears only after its forward."""
    if not (backwards := _backwards(seen)):
        return
    old = [
        block
        for block in seen.history.before
        if block.kind == "gradients" and block.is_claimed
        if block.died is not None and seen.time <= block.died <= backwards[0][0]
    ]
    if old and seen.matters(size := _saved_without(seen, dict.fromkeys(old, seen.history.start))):
        message = (
            "the last step's gradients are cleared only after this step's forward. Call "
            "zero_grad() right after optimizer.step()"
        )
        yield Finding("old-gradients", size, main_source(old), message)


def kept_result(seen: Evidence) -> Iterator[Finding]:
    """What a forward has made, and a name still holds when its backward has freed the graph."""
    history, backwards = seen.history, _backwards(seen)
    end = history.start + len(history.changes)
    found = next((each for each in seen.surveys.every if each.time == end), None)
    if found is None or not backwards or not history.is_whole:
        return
    made = history.made()
    left = {b.address: b for b in made if b.kind == "activations" and (b.died or end) >= end}
    named = by_name([h for h in found.holders if h.address in left and h.has_graph])
    for name, holders in list(named.items())[:1]:
        blocks = [left[holder.address] for holder in holders]
        # The same name held the last step's until this one's forward gave it another.
        sites = {block.site for block in blocks}
        earlier = [
            b for b in history.before if b.site in sites and not b.is_claimed and b.died is not None
        ]
        gone = dict.fromkeys(earlier, history.start) | dict.fromkeys(blocks, backwards[-1][1])
        if seen.matters(size := _saved_without(seen, gone)):
            message = (
                f"`{name}` holds {format_bytes(total(set(blocks)))} of what forward returned after "
                "backward has used it, until the next forward has ended. Delete it after its use"
            )
            yield Finding("kept-result", size, main_source(blocks), message)
