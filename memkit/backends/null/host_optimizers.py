"""Leaves out the arithmetic of an optimizer that steps offloaded weights on the CPU.

Their gradients come from the null device, so its results would mean nothing, and for a large model
it would take minutes and all of this machine's RAM. Its tensors are still allocated, and counted.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from memkit.backends.null.host_weights import LARGE_BYTES
from memkit.compat import dispatcher
from memkit.compat.compiler import is_under_compiler
from memkit.probes.events import (
    Events,
    UpdateEnded,
    UpdateStarted,
)
from memkit.probes.storages import plain_tensors


def has_offloaded_gradients(optimizer: Any) -> bool:
    """A large gradient in pinned memory has come from the card."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    gradients = (weight.grad for weight in weights if weight.is_cpu and weight.grad is not None)
    parts = (part for gradient in gradients for part in plain_tensors(gradient))
    return any(part.nbytes >= LARGE_BYTES and part.is_pinned() for part in parts)


def skip_arithmetic_of_host_optimizers(
    events: Events, is_on_host: Callable[[Any], bool] = lambda optimizer: True
) -> None:
    during_steps = ExitStack()

    def before(event: UpdateStarted) -> None:
        # A closure runs forward and backward, whose memory a dispatch mode would change.
        if is_on_host(event.optimizer) and not (event.has_closure or is_under_compiler()):
            during_steps.enter_context(_AllocatesOnly())  # type: ignore[no-untyped-call]

    events.subscribe({UpdateStarted: before, UpdateEnded: lambda _: during_steps.close()})


class _AllocatesOnly(dispatcher.Mode):
    def __torch_dispatch__(
        self, operator: dispatcher.Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes here again with its shards
        kwargs = kwargs or {}
        if not _computes_on_large_host_tensors(operator, args, kwargs):
            return operator(*args, **kwargs)
        originals: dict[int, Tensor] = {}

        def to_meta(tensor: Tensor) -> Tensor:
            twin = _empty_as(tensor, "meta")
            originals[id(twin)] = tensor
            return twin

        def to_host(twin: Tensor) -> Tensor:
            if id(twin) in originals:  # it was changed in place
                return originals[id(twin)]
            made = _empty_as(twin, "cpu")
            return made if made.nbytes >= LARGE_BYTES else made.fill_(1)  # a norm to divide by

        meta_args, meta_kwargs = _map_tensors(to_meta, (args, kwargs))
        if "device" in meta_kwargs:
            meta_kwargs["device"] = torch.device("meta")
        try:
            shapes = operator(*meta_args, **meta_kwargs)
        except (NotImplementedError, RuntimeError):  # only a real run can tell its result's shape
            return operator(*args, **kwargs)
        return _map_tensors(to_host, shapes)


def _computes_on_large_host_tensors(operator: dispatcher.Operator, args: Any, kwargs: Any) -> bool:
    changes_only_a_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    stays_on_the_host = str(kwargs.get("device") or "cpu") == "cpu" and not kwargs.get("pin_memory")
    if changes_only_a_view or not stays_on_the_host:
        return False
    tensors: list[Tensor] = []
    _map_tensors(tensors.append, (args, kwargs))
    are_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu for each in tensors)
    return are_plain and any(each.nbytes >= LARGE_BYTES for each in tensors)


def _empty_as(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _map_tensors(change: Callable[[Tensor], object], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_tensors(change, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(change, each) for each in value])
    return change(value) if isinstance(value, Tensor) else value
