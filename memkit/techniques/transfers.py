"""Carries weights to a GPU and gradients back, on side streams, while it computes.

The scheme is that of AI Toolkit (Ostris, LLC; MIT), which follows RamTorch (lodestone-rock).
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor | None, ...]


@dataclass
class Receipt:
    """Where one call of a layer leaves the event after which its gradients are on the host."""

    downloaded: torch.cuda.Event | None = None


class Transfers:
    """For weights that are already where they are used: nothing moves."""

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor

    @contextmanager
    def staged(self, load: Callable[[], Tensors]) -> Iterator[Tensors]:
        """The tensors of `load`, which may be read inside the block only."""
        yield load()

    def receiver(self, parameter: Any, receipt: Receipt) -> Any:
        """What to pass to autograd in place of a parameter."""
        return parameter

    def delivered(self, compute: Callable[[], Tensors], receipt: Receipt) -> Tensors:
        """The gradients of `compute`, where their parameters are."""
        return compute()


@dataclass
class _Slot:
    """Its tensors are dropped only after the stream that allocated them has waited for `free`.

    The allocator hands a block out again on its own stream alone, so that wait makes reuse safe.
    """

    tensors: Tensors = ()
    ready: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    free: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    owner: torch.cuda.Stream | None = None

    def refill(self, stream: torch.cuda.Stream, make: Callable[[], Tensors]) -> None:
        for waiter in {stream, self.owner or stream}:
            waiter.wait_event(self.free)
        self.tensors, self.owner = (), stream
        with torch.cuda.stream(stream):
            self.tensors = make()
        self.ready.record(stream)


class StreamedTransfers(Transfers):
    """Uploads run ahead of compute by fewer than `depth` layers. The host waits for none."""

    def __init__(self, device: torch.device, depth: int) -> None:
        self.device = device
        self._uploads, self._downloads = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._weights = itertools.cycle([_Slot() for _ in range(depth)])
        self._gradients = itertools.cycle([_Slot() for _ in range(depth)])

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    @contextmanager
    def staged(self, load: Callable[[], Tensors]) -> Iterator[Tensors]:
        slot, compute = next(self._weights), torch.cuda.current_stream(self.device)
        slot.refill(self._uploads, load)
        compute.wait_event(slot.ready)
        try:
            yield slot.tensors
        finally:
            slot.free.record(compute)

    def receiver(self, parameter: Any, receipt: Receipt) -> Any:
        if parameter is None or not parameter.requires_grad or not torch.is_grad_enabled():
            return parameter
        return _Arrival.apply(parameter, receipt)

    def delivered(self, compute: Callable[[], Tensors], receipt: Receipt) -> Tensors:
        slot = next(self._gradients)
        slot.refill(torch.cuda.current_stream(self.device), compute)
        self._downloads.wait_event(slot.ready)
        with torch.cuda.stream(self._downloads):
            copies = tuple(t if t is None else t.to("cpu", non_blocking=True) for t in slot.tensors)
        # A new event, since the host may wait for it after the slot has gone round again.
        slot.free = receipt.downloaded = self._downloads.record_event()
        return copies

    def __del__(self) -> None:
        """The slots' memory goes back to the allocator now, while other streams may read it."""
        if torch is not None and torch.cuda is not None:  # they are gone at interpreter exit
            torch.cuda.synchronize(self.device)


class _Arrival(torch.autograd.Function):
    """Holds a gradient back until its download has ended.

    Autograd runs this on the host's thread, so the GPU's thread goes on with backward meanwhile.
    Accumulation, hooks, clipping and optimizers come after it, and need to know nothing.
    """

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, receipt: Receipt) -> Tensor:
        ctx.receipt = receipt
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.receipt.downloaded.synchronize()
        return gradient, None
