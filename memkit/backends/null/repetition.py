"""Tells when a run is in a state that it has been in before."""

from collections.abc import Hashable

import torch

from memkit.backends.null.runtime import Runtime
from memkit.common.collector import collector_paused
from memkit.compat.allocator import take_segments


class MemoryStates:
    """Everything that the memory of the next step depends on, if its code is that of the last.

    The allocator's choices follow from its blocks. That is not enough: two gradients of one size
    may have changed places, and then the next step frees other addresses. So each block also gets
    its role, which is its place among the allocations of the step that made it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._older_roles: dict[int, int] = {}
        self._newest_roles: dict[int, int] = {}
        self._is_complete = True

    def end_step(self) -> None:
        """Call after set-up and after every step."""
        addresses = self._runtime.take_allocation_log()
        if addresses is None:
            self._is_complete = False
            return
        self._older_roles |= self._newest_roles
        self._newest_roles = {address: place for place, address in enumerate(addresses)}

    @collector_paused()
    def present(self) -> Hashable | None:
        """None if a step had too many allocations to follow."""
        if not self._is_complete:
            return None
        snapshot = take_segments()
        segments = tuple(
            (
                segment["stream"],
                segment["segment_type"],
                *(self._block(b["address"], b["size"], b["state"]) for b in segment["blocks"]),
            )
            for segment in sorted(snapshot, key=lambda s: s["address"])
        )
        pinned = torch.cuda.host_memory_stats().get("allocated_bytes.current")
        return segments, pinned, self._runtime.counter("peak_managed")

    def _block(self, address: int, size: int, state: str) -> Hashable:
        if state == "inactive":
            return address, size
        if address in self._newest_roles:
            return address, size, state, "new", self._newest_roles[address]
        return address, size, state, "old", self._older_roles.get(address)
