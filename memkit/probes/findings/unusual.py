"""What sets the peak's step apart, and savings that are switched on and do nothing."""

from collections.abc import Iterator
from dataclasses import asdict
from statistics import median

from memkit.common.sizes import format_bytes
from memkit.probes.attribution.replay import Block
from memkit.probes.callers import Site
from memkit.probes.findings.evidence import Evidence, main_source, total, within_library
from memkit.records.attribution import Finding
from memkit.records.measurement import TRAINING_PHASES

_UNUSUAL_INPUT, _UNUSUAL_SHARE = 2, 0.2


def unusual_step(seen: Evidence) -> Iterator[Finding]:
    typical, history = seen.typical, seen.history
    if typical is None or seen.phase not in TRAINING_PHASES or not history.is_whole:
        return
    if not seen.matters(extra := history.peak - typical.peak - seen.made_up_bytes, _UNUSUAL_SHARE):
        return
    text = f"step {history.step:,} is unusual: a typical one takes {format_bytes(typical.peak)}"
    made = [block for block in seen.alive if block.born >= history.start and not block.is_claimed]
    if typical.input_ratio >= _UNUSUAL_INPUT:
        message = (
            f"{text}, for {typical.inputs}, and this one's input is {typical.inputs_at_peak}. Cap "
            "the length or size of a sample, or give long ones a smaller batch"
        )
        yield Finding("long-batch", extra, main_source(made), message)
    elif seen.first_step and history.step > 1:
        usual = {(block.site, block.library_site) for block, _ in seen.first_step.changes}
        new = [block for block in made if (block.site, block.library_site) not in usual]
        if total(new) > extra / 2:
            message = f"{text}. This line{within_library(new)} made nothing in the first step"
            yield Finding("unusual-step", min(extra, total(new)), main_source(new), message)


def compile_fallback(seen: Evidence) -> Iterator[Finding]:
    for site, reason in seen.fallbacks.items():
        made = seen.history.made()
        within = {block.site for block in made if site and _was_made_under(block, site)} | {site}
        blocks = [block for block in seen.alive if block.site in within and not block.is_claimed]
        size = min(total(blocks), seen.history.peak - (seen.typical.peak if seen.typical else 0))
        if seen.matters(size):
            cure = ". Raise that limit, or compile with dynamic=True" if "reached" in reason else ""
            message = f"this compiled call fell back to eager, since {reason}{cure}"
            yield Finding("compile-fallback", size, str(site) if site else None, message)


def _was_made_under(block: Block, site: Site) -> bool:
    return any((each["filename"], each["line"]) == site[:2] for each in block.record["frames"])


def idle_checkpointing(seen: Evidence) -> Iterator[Finding]:
    switch = seen.settings.checkpointing
    if switch is None or seen.has_recomputed:
        return
    kept = [
        block
        for block in seen.alive
        if block.freed_in_backward and block.kind == "activations" and block.is_from_a_forward
        if block.module.startswith(switch.names)
    ]
    if not kept:
        return
    # With it, each block keeps its input, and one block at a time all its activations.
    inputs = switch.blocks * int(median(block.requested for block in kept))
    if seen.matters(size := total(kept) - total(kept) // switch.blocks - inputs):
        message = "gradient checkpointing is switched on, but no backward has recomputed anything"
        if switch.is_in_eval_mode:
            message += (
                ": the model is in eval mode, where its library skips that. Call model.train()"
            )
        yield Finding("idle-checkpointing", size, main_source(kept), message)


def gathered_state(seen: Evidence) -> Iterator[Finding]:
    blocks = [block for block in seen.alive if block.kind == "saved_state"]
    others = [size or 0 for name, size in asdict(seen.phase_peaks).items() if name != "saving"]
    if blocks and seen.matters(size := seen.history.peak - max(others)):
        message = f"a save makes {format_bytes(total(blocks))} of copies on the card"
        if seen.sharded_over > 1:
            message += (
                ", as it gathers the whole state from its shards. Ask for it with "
                "offload_to_cpu=True (FSDP2: cpu_offload=True), or save a sharded state dict"
            )
        yield Finding("gathered-state", size, main_source(blocks), message)
