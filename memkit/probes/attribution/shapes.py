"""Learns the shapes of large tensors. The allocator's history has only their sizes."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memkit.common.sizes import MIB
from memkit.compat.autograd import node_outputs, node_traceback
from memkit.probes.attribution.origins import origin_of
from memkit.probes.attribution.replay import Block

_SMALLEST = MIB
_MOST_KEPT = 20_000
_NORMALISING = ("LogSoftmax", "Logsumexp")


class Shape(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]


class Shapes:
    def __init__(self) -> None:
        self._known: dict[tuple[Hashable, int], Shape] = {}  # by a line, module or note, and bytes
        self.logits: set[tuple[int, ...]] = set()  # what a loss has normalised

    def of(self, block: Block) -> Shape | None:
        places = block.library_site or block.site, block.module, block.note
        return next(filter(None, (self._known.get((p, block.requested)) for p in places)), None)

    def note_output(self, module: str, output: Any) -> None:
        first = output[0] if type(output) is tuple and output else output
        if type(first) is Tensor and first.layout is torch.strided and not first.is_nested:
            self.note([module], Shape(first.dtype, tuple(first.shape)))

    def note_graph(self, roots: Iterable[Any]) -> None:
        """A node knows its line and its outputs. Its backward makes gradients like its inputs."""
        waiting: list[tuple[Any, int, Hashable, str]]
        waiting = [(root.grad_fn, 0, None, "") for root in roots if isinstance(root, Tensor)]
        seen: dict[Any, tuple[Hashable, str, list[Any]]] = {}
        edges: set[Hashable] = set()
        while waiting:
            node, index, reader, reader_name = waiting.pop()
            if node is None:
                continue
            if node not in seen:
                origin = origin_of(node_traceback(node))
                place: Hashable = origin.library_site or origin.site
                name = type(node).__name__
                seen[node] = place, name, node_outputs(node)
                waiting += [(other, at, place, name) for other, at in node.next_functions]
            place, _, outputs = seen[node]
            output = outputs[index] if index < len(outputs) else None
            if output and (edge := (place, reader, reader_name, output)) not in edges:
                edges.add(edge)  # a model's layers repeat
                self.note([place, reader], shape := Shape(*output))
                if reader_name.startswith(_NORMALISING) and shape.sizes and all(shape.sizes):
                    self.logits.add(shape.sizes)

    def note(self, places: list[Hashable], shape: Shape) -> None:
        size = math.prod(shape.sizes) * shape.dtype.itemsize
        if size >= _SMALLEST and len(self._known) < _MOST_KEPT:
            for place in places:
                self._known.setdefault((place, size), shape)
