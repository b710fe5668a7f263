"""Runs an operator's CUDA kernel for its allocations, and its CPU kernel for its values."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from memkit.backends.null.values import deferring, made_up
from memkit.backends.null.values.operator import Args, Effort, HostCopies, Kwargs, Operator
from memkit.backends.null.values.recipes import is_plain
from memkit.backends.null.values.signature import flatten, tensors_at
from memkit.backends.null.values.store import UNKNOWN
from memkit.common.sizes import MIB, MOST_INTEGERS
from memkit.compat import dispatcher

# These are drawn at once. Other random data is mostly weights and activations, and gets a recipe.
_IDS_AND_MASKS = (torch.int64, torch.int32, torch.bool)
_MOST_COPIED = 96 * MIB  # a foreach operator can take all the small tensors of a model at once


class Wrapper(Operator):
    """Computes small outputs of known inputs. All other outputs become unknown."""

    # An unknown input gets made-up values if it has no more elements than this.
    largest_made_up = -1
    may_defer = True
    needs_every_call = False  # if so, the C++ shortcut does not take calls past it

    def dispatch(self, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        """Called for every operator of a run, so the way to `launch` is kept short."""
        # The workload's modes, autograd and autocast have had their turn at this call. They must
        # not see the operators that compute its value.
        with dispatcher.without_torch_function():
            if self.has_nothing_to_compute(args):
                return self.launch(keys, args, kwargs)
            self.context.runtime.enter_own_work(1)  # its CPU tensors are not the workload's
            try:
                with dispatcher.below_autograd(), dispatcher.without_autocast():
                    if self.may_defer and self.context.effort is Effort.FULL:
                        inputs = tensors_at(self.signature.reads, args, kwargs)
                        if sources := deferring.find_sources(self, inputs):
                            return self.defer(keys, args, kwargs, sources)
                    return self.evaluate(keys, args, kwargs)
            finally:
                self.context.runtime.enter_own_work(-1)

    def has_nothing_to_compute(self, args: Args) -> bool:
        """A quick test: True only if `evaluate` could learn nothing."""
        if self.context.effort is Effort.NONE:
            return True
        is_full = self.context.effort is Effort.FULL
        for index, _ in self.signature.reads:
            value: Any = args[index] if index < len(args) else None
            is_unknown = isinstance(value, Tensor) and self.store.certainty(value) == UNKNOWN
            if is_unknown and not (is_full and self.context.recipes.find(value)):
                return True
        return False

    def defer(
        self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs, sources: deferring.Sources
    ) -> Any:
        inputs = tensors_at(self.signature.reads, args, kwargs)
        known = [tensor for tensor in inputs if isinstance(sources[id(tensor)], Tensor)]
        call = deferring.Call(self, args, kwargs, sources, self.lowest_certainty(known))
        result = self.run_kernel(keys, args, kwargs)
        call.defer(result)
        return result

    def fetch(self, tensor: Tensor) -> tuple[Tensor | None, int]:
        """For a read: the tensor's value and certainty, from its recipe if it has one."""
        if (certainty := self.store.certainty(tensor)) != UNKNOWN:
            return self.store.read(tensor), certainty
        if deferred := self.context.recipes.find(tensor):
            with suppress(Exception):  # the CPU may lack a kernel
                return self.context.recipes.value(deferred), deferred.certainty
        return None, UNKNOWN

    def run_kernel(self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs) -> Any:
        log = self.context.caveats
        workspaces = log.workspace_calls
        self.enter_operator(1)  # else the launch counts as a foreign kernel's (csrc/execution.c)
        try:
            result = self.kernel(keys, *self.signature.with_tensors_for_numbers(args), **kwargs)
        finally:
            self.enter_operator(-1)
        if log.workspace_calls != workspaces:  # a library wanted a workspace for this call
            log.allow_workspace(sum(tensor.nbytes for tensor in flatten([args, result])))
        return result

    def launch(self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs) -> Any:
        """Runs the real kernel, and forgets whatever it would have written."""
        result = self.run_kernel(keys, args, kwargs)
        # An operator that writes to one argument returns that argument.
        if isinstance(result, Tensor) and len(self.signature.writes) < 2:
            self.store.forget(result)
        else:
            for tensor in flatten([result]) + tensors_at(self.signature.writes, args, kwargs):
                self.store.forget(tensor)
        return result

    def evaluate(self, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_at(self.signature.reads, args, kwargs)
        certainty = self.lowest_certainty(inputs)
        is_too_much = sum(tensor.nbytes for tensor in inputs if is_plain(tensor)) > _MOST_COPIED
        if certainty == UNKNOWN or is_too_much or not all(map(is_plain_or_lazy, inputs)):
            return self.launch(keys, args, kwargs)
        return self.compute(keys, args, kwargs, self.host_copies(inputs), certainty)

    def compute(
        self,
        keys: torch.DispatchKeySet,
        args: Args,
        kwargs: Kwargs,
        copies: HostCopies,
        certainty: int,
    ) -> Any:
        call = deferring.Call(self, args, kwargs, dict(copies), certainty)
        result = self.run_kernel(keys, args, kwargs)
        written = tensors_at(self.signature.writes, args, kwargs)
        outputs = flatten([result]) + written
        if not all(map(is_plain_or_lazy, outputs)):
            self.store_outputs(outputs, {}, certainty)
        elif call.writes_into_a_recipe:
            call.defer(result)
        elif any(map(self.is_wanted, outputs)) and all(t.numel() <= MOST_INTEGERS for t in outputs):
            values: HostCopies = {}
            for tensor in written:
                copies.setdefault(id(tensor), torch.empty_like(tensor, device="cpu"))
            # There may be no CPU kernel for it, or a made-up value may be out of range.
            with suppress(Exception):
                values = pair_up(result, self.on_cpu(args, kwargs, copies, call.seed))
                values |= {id(tensor): copies[id(tensor)] for tensor in written}
            self.store_outputs(outputs, values, certainty)
        elif self.context.effort is Effort.FULL and deferring.is_worth_a_recipe(self, outputs):
            call.defer(result)
        else:
            self.store_outputs(outputs, {}, certainty)
        return result

    def store_outputs(self, outputs: list[Tensor], values: HostCopies, certainty: int) -> None:
        for tensor in {id(tensor): tensor for tensor in outputs}.values():
            value = values.get(id(tensor))
            if value is not None and value.shape == tensor.shape and self.is_wanted(tensor):
                self.store.write(tensor, value, certainty)
            else:
                self.store.forget(tensor)

    def is_wanted(self, output: Tensor) -> bool:
        if self.signature.is_random and output.dtype not in _IDS_AND_MASKS:
            return False
        return self.store.can_hold(output)

    def host_copies(self, inputs: list[Tensor]) -> HostCopies:
        """Taken before the real kernel runs, since that may forget the inputs it writes to."""
        copies: HostCopies = {}
        for tensor in inputs:
            if id(tensor) in copies:
                continue
            if self.store.certainty(tensor) == UNKNOWN:
                copies[id(tensor)] = made_up.values_for(tensor, seed=len(copies))
            else:
                copies[id(tensor)] = self.store.read(tensor)
        return copies


def is_plain_or_lazy(tensor: Tensor) -> bool:
    """A lazily conjugated tensor can be read too, unlike a nested or a sparse one."""
    return tensor.layout is torch.strided and not tensor.is_nested


def pair_up(on_device: Any, on_host: Any) -> HostCopies:
    """The CPU kernel's outputs, by the ids of the CUDA kernel's."""
    if isinstance(on_device, Tensor):
        return {id(on_device): on_host} if isinstance(on_host, Tensor) else {}
    if isinstance(on_device, list | tuple):
        pairs = (pair_up(*pair) for pair in zip(on_device, on_host, strict=True))
        return {key: value for pair in pairs for key, value in pair.items()}
    return {}
