"""The list of rules, and those that need only the blocks at the peak."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from memkit.common.sizes import format_bytes
from memkit.integrations import libraries
from memkit.probes.attribution.attention import MATH_ATTENTION
from memkit.probes.attribution.replay import Block
from memkit.probes.findings.evidence import Evidence, main_source, total, within_library
from memkit.probes.findings.fragmentation import fragmentation
from memkit.probes.findings.growth import growth_in_a_loop, leak_between_steps
from memkit.probes.findings.surplus import gradient_buckets, kept_result, old_gradients
from memkit.probes.findings.unusual import (
    compile_fallback,
    gathered_state,
    idle_checkpointing,
    unusual_step,
)
from memkit.records.attribution import Finding

_DOMINATING_SHARE = 1 / 3
_SHIFTED = 1.05  # logits may have a position more than the loss takes
_LOADERS = tuple(str(Path(file)) for library in libraries() for file in library.storing_files)


def find_causes(seen: Evidence) -> tuple[Finding, ...]:
    """The largest first, after any that says why there is so much more than there should be."""
    # A cycle or a graph that is never used is the better explanation of the same growth.
    in_a_loop = [*_reference_cycles(seen)] or [*growth_in_a_loop(seen)] or [*_unused_graph(seen)]
    reasons = [*compile_fallback(seen)] or [*unusual_step(seen)]
    reasons += idle_checkpointing(seen)
    rules = (
        *(leak_between_steps, fragmentation, _autocast_cache, _math_attention, _logits),
        *(_foreach_temporaries, _loaded_checkpoint, _unsharded_gradients, gathered_state),
        *(gradient_buckets, old_gradients, kept_result),
    )
    found = [*in_a_loop, *(finding for rule in rules for finding in rule(seen))]
    if any(finding.kind == "leak" for finding in found):  # it explains a higher step better
        reasons = [finding for finding in reasons if finding.kind != "unusual-step"]
    return *reasons, *sorted(found, key=lambda finding: -finding.bytes)


def _largest(blocks: list[Block], count: int = 1) -> int:
    return sum(sorted((block.requested for block in blocks), reverse=True)[:count])


def _autocast_cache(seen: Evidence) -> Iterator[Finding]:
    blocks = [block for block in seen.alive if block.kind == "autocast_cache"]
    if seen.matters(size := total(blocks) - _largest(blocks)):  # one at a time is needed anyway
        message = (
            "autocast's weight cache keeps a half-precision copy of every weight until its block "
            "ends. Pass cache_enabled=False to torch.autocast, or cast the model itself"
        )
        yield Finding("autocast-cache", size, main_source(blocks), message)


def _math_attention(seen: Evidence) -> Iterator[Finding]:
    blocks = [block for block in seen.alive if block.note.startswith(MATH_ATTENTION)]
    if seen.matters(size := total(blocks)):
        message = (
            f"attention{within_library(blocks)} fell back to the math kernel, which builds the "
            f"whole score matrix. torch's reasons: {blocks[0].note.removeprefix(MATH_ATTENTION)}. "
            "Change that, say by padding the head size to a multiple of 8, or by half precision"
        )
        yield Finding("math-attention", size, main_source(blocks), message)


def _logits(seen: Evidence) -> Iterator[Finding]:
    def copies_of(logits: tuple[int, ...]) -> list[Block]:
        """In any dtype, and with or without the batch folded into the rows."""
        return [
            block
            for block in seen.alive
            if not block.is_claimed and (shape := seen.shapes.of(block))
            if logits[-1] == shape.sizes[-1]
            if 1 <= math.prod(shape.sizes) / math.prod(logits) <= _SHIFTED
        ]

    shape = max(sorted(seen.shapes.logits), key=lambda each: total(copies_of(each)), default=None)
    if shape is not None and seen.matters(total(blocks := copies_of(shape)), _DOMINATING_SHARE):
        message = (
            f"the logits, their fp32 copies and their gradients dominate the peak: {len(blocks)} "
            f"tensors of {list(shape)}, for the loss{within_library(blocks)}. Use a fused linear "
            "cross-entropy, such as Liger's, or compute the loss in chunks"
        )
        yield Finding("logits", total(blocks), main_source(blocks), message)


def _foreach_temporaries(seen: Evidence) -> Iterator[Finding]:
    blocks = [
        block
        for block in seen.alive
        if block.kind == "temporaries" and block.phase == "optimizer" and block.library_site
        if "multi_tensor" in block.library_site.function
    ]
    others = [size or 0 for name, size in asdict(seen.phase_peaks).items() if name != "optimizer"]
    if seen.matters(size := min(total(blocks), seen.history.peak - max(others)), share=0.05):
        message = (
            f"the optimizer's foreach implementation, torch's default, makes "
            f"{format_bytes(total(blocks))} of temporaries at once. Pass fused=True, or "
            "foreach=False"
        )
        yield Finding("foreach-temporaries", size, main_source(blocks), message)


def _unused_graph(seen: Evidence) -> Iterator[Finding]:
    backwards = [
        seen.history.start + end
        for end, name in seen.history.phases
        if name in ("backward", "second_order")
    ]
    calls = [call for call in seen.history.calls if call.builds_graph and call.start < seen.time]
    # A graph that outlives its step may be used in the next.
    may_be_used_later = seen.history.is_whole and any(call.is_training for call in calls[-2:])
    blocks = [
        block
        for block in seen.alive
        if block.kind == "activations" and block.is_from_a_forward and not block.freed_in_backward
        if any(
            call.start <= block.born < call.end <= (block.died or call.end) for call in calls[-2:]
        )
        if block.call not in seen.training_lines and (block.freed or not may_be_used_later)
        if not any(block.born < end <= (block.died or end) for end in backwards)
    ]
    # Without a graph a layer still has its input and its output.
    if seen.matters(size := total(blocks) - _largest(blocks, 2)):
        message = (
            "this call builds an autograd graph that no backward uses, as an evaluation does "
            "without torch.no_grad(). Put it under that, or under torch.inference_mode()"
        )
        source = blocks[0].call or blocks[0].site
        yield Finding("unused-graph", size, source and str(source), message)


def _loaded_checkpoint(seen: Evidence) -> Iterator[Finding]:
    loaded = [
        block
        for block in seen.alive
        if not block.is_claimed
        if any(frame["filename"].endswith(_LOADERS) for frame in block.record["frames"])
    ]
    # Unlike data, it has tensors of the weights' own sizes.
    weights = {block.requested for block in seen.alive if block.kind == "parameters"}
    alike = total(b for b in loaded if {b.requested, b.requested // 2, b.requested * 2} & weights)
    if seen.matters(size := total(loaded), share=0.05) and alike > size / 2:
        message = (
            "a checkpoint that was loaded onto the card stays there, beside the model. Load it "
            'with map_location="cpu", and delete it once it is used'
        )
        yield Finding("loaded-checkpoint", size, main_source(loaded), message)


def _unsharded_gradients(seen: Evidence) -> Iterator[Finding]:
    blocks = [b for b in seen.alive if b.is_loose_gradient and not b.is_claimed]
    blocks = [block for block in blocks if block.kind == "gradients"]
    by_module: Counter[str] = Counter()
    for block in blocks:
        by_module[block.module] = max(by_module[block.module], block.requested)
    # With sync there are their shards, and one layer's whole gradients at a time.
    size = total(blocks) - total(blocks) // seen.sharded_over - sum(by_module.values())
    if seen.matters(size):
        message = (
            f"FSDP holds {format_bytes(total(blocks))} of whole, unsharded gradients, since "
            "gradient sync is off while they accumulate. Sync in every backward: drop no_sync() or "
            "set_requires_gradient_sync(False), or give accelerate sync_each_batch=True"
        )
        yield Finding("unsharded-gradients", size, main_source(blocks), message)


def _reference_cycles(seen: Evidence) -> Iterator[Finding]:
    """Blocks from before the peak's own pass, which were gone after later collections."""
    later = [each for each in seen.collections if each.start >= seen.time]
    if not later:
        return
    history = seen.history
    ends = [history.start + end for end, name in history.phases if name == "backward"]
    starts = [call.start for call in history.calls[:1] + history.calls[-1:]]
    since = max((time for time in (*ends, *starts) if time < seen.time), default=history.start)
    blocks = [
        block
        for block in seen.alive
        if not block.is_claimed and block.born < since
        if any((block.address, block.requested) not in each.survivors for each in later)
        if block.died is None or any(each.start <= block.died < each.time for each in later)
    ]
    if seen.matters(size := min(total(blocks), sum(each.freed for each in later))):
        message = (
            "only a reference cycle keeps these tensors, until Python's garbage collector happens "
            "to run, so the peak depends on when it does. Break the cycle, or call gc.collect()"
        )
        yield Finding("reference-cycle", size, main_source(blocks), message)
