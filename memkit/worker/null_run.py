"""What a process needs beside the null device: no made-up weights in files, and few in RAM."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from memkit.backends.null.device import NullDevice
from memkit.backends.null.host_optimizers import (
    has_offloaded_gradients,
    skip_arithmetic_of_host_optimizers,
)
from memkit.backends.null.host_weights import HostWeights
from memkit.backends.null.runtime import provide_cards, take_the_cards
from memkit.common.job_folder import OWN_SEED, UNSEEDED, JobFolder
from memkit.common.sizes import MIB
from memkit.compat import patches
from memkit.compat.cuda import when_cuda_starts
from memkit.distributed.launchers import adapt_launchers
from memkit.probes.events import (
    Events,
    ModuleEntered,
)
from memkit.records.caveats import Caveat, CaveatKind
from memkit.sandbox.checkpoints import CheckpointGuard

_MOST_CHECKSUMMED = 256 * MIB
_UNREAD = Caveat(
    CaveatKind.UNREAD_WEIGHTS,
    "large weights were not downloaded or read, since no size depends on their values; "
    "--real-weights reads them",
)
_ZEROS_ON_THE_HOST = (
    "a module ran on the CPU with a large weight that was left as zeros, so what it computed is "
    "made up; if a size depends on that, pass --real-weights"
)


class FunctionOnNull:
    """A Case or a function. Both were written for memkit, so only their checkpoints are guarded."""

    def __init__(self, device: NullDevice, events: Events, folder: JobFolder) -> None:
        self._device, self._events = device, events
        self._host_weights: HostWeights | None = None
        self.checkpoints = CheckpointGuard(device.log, folder.path)
        take_the_cards()

    @contextmanager
    def building_on_host(self) -> Iterator[None]:
        """Around the set-up of a Case whose model an ordinary constructor makes, on the host."""
        self._host_weights = self._host_weights or HostWeights(
            self._device.runtime, self._events, self._note_zeros, OWN_SEED
        )
        yield
        # Or the constructor's copy would hide what offload costs.
        self._device.runtime.restart_host_peak()

    def _note_zeros(self) -> None:
        self._device.log.has_unread_weights = True
        self._device.log.made_up_on_host = True  # so that no checkpoint of them is written


class CommandOnNull:
    def __init__(
        self, device: NullDevice, events: Events, folder: JobFolder, real_weights: bool
    ) -> None:
        self._runtime, self._log, self._events = device.runtime, device.log, events
        self.stand_ins = None if real_weights else folder.stand_ins
        self._has_skipped_a_file = self._has_made_up_weights = False
        self._mapped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._host = (
            None
            if real_weights
            else HostWeights(device.runtime, events, self._note_zeros, UNSEEDED)
        )
        if not real_weights:
            skip_arithmetic_of_host_optimizers(events, has_offloaded_gradients)
        self._log.on_stand_in_file = self.note_unread_file
        self._log.on_download = self._note_weights
        patches.ZIP_CHECKSUMS.apply(self._wants_checksums)
        adapt_launchers()
        when_cuda_starts(take_the_cards)  # not now, since a fork may be the one to use them

    def caveats(self) -> list[Caveat]:
        return [_UNREAD] if self._has_skipped_a_file else []

    def provide_cards(self, count: int) -> None:
        provide_cards(count)

    def _note_weights(self) -> None:
        self._has_made_up_weights = True

    def note_unread_file(self) -> None:
        self._has_skipped_a_file = True
        if self._host:
            self._host.expect_arithmetic()
        self._note_zeros()

    def _note_zeros(self) -> None:
        if not self._log.has_unread_weights:
            self._events.subscribe({ModuleEntered: self._check_module})
        self._log.has_unread_weights = True
        self._note_weights()

    def _check_module(self, call: ModuleEntered) -> None:
        if self._host is not None and self._host.computes_with_zeros(call.module, call.args):
            self._log.add(CaveatKind.ZEROS_ON_HOST, _ZEROS_ON_THE_HOST)

    def count_mapped_weights(self, model: nn.Module, is_spilled: bool) -> None:
        """Weights that stay on the host may be views of their file, past torch's allocator."""
        # Those that were spilled are kept by accelerate's hooks, and not by the model.
        for weight in gc.get_objects() if is_spilled else model.parameters():
            if type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and not weight.is_sparse:
                storage = weight.untyped_storage()
                if not storage.resizable() and storage not in self._mapped:
                    self._mapped.add(storage)
                    self._runtime.count_host(storage.nbytes())
                    weakref.finalize(storage, self._runtime.count_host, -storage.nbytes())

    def _wants_checksums(self, wanted: Callable[[], bool]) -> bool:
        """A checksum would read every page of a large model. torch.load never checks it."""
        is_made_up = self._has_made_up_weights
        return wanted() and not is_made_up and torch.cuda.memory_allocated() < _MOST_CHECKSUMMED
