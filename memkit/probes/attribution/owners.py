"""Finds a process's modules and optimizers, and the addresses of the tensors that they hold."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from memkit.common.collector import instances_of
from memkit.compat.modules import is_constructed, own_buffers, own_children, own_parameters
from memkit.probes.events import (
    UpdateStarted,
)
from memkit.probes.storages import plain_tensors, tensors_in

_PLAIN = (Tensor, nn.Parameter)


# The block that holds this address is of this kind, and is this module's. A step makes thousands.
Claim = tuple[int, str, str]


class Owners:
    """Holds no strong reference, so nothing lives longer for being watched."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._may_search = True

    def name_of(self, module: nn.Module) -> str:
        found = self._names.get(id(module))
        if found is not None and found[0]() is module:
            return found[1]
        # A loss that is made anew in each step is not worth a search.
        if self._may_search and (own_children(module) or own_parameters(module)):
            self.search()
            return self.name_of(module)
        self._add(module, type(module).__name__, set())
        return type(module).__name__

    def add_optimizer(self, event: UpdateStarted) -> None:
        self._optimizers.add(event.optimizer)

    def allow_search(self) -> None:
        self._may_search = True

    def search(self) -> None:
        """Looks through all objects, so that a module is named from the outermost that has it."""
        self._may_search = False
        found = instances_of(nn.Module, torch.optim.Optimizer)
        self._optimizers.update(o for o in found if not isinstance(o, nn.Module))
        every = [m for m in found if isinstance(m, nn.Module) and is_constructed(m)]
        inner = {id(child) for module in every for child in own_children(module).values()}
        seen: set[int] = set()
        for module in every:
            if id(module) not in inner:
                self._add(module, type(module).__name__, seen)

    def _add(self, module: nn.Module, name: str, seen: set[int]) -> None:
        """Repeated blocks share a name, as in `Net.blocks.*.up`."""
        if id(module) in seen:
            return
        seen.add(id(module))
        self._names[id(module)] = weakref.ref(module), name
        children = {key: child for key, child in own_children(module).items() if child is not None}
        repeats = len(children) > 1 and len({type(child) for child in children.values()}) == 1
        for key, child in children.items():
            self._add(child, f"{name}.{'*' if repeats and key.isdigit() else key}", seen)

    def has_sharded_modules(self) -> bool:
        kinds = {type(reference()) for reference, _ in self._names.values()}
        bases = {base.__name__ for kind in kinds for base in kind.__mro__}
        return not bases.isdisjoint({"FSDPModule", "FullyShardedDataParallel"})

    def modules(self) -> list[tuple[nn.Module, str]]:
        """Forgets those that are gone."""
        alive = []
        for key, (reference, name) in list(self._names.items()):
            if (module := reference()) is None:
                del self._names[key]
            else:
                alive.append((module, name))
        return alive

    def parameters(self) -> list[Claim]:
        return self.claim("parameters", self._held(own_parameters))

    def gradients(self) -> list[Claim]:
        return self._gradients_of(self._trained())

    def everything(self) -> list[Claim]:
        """A later claim overrules an earlier one."""
        trained = self._trained()
        names = {id(parameter): name for parameter, name in trained}
        state = [
            (tensor, names.get(id(parameter), ""))
            for optimizer in self._optimizers
            for parameter, held in list(vars(optimizer).get("state", {}).items())
            for tensor in tensors_in(held)
        ]
        return [
            *self.claim("optimizer_state", state),
            *self.claim("buffers", self._held(own_buffers)),
            *self._gradients_of(trained),
            *self.claim("parameters", trained),
        ]

    def claim(self, kind: str, tensors: Iterable[tuple[Tensor, str]]) -> list[Claim]:
        """An address on another device is in none of this one's blocks, and does no harm."""
        claims = []
        for tensor, name in tensors:
            try:
                if type(tensor) in _PLAIN and tensor.layout is torch.strided:
                    claims.append((tensor.data_ptr(), kind, name))
                else:
                    claims += [(part.data_ptr(), kind, name) for part in plain_tensors(tensor)]
            except (RuntimeError, ValueError):  # lazy and fake tensors have no address
                continue
        return claims

    def _gradients_of(self, trained: list[tuple[Tensor, str]]) -> list[Claim]:
        # torch warns of the `grad` of what is no leaf.
        found = [(grad, name) for p, name in trained if p.is_leaf and (grad := p.grad) is not None]
        return self.claim("gradients", found)

    def _trained(self) -> list[tuple[Tensor, str]]:
        """The modules' parameters, and what an optimizer has besides, such as master weights."""
        found = {
            id(parameter): (parameter, "")
            for optimizer in self._optimizers
            for group in vars(optimizer).get("param_groups", ())
            for parameter in group["params"]
        }
        found |= {id(pair[0]): pair for pair in self._held(own_parameters)}
        return list(found.values())

    def _held(self, table_of: Callable[[nn.Module], Any]) -> list[tuple[Any, str]]:
        return [
            (tensor, name)
            for module, name in self.modules()
            for _, tensor in table_of(module).items()  # a scripted module's lacks `values`
            if tensor is not None
        ]
