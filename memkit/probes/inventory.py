"""What a model and its optimizer keep resident."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from memkit.common.sizes import format_bytes
from memkit.compat.modules import packed_weights
from memkit.probes.storages import plain_tensors, span, storage_bytes, storage_key, tensors_in
from memkit.techniques import CompactCounterLinear


@dataclass(frozen=True)
class MemoryReport:
    """Counts are of logical elements; bytes are of the storages behind them, each taken once."""

    parameters: int
    parameter_bytes: int
    trainable_parameters: int
    trainable_parameter_bytes: int
    buffers: int
    buffer_bytes: int
    gradients: int
    gradient_bytes: int
    optimizer_state: int
    optimizer_state_bytes: int
    total_bytes: int
    counter_weights: int = 0  # their bytes are among the buffers
    by_device: Mapping[str, MemoryReport] = field(default_factory=dict)

    @property
    def persistent_bytes(self) -> int:
        return self.parameter_bytes + self.buffer_bytes

    @property
    def packed_counter_bytes(self) -> int:
        """What the counter weights take at 6 bits each."""
        return self.counter_weights * 3 // 4

    @property
    def dense_adam_bytes(self) -> int:
        """A rule of thumb for the same weights in fp32, with gradients and Adam's two moments."""
        return 16 * (self.counter_weights + self.parameters)

    def __str__(self) -> str:
        lines = []
        for device, part in self.by_device.items() or [("all", self)]:
            lines.append(f"{device}: {format_bytes(part.total_bytes)}")
            lines += [
                _row("parameters", part.parameters, part.parameter_bytes),
                _row("  trainable", part.trainable_parameters, part.trainable_parameter_bytes),
                _row("buffers", part.buffers, part.buffer_bytes),
                _row("gradients", part.gradients, part.gradient_bytes),
                _row("optimizer state", part.optimizer_state, part.optimizer_state_bytes),
            ]
        if self.counter_weights:
            weights = self.counter_weights + self.parameters
            lines += [
                "with counter layers",
                _row("persistent", weights, self.persistent_bytes),
                _row("counters, 6 bits", self.counter_weights, self.packed_counter_bytes),
                _row("if dense + Adam", weights, self.dense_adam_bytes),
            ]
        return "\n".join(lines)


def _row(label: str, count: int, size: int) -> str:
    return f"  {label:<16}{count:>16,}{format_bytes(size):>13}"


def memory_report(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> MemoryReport:
    """Takes stock as things stand: most optimizers have no state before their first step."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"memory_report takes an nn.Module, not {type(model).__name__}")
    if optimizer is not None and not hasattr(optimizer, "state"):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    packed = tensors_in([packed_weights(module) for module in model.modules()])
    parameters = [*model.parameters(), *packed]
    if any(nn.parameter.is_lazy(parameter) for parameter in parameters):
        raise ValueError("the model has lazy parameters with no size yet; run one forward first")
    kinds = (
        parameters,
        [parameter for parameter in parameters if parameter.requires_grad],
        list(model.buffers()),
        [parameter.grad for parameter in parameters if parameter.grad is not None],
        list(tensors_in(list(optimizer.state.values()))) if optimizer is not None else [],
    )
    places = {_place(part) for kind in kinds for tensor in kind for part in plain_tensors(tensor)}
    counters = [layer for layer in model.modules() if isinstance(layer, CompactCounterLinear)]
    by_device = {place: _summarize(kinds, counters, place) for place in sorted(places)}
    return replace(_summarize(kinds, counters, None), by_device=by_device)


def _place(tensor: Tensor) -> str:
    """bitsandbytes presents unified memory as a CPU tensor with a flag."""
    return "managed" if getattr(tensor, "is_paged", False) else str(tensor.device)


def _summarize(
    kinds: Iterable[list[Tensor]], counters: list[CompactCounterLinear], place: str | None
) -> MemoryReport:
    figures: list[int] = []
    everything: list[Tensor] = []
    for kind in kinds:
        parts = [p for t in kind for p in plain_tensors(t) if place in (None, _place(p))]
        here = [t for t in kind if place in (None, _place(next(plain_tensors(t), t)))]
        figures += [_count_elements(here), storage_bytes(parts)]
        everything += parts
    weights = sum(
        c.in_features * c.out_features for c in counters if place in (None, _place(c.state))
    )
    return MemoryReport(*figures, storage_bytes(everything), weights)  # type: ignore[arg-type, call-arg]


def _count_elements(tensors: list[Tensor]) -> int:
    """Tied tensors and overlapping views count once."""
    views: defaultdict[object, list[Tensor]] = defaultdict(list)
    encoded: dict[object, int] = {}
    for tensor in tensors:
        first, *others = [*plain_tensors(tensor)] or [tensor.new_empty(0, device="meta")]
        if first is tensor and not others:
            views[storage_key(tensor), tensor.dtype].append(tensor)
        else:
            # A 4-bit bitsandbytes weight has the shape of its packed bytes.
            shape = getattr(getattr(tensor, "quant_state", None), "shape", tensor.shape)
            encoded[storage_key(first), first.storage_offset()] = torch.Size(shape).numel()
    return sum(encoded.values()) + sum(map(_covered, views.values()))


def _covered(views: list[Tensor]) -> int:
    """Elements of one storage that its views reach; an upper bound if gapped views overlap."""
    distinct = {(view.storage_offset(), view.shape, view.stride()): view for view in views}
    reached = end = 0
    for (start, _, _), view in sorted(distinct.items(), key=lambda item: item[0]):
        stop = int(start) + span(view)
        reached += max(0, stop - max(int(start), end))
        end = max(end, stop)
    return min(reached, sum(view.numel() for view in distinct.values()))
