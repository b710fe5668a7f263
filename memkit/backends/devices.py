"""What differs between backends inside a worker. Everything above this runs one code path."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from memkit.backends.spills import SpillWatch
from memkit.catalog.gpus import GpuProfile
from memkit.common.sizes import format_bytes
from memkit.compat import allocator, cuda
from memkit.distributed import ranks
from memkit.distributed.lone_rank import LoneRank
from memkit.records.attribution import AtOom
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.command import Command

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
    _rank: LoneRank | None = None
    _spills: SpillWatch | None = None
    last_oom: OutOfMemory | None = None

    def activate(self, gpu: GpuProfile | None, scratch: Path, command: Command | None) -> None:
        """Called once in the worker, before anything else. `scratch` is deleted after the run."""
        if command is not None:
            self._spills = SpillWatch()

    def when_first_used(self, callback: Callable[[], None]) -> None:
        """For a command. Calls back before the device's first allocation."""
        callback()

    def before_users_function(self) -> None:
        """Unlike a Case, it may write files."""

    @contextmanager
    def building_users_model(self) -> Iterator[None]:
        """Around the set-up of a Case whose model an ordinary constructor makes, on the host."""
        yield

    def before_optimizer_on_the_host(self) -> None:
        """For a Case that trains offloaded weights."""

    def world_size(self) -> int:
        if self._rank is not None and self._rank.world_size > 1:
            return self._rank.world_size
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_world_size()
        return ranks.announced_world_size()

    def play_lone_rank(self) -> None:
        """From now on a process group has no other members."""
        self._rank = self._rank or LoneRank(self.mark_as_made_up)

    def skip_unread_values(self, expects_reads: bool) -> None:
        """Before each step: may stop working out values that the steps have no use for."""

    def read_a_skipped_value(self) -> bool:
        """True if one was needed after all, so that the run must be repeated."""
        return False

    def find_cycle(self, step: int, compare: bool) -> int | None:
        """After every step: how many steps ago memory was in just this state, if that is known.

        Only the states after steps with `compare` count.
        """
        return None

    def count_cycles(self, times: int) -> None:
        """Counts the caveats of the cycle that was just found that many times more."""

    def mark_as_made_up(self, tensor: torch.Tensor) -> None:
        """The tensor's value is not what a real run would have."""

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

    def made_up_reads(self) -> int:
        """How often the workload has been given a value that a real run would not have."""
        return 0

    def peak_host_tensors(self) -> int | None:
        return None

    def peak_pinned(self) -> int | None:
        return None

    def peak_managed(self) -> int | None:
        return None

    def workspace_allowance(self) -> int | None:
        """What to allow for library workspaces that were not counted."""
        return None

    def largest_workspace(self) -> int | None:
        """Of those that were counted, where the backend can tell. cuBLAS's is left out."""
        return None

    def most_read_value(self) -> Caveat | None:
        """The most frequent read of a stand-in, which a loop may be waiting on."""
        return None

    def caveats(self, failed: bool) -> list[Caveat]:
        spills = self._spills.caveats if self._spills else []
        return [*spills, *(self._rank.caveats() if self._rank else [])]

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
        return [Caveat(CaveatKind.CPU, message), *super().caveats(failed)]


class CudaDevice(Device):
    torch_device = torch.device("cuda", 0)
    _allocations_at_fallback: int | None = None  # when a workspace last did not fit

    def when_first_used(self, callback: Callable[[], None]) -> None:
        def start() -> None:
            # A rank that is shown only its own card has it as the first.
            if ranks.local_rank() < torch.cuda.device_count():
                self.torch_device = torch.device("cuda", ranks.local_rank())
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
        caveats = super().caveats(failed)
        if torch.cuda.is_initialized() and not cuda.was_started_before_fork():
            caveats += self._allocator_caveats(failed)
        return caveats

    def _allocator_caveats(self, failed: bool) -> Iterator[Caveat]:
        for card in self.other_cards():
            yield Caveat(
                CaveatKind.OTHER_GPU,
                f"cuda:{card.index} was used too ({format_bytes(card.allocated)} at its peak), "
                f"besides {self.torch_device}; the figures are those of one card",
            )
        if self.last_oom is not None and not failed:
            yield Caveat(
                CaveatKind.OOM_CAUGHT, "the card ran out of memory, and the workload went on"
            )
        if self._allocations_at_fallback is not None and not failed:
            yield _ENGINE_FALLBACK
        # Only a graph's segments are in a pool of their own.
        segments = torch.cuda.memory_snapshot(include_traces=False)
        if any(any(segment["segment_pool_id"]) for segment in segments):
            yield Caveat(
                CaveatKind.CUDA_GRAPH,
                "a CUDA graph's memory counts as allocated only while it is recorded; go by "
                "reserved memory",
            )

    def peak_pinned(self) -> int | None:
        peak: int | None = torch.cuda.host_memory_stats().get("allocated_bytes.peak")
        return peak

    def peak_managed(self) -> int | None:
        """CUDA has no counter for unified memory, but bitsandbytes lists its own and frees none."""
        functional = sys.modules.get("bitsandbytes.functional")
        if functional is None:
            return None
        return sum(t.nbytes for t in functional.GlobalPageManager.get_instance().paged_tensors)
