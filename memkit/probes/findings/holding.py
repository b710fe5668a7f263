"""Says what holds memory that grows, and derives the cure from that."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from memkit.common.sizes import format_bytes
from memkit.probes.attribution.holders import Holder, Survey

_MOST_OF_IT = 0.5
UNKNOWN_HOLDER = "No Python name was found that holds it"


class Explanation(NamedTuple):
    text: str
    share: float = 1.0  # of the bytes, that the cure frees
    graph_address: int | None = None  # of a tensor that is kept with its graph


def by_name(holders: Collection[Holder]) -> dict[str, list[Holder]]:
    """The name that holds the most comes first."""
    groups = defaultdict(list)
    for holder in holders:
        groups[holder.name].append(holder)
    return dict(sorted(groups.items(), key=lambda item: -bytes_held(item[1])))


def bytes_held(holders: Collection[Holder]) -> int:
    return sum({holder.address: holder.storage_bytes for holder in holders}.values())


def explain(
    found: Survey | None, sizes: dict[int, int], may_be_graphs: bool, cure: str
) -> Explanation:
    """`sizes` are those of the kept blocks that were alive then, by address.

    `cure` is for whole tensors that are kept for their own sake.
    """
    if found is None or not sizes:
        return Explanation(UNKNOWN_HOLDER)
    direct = [holder for holder in found.holders if holder.address in sizes]
    groups = by_name(direct)
    if bytes_held(direct) > _MOST_OF_IT * sum(sizes.values()):
        name, holders = next(iter(groups.items()))
        first, used = holders[0], sum(holder.own_bytes for holder in holders) / bytes_held(holders)
        subject = f"The {first.container} `{name}`" if first.container else f"`{name}`"
        if used > _MOST_OF_IT:
            graphs = ", with their graphs" if first.has_graph else ""
            return Explanation(f"{subject} holds them{graphs}. {cure}")
        text = (
            f"{subject} holds views of {format_bytes(first.own_bytes)}, and each keeps its whole "
            f"storage of {format_bytes(first.storage_bytes)}. Keep a .clone() of the view"
        )
        return Explanation(text + " after .detach()" * first.has_graph, 1 - used)
    with_graphs = [holder for holder in found.holders if holder.has_graph]
    if not (may_be_graphs and with_graphs):
        return Explanation(UNKNOWN_HOLDER)
    keeper = max(with_graphs, key=lambda holder: found.nodes[holder.name])
    others = [count for name, count in found.nodes.items() if name != keeper.name]
    # A name that has one round's graph is no cause, and one such name is there in most loops.
    is_a_container = sum(holder.name == keeper.name for holder in with_graphs) > 1
    if not is_a_container and others and found.nodes[keeper.name] <= max(others):
        return Explanation(UNKNOWN_HOLDER)
    text = (
        f"`{keeper.name}` holds results with their autograd graphs, and so all their activations. "
        "Keep their .item() or .detach() instead"
    )
    return Explanation(text, graph_address=keeper.address)
