"""Gives a kind to each block that no module or optimizer has claimed, by when it came and went."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from torch.nn.parallel import distributed

from memkit.probes.attribution.origins import AUTOCAST_CACHE, makes_graph_nodes
from memkit.probes.attribution.replay import Block, ModelCall

_DDP = distributed.__file__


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
    if block.freed:
        return "temporaries"
    if frames and frames[0]["filename"] == _DDP:
        return "gradients"  # its buckets, which Python cannot see
    if block.stream != main_stream:
        return "transfer_buffers"
    if phase == "backward":
        # It outlives its backward, as a gradient does that FSDP has not yet sharded.
        block.is_loose_gradient = not frames or "grad" in frames[0]["name"]
        return "gradients" if block.is_loose_gradient else "other"
    return "activations" if block.is_from_a_forward or phase == "forward" else "other"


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
            block.kind = "activations" if outlived == 1 or is_saved else "other"


def kind_in_mid_step(block: Block) -> str:
    """For the moment of an OOM, when it is not yet known what will be kept."""
    if block.is_from_a_forward or (block.record["frames"] and makes_graph_nodes(block.site)):
        return "activations"
    return "temporaries" if block.record.get("forward_frames") else "other"
