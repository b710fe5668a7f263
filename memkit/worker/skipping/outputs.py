"""Stand-ins for a call's outputs. They take the memory of the real ones, and have no values."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from memkit.backends.null.values.store import EXACT, MADE_UP, UNKNOWN, ValueStore, has_gaps
from memkit.compat.tensors import is_a_view, storage_identity, users_of_storage
from memkit.worker.skipping.arguments import Parts, is_plain, keep_weakly, put_together, take_apart
from memkit.worker.skipping.dimensions import Sizes


class Slot(NamedTuple):
    """One tensor of the outputs."""

    dtype: torch.dtype
    device: torch.device
    dimensions: int
    order: Sizes | None  # of its strides; None if it does not fill a storage of its own
    storage: int  # the first slot that has it
    requires_grad: bool
    is_kept: bool  # by the graph


@dataclass
class Template:
    """Outputs without their sizes. A slot that is a number is that one of the inputs."""

    layout: bytes
    slots: tuple[Slot | int, ...]
    kept_inputs: tuple[int, ...]
    others: list[Callable[[], Any]] = field(compare=False)
    scalars: dict[int, Tensor] = field(compare=False)  # the values of those that had one

    @property
    def has_graph(self) -> bool:
        return any(isinstance(slot, Slot) and slot.requires_grad for slot in self.slots)


class Seen(NamedTuple):
    template: Template
    sizes: Sizes
    storages: list[tuple[weakref.ref[torch.UntypedStorage], int]]  # the new ones, and their bytes


def describe(
    output: Any,
    inputs: Sequence[Tensor],
    kept_inputs: Sizes,
    store: ValueStore,
    on_gradient: Callable[[int, Tensor | None], None],
) -> Seen | None:
    """None if no stand-in would do, as for values that the script can rely on.

    `on_gradient` gets the number of each new tensor that backward reaches, and its gradient.
    """
    if (parts := take_apart(output)) is None or not all(map(is_plain, parts.tensors)):
        return None
    given = {id(tensor): place for place, tensor in enumerate(inputs)}
    new = [tensor for tensor in parts.tensors if id(tensor) not in given]
    sharers = Counter(map(_storage, new))
    if sharers.keys() & map(_storage, inputs):
        return None
    if not all(t.is_cuda and (t.numel() < 2 or store.certainty(t) != EXACT) for t in new):
        return None
    slots: list[Slot | int] = []
    sizes: list[int] = []
    firsts: dict[int, int] = {}
    for place, tensor in enumerate(parts.tensors):
        if id(tensor) in given:
            slots.append(given[id(tensor)])
            continue
        identity, whole = _storage(tensor), tensor.untyped_storage().nbytes()
        is_alone = sharers[identity] == 1 and whole == tensor.nbytes and not has_gaps(tensor)
        sizes += tensor.shape
        if not is_alone:
            sizes += [*tensor.stride(), int(tensor.storage_offset()), whole]
        slots.append(
            Slot(
                tensor.dtype,
                tensor.device,
                tensor.dim(),
                _order_of_strides(tensor) if is_alone else None,
                firsts.setdefault(identity, place),
                tensor.requires_grad,
                users_of_storage(tensor) > sharers[identity] + is_a_view(tensor),
            )
        )
    scalars = {
        place: store.read(tensor.detach())
        for place, tensor in enumerate(parts.tensors)
        if tensor.numel() == 1 and id(tensor) not in given and store.certainty(tensor) != UNKNOWN
    }
    for number, tensor in enumerate(new):
        if tensor.requires_grad:
            tensor.register_hook(partial(on_gradient, number))  # type: ignore[no-untyped-call]
    others = list(map(keep_weakly, parts.others))
    storages = (parts.tensors[place].untyped_storage() for place in firsts.values())
    return Seen(
        Template(parts.layout, tuple(slots), kept_inputs, others, scalars),
        tuple(sizes),
        [(weakref.ref(storage), storage.nbytes()) for storage in storages],
    )


def _storage(tensor: Tensor) -> int:
    return storage_identity(tensor.untyped_storage())


def _order_of_strides(tensor: Tensor) -> Sizes:
    dimensions = range(tensor.dim())
    if tensor.is_contiguous():
        return tuple(dimensions)
    return tuple(sorted(dimensions, key=tensor.stride, reverse=True))


class Graph(Protocol):
    """Hears what becomes of a skipped call's graph."""

    def before_backward(self, used_outputs: frozenset[int]) -> None: ...
    def after_release(self) -> None: ...


