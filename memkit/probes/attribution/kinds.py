"""Gives a kind to each block that no module or optimizer has claimed, by when it came and went."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torch.nn import modules
from torch.nn.parallel import distributed

from memkit.integrations import libraries
from memkit.probes.attribution.origins import AUTOCAST_CACHE, makes_graph_nodes
from memkit.probes.attribution.replay import Block, ModelCall
from memkit.records.measurement import INFERENCE_PHASES

_DDP = distributed.__file__
_KEPT_IN = {
    "second_order": "second_order_graph",
    "saving": "saved_state",
    **dict.fromkeys(INFERENCE_PHASES, "evaluation_buffers"),
}
_OWN_EVENTS = 8  # the operator that makes the length allocates and frees a few blocks
_WIDEST_ROW = 256  # a short length divides many sizes by chance
_MODULES = os.path.dirname(modules.__file__)
_LOADERS = tuple(str(Path(file)) for library in libraries() for file in library.loading_files)


def classify(changes: Sequence[tuple[Block, bool]], phase: str, main_stream: int) -> None:
    """For the changes of one phase, at its end. A claim can still overrule it."""
    for block, came in changes:
        if not came:
            block.freed_in_backward = phase == "backward"
            _correct_on_release(block)
        elif block.kind == "other":
            block.kind = _kind_at_end_of_phase(block, phase, main_stream)


def _kind_at_end_of_phase(block: Block, phase: str, main_stream: int) -> str:
    frames = block.record["frames"]
    if phase == "backward" and block.is_from_a_forward:  # checkpointing's second one
        return "activations"
    if phase == "setup" and any(map(_moves_weights, frames)):  # even those that are replaced
        return "parameters"
    if block.freed:
        return "temporaries"
    if phase in _KEPT_IN and not block.is_from_a_forward:
        return _KEPT_IN[phase]
    if frames and frames[0]["filename"] == _DDP:
        return "gradients"  # its buckets, which Python cannot see
    if block.stream != main_stream:
        return "transfer_buffers"
    if phase == "backward":
        # It outlives its backward, as a gradient does that FSDP has not yet sharded.
        block.is_loose_gradient = not frames or "grad" in frames[0]["name"]
        return "gradients" if block.is_loose_gradient else "other"
    return "activations" if block.is_from_a_forward or phase == "forward" else "other"


def _moves_weights(frame: Mapping[str, str]) -> bool:
    """`to` and `cuda` of a module, one of torch's constructors, or a library's loader."""
    is_a_modules = frame["name"] in ("convert", "<lambda>", "__init__")
    return (is_a_modules and frame["filename"].startswith(_MODULES)) or frame["filename"].endswith(
        _LOADERS
    )


def mark_made_up_sizes(history_blocks: Sequence[Block], lengths: Sequence[tuple[int, int]]) -> None:
    """Blocks that are a multiple of a made-up length, from lines that ran only after it was made.

    `lengths` have their times, which are those at which their own block was there.
    """
    for time, length in lengths:
        earlier = {(b.site, b.library_site) for b in history_blocks if b.born < time - _OWN_EVENTS}
        for block in history_blocks:
            is_late = block.born >= time - _OWN_EVENTS
            if (
                is_late
                and block.requested % length == 0
                and (block.site, block.library_site) not in earlier
            ):
                block.has_made_up_size |= block.requested // length <= _WIDEST_ROW * length


def _correct_on_release(block: Block) -> None:
    if block.is_claimed:
        return
    if block.release_note == AUTOCAST_CACHE:
        block.kind = "autocast_cache"
    elif block.freed_in_backward and block.kind == "other":  # so autograd had saved it
        block.kind = "activations"


def classify_what_is_held(blocks: Iterable[Block], calls: Sequence[ModelCall]) -> None:
    """What is freed within its phase is no temporary if it has outlived a call of a model."""
    ends = [call.end for call in calls]
    for block in blocks:
        if block.kind != "temporaries" or not calls:
            continue
        first = bisect_left(ends, block.born + 1)
        outlived = bisect_left(ends, (block.died or 0) + 1) - first
        if outlived > 0:
            is_saved = calls[first].builds_graph and makes_graph_nodes(block.site)
            held = "evaluation_buffers" if block.phase in INFERENCE_PHASES else "other"
            is_an_input = outlived == 1 and held == "other"
            block.kind = (
                "activations"
                if is_an_input or is_saved or (outlived == 1 and block.is_from_a_forward)
                else held
            )


def kind_in_mid_step(block: Block) -> str:
    """For the moment of an OOM, when it is not yet known what will be kept."""
    if block.is_from_a_forward or (block.record["frames"] and makes_graph_nodes(block.site)):
        return "activations"
    return "temporaries" if block.record.get("forward_frames") else "other"
