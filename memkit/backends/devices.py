"""What differs between backends inside a worker. Everything above this runs one code path."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from memkit.catalog.gpus import GpuProfile
from memkit.common.sizes import format_bytes
from memkit.compat import allocator, cuda
from memkit.integrations import bitsandbytes
from memkit.records.attribution import AtOom
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import OtherMemory

# How CUDA and its libraries say that an allocation of their own has failed. The compiler puts the
# text of what it has caught into its own error.
_NO_MEMORY = re.compile(
    r"CUDA(?: driver error:| error:|\]:| failure \d*)? '?out of memory|cudaErrorMemoryAllocation"
    r"|CUDA_ERROR_OUT_OF_MEMORY|CU(BLAS|DNN|SPARSE|SOLVER|FFT)_\w*ALLOC(ATION)?_FAILED",
    re.IGNORECASE,
)
_NO_ENGINE = "unable to find an engine"  # what torch raises once it has tried all of cuDNN's
_ENGINE_FALLBACK = Caveat(
    CaveatKind.ENGINE_FALLBACK,
    "a convolution's workspace did not fit, so torch took a cuDNN engine that needs less and may "
    "be slower; with more room, or a smaller batch, the peak can be higher",
)


@dataclass(frozen=True)
class OutOfMemory:
    """As the allocator saw it, whoever then caught the error."""

    message: str
    allocations_before: int
    moment: AtOom


@dataclass(frozen=True)
class CardPeaks:
    index: int
    allocated: int
    reserved: int


class Device:
    """Constructed before workers are forked, so a constructor must not touch CUDA."""

    torch_device: torch.device
    last_oom: OutOfMemory | None = None
    largest_oom: AtOom | None = None  # by all that was asked for until then

    def activate(self, gpu: GpuProfile | None) -> None:
        """Called once in the worker, before anything else."""

    def when_first_used(self, local_rank: Callable[[], int], callback: Callable[[], None]) -> None:
        """For a command. Takes its rank's card, and calls back before the first allocation."""
        callback()

    def synchronize(self) -> None:
        """Waits until the device has finished all its work."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def watch_for_oom(self, describe: Callable[[int], AtOom]) -> None:
        """Keeps `last_oom`. `describe` gets the bytes that were asked for."""

    def has_allocated_since(self, oom: OutOfMemory) -> bool:
        return True

    def other_cards(self) -> list[CardPeaks]:
        """Those that were used besides the measured one."""
        return []

    def other_memory(self) -> OtherMemory:
        return OtherMemory()

    def held_on_host(self) -> int | None:
        """By tensors, now. Only where that is counted."""
        return None

    def caveats(self, failed: bool) -> list[Caveat]:
        return []

    def check_figures(self) -> None:
        """Raises if the figures of the run that just ended cannot be trusted."""

    def unsupported_call(self) -> str | None:
        """A call that this backend refused, and that may be why the workload failed."""
        return None


class CpuDevice(Device):
    torch_device = torch.device("cpu")

    def is_out_of_memory(self, error: BaseException) -> bool:
        # torch's CPU allocator raises a plain RuntimeError.
        return isinstance(error, MemoryError) or "DefaultCPUAllocator: " in str(error)

    def caveats(self, failed: bool) -> list[Caveat]:
        message = "these are CPU figures; CUDA's kernels keep other tensors"
        return [Caveat(CaveatKind.CPU, message)]


class CudaDevice(Device):
    torch_device = torch.device("cuda", 0)
    _allocations_at_fallback: int | None = None  # when a workspace last did not fit

    def when_first_used(self, local_rank: Callable[[], int], callback: Callable[[], None]) -> None:
        def start() -> None:
            # A rank that is shown only its own card has it as the first.
            if local_rank() < torch.cuda.device_count():
                self.torch_device = torch.device("cuda", local_rank())
            callback()

        # Starting CUDA now would fix the allocator's settings before the script has made them.
        cuda.when_cuda_starts(start)

    def watch_for_oom(self, describe: Callable[[int], AtOom]) -> None:
        def note(card: int, size: int) -> None:
            if allocator.is_allocating_for_an_engine():
                self._allocations_at_fallback = self._allocations()
                return
            message = f"CUDA out of memory. Tried to allocate {format_bytes(size)} on cuda:{card}."
            moment = describe(size) if card == self.torch_device.index else AtOom(requested=size)
            self.last_oom = OutOfMemory(message, self._allocations(), moment)
            self.largest_oom = max(self.largest_oom or moment, moment, key=lambda each: each.wanted)

        allocator.watch_for_out_of_memory(note)

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, RuntimeError) and _NO_ENGINE in str(error):
            return self._allocations_at_fallback == self._allocations()
        is_from_a_library = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
        return isinstance(error, torch.OutOfMemoryError) or bool(is_from_a_library)

    def has_allocated_since(self, oom: OutOfMemory) -> bool:
        return self._allocations() > oom.allocations_before

    def _allocations(self) -> int:
        return int(torch.cuda.memory_stats(self.torch_device).get("allocation.all.allocated", 0))

    def other_cards(self) -> list[CardPeaks]:
        indices = [i for i in range(cuda.started_cards()) if i != self.torch_device.index]
        return [
            CardPeaks(index, peak, torch.cuda.max_memory_reserved(index))
            for index in indices
            if (peak := torch.cuda.max_memory_allocated(index))
        ]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def caveats(self, failed: bool) -> list[Caveat]:
        has_started = torch.cuda.is_initialized() and not cuda.was_started_before_fork()
        return [*self._allocator_caveats(failed)] if has_started else []

    def _allocator_caveats(self, failed: bool) -> Iterator[Caveat]:
        for card in self.other_cards():
            yield Caveat(
                CaveatKind.OTHER_GPU,
                f"cuda:{card.index} was used too ({format_bytes(card.allocated)} at its peak), "
                f"besides {self.torch_device}; the breakdown is that of one card",
            )
        if self.last_oom is not None and not failed:
            yield Caveat(
                CaveatKind.OOM_CAUGHT, "the card ran out of memory, and the workload went on"
            )
        if self._allocations_at_fallback is not None and not failed:
            yield _ENGINE_FALLBACK
        # Only a graph's segments are in a pool of their own.
        segments = allocator.take_segments()
        if any(any(segment["segment_pool_id"]) for segment in segments):
            yield Caveat(
                CaveatKind.CUDA_GRAPH,
                "a CUDA graph's memory counts as allocated only while it is recorded; go by "
                "reserved memory",
            )

    def other_memory(self) -> OtherMemory:
        pinned = torch.cuda.host_memory_stats().get("allocated_bytes.peak")
        return OtherMemory(peak_pinned=pinned, peak_managed=bitsandbytes.paged_bytes())