def stand_in(
    template: Template,
    sizes: Sizes,
    inputs: Sequence[Tensor],
    trained: Sequence[Tensor],
    store: ValueStore,
    graph: Callable[[], Graph],
) -> Any:
    """Its backward gives gradients to `trained`, and to the inputs that need one."""

    def allocate() -> dict[int, Tensor]:
        return dict(_allocate(template, iter(sizes), store))

    if template.has_graph:
        needing = [tensor for tensor in inputs if tensor.requires_grad]
        kept = [inputs[place] for place in template.kept_inputs]
        anchor = torch.empty((), device="cpu", requires_grad=True)  # if nothing else needs one
        plan = _Plan(template, allocate, kept, len(needing), graph)
        made = iter(_SkippedCall.apply(plan, anchor, *needing, *trained))  # type: ignore[no-untyped-call]
    else:
        made = iter(allocate().values())
    tensors = [next(made) if isinstance(slot, Slot) else inputs[slot] for slot in template.slots]
    return put_together(Parts(template.layout, tensors, [other() for other in template.others]))


def _allocate(
    template: Template, sizes: Iterator[int], store: ValueStore
) -> Iterator[tuple[int, Tensor]]:
    storages: dict[int, torch.UntypedStorage] = {}
    for place, slot in enumerate(template.slots):
        if not isinstance(slot, Slot):
            continue
        shape = list(islice(sizes, slot.dimensions))
        if slot.order is not None:
            tensor = torch.empty_permuted(shape, slot.order, dtype=slot.dtype, device=slot.device)
        else:
            *strides, offset, whole = islice(sizes, slot.dimensions + 2)
            if slot.storage not in storages:
                storages[slot.storage] = torch.UntypedStorage(whole, device=slot.device)
            tensor = torch.empty(0, dtype=slot.dtype, device=slot.device)
            tensor.set_(storages[slot.storage], offset, shape, strides)
        if place in template.scalars:
            store.write(tensor, template.scalars[place], MADE_UP)
        yield place, tensor


class _Plan(NamedTuple):
    template: Template
    allocate: Callable[[], dict[int, Tensor]]
    kept_inputs: list[Tensor]
    inputs_with_gradients: int
    graph: Callable[[], Graph]


class _SkippedCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: _Plan, _: Tensor, *needing: Tensor) -> tuple[Tensor, ...]:
        outputs = plan.allocate()
        slots = {place: s for place, s in enumerate(plan.template.slots) if isinstance(s, Slot)}
        count = plan.inputs_with_gradients
        context.inputs = [(t.shape, t.dtype, t.device) for t in needing[:count]]
        context.trained, context.graph = needing[count:], plan.graph()
        # Autograd lets go of it when it would let go of the real activations.
        activations = torch.empty(1, device="cpu")
        weakref.finalize(activations.untyped_storage(), context.graph.after_release).atexit = False
        kept = (outputs[place] for place, slot in slots.items() if slot.is_kept)
        context.save_for_backward(activations, *plan.kept_inputs, *kept)
        context.mark_non_differentiable(*(outputs[p] for p in slots if not slots[p].requires_grad))
        context.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        used = (number for number, gradient in enumerate(gradients) if gradient is not None)
        context.graph.before_backward(frozenset(used))
        inputs = [torch.empty(shape, dtype=kind, device=d) for shape, kind, d in context.inputs]
        return None, None, *inputs, *_gradients_for(context.trained)


def _gradients_for(parameters: Sequence[Tensor]) -> Iterator[Tensor | None]:
    """They take no memory until autograd copies each to `grad`, one at a time, as in a real run."""
    made: dict[object, Tensor] = {}
    for weight in parameters:
        if hasattr(weight, "to_local"):  # a DTensor
            yield torch.empty_like(weight) if weight.grad is None else None
            continue
        kind = weight.dtype, weight.device
        if (gradient := made.get((kind, weight.shape))) is None:
            if kind not in made:
                made[kind] = torch.empty((), dtype=weight.dtype, device=weight.device)
                if weight.is_cpu:
                    made[kind].zero_()
            gradient = made[kind, weight.shape] = made[kind].expand(weight.shape)
        yield gradient
