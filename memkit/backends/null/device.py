"""The null backend, inside a worker."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from memkit.backends.devices import CudaDevice
from memkit.backends.null.card import play_card
from memkit.backends.null.caveats import CaveatKey, CaveatLog
from memkit.backends.null.cudnn_trial import CudnnTrial
from memkit.backends.null.repetition import MemoryStates
from memkit.backends.null.runtime import Runtime
from memkit.backends.null.timings import take_the_likely_outcomes, timing_caveats
from memkit.backends.null.values.install import ValueLayer
from memkit.backends.null.values.operator import Effort
from memkit.catalog.gpus import GpuProfile
from memkit.common.errors import UnsupportedError
from memkit.common.sizes import format_bytes
from memkit.compat import patches
from memkit.compat.patching import Call
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import OtherMemory


class NullDevice(CudaDevice):
    def __init__(self) -> None:
        super().__init__()
        self.runtime = Runtime()
        self.log = CaveatLog()
        self.runtime.listen(self.log.add_note)
        self.runtime.adopt_static_runtimes()
        patches.LOAD_LIBRARY.apply(self._load_library)
        self._cudnn_trial: CudnnTrial | None = None
        self.value_layer = ValueLayer(self.runtime, self.log)
        self._reads_before: int | None = None  # of made-up values, before the present step
        self._states = MemoryStates(self.runtime)
        self._seen: dict[Hashable, tuple[int, Counter[CaveatKey]]] = {}  # the step, and its caveats
        self._caveats_of_cycle: Counter[CaveatKey] = Counter()

    def _load_library(self, load: Call, *args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        self.runtime.adopt_static_runtimes()
        return loaded

    def activate(self, gpu: GpuProfile | None) -> None:
        assert gpu is not None
        play_card(gpu)
        self._cudnn_trial = CudnnTrial(gpu)
        self.runtime.set_cudnn_trial(self._cudnn_trial.passes)
        torch.set_num_threads(1)  # every core has a worker of its own
        self.runtime.restart_host_peak()
        take_the_likely_outcomes()

    def other_memory(self) -> OtherMemory:
        return replace(
            super().other_memory(),
            peak_managed=self.runtime.counter("peak_managed"),
            peak_host_tensors=self.runtime.counter("peak_host"),
            workspace_allowance=self.log.workspace_allowance,
            largest_workspace=self.runtime.counter("largest_workspace") or None,
        )

    def held_on_host(self) -> int | None:
        return self.runtime.counter("held_on_host")

    def skip_unread_values(self, expects_reads: bool) -> None:
        """Before each step: may stop working out values that the steps have no use for."""
        if self.value_layer.effort is not Effort.FULL:
            return
        if not expects_reads:
            self.value_layer.effort = Effort.NONE
        elif self.log.made_up_reads == self._reads_before:  # a whole step has read none
            self.value_layer.effort = Effort.KNOWN_ONLY
        self._reads_before = self.log.made_up_reads

    def read_a_skipped_value(self) -> bool:
        """True if one was needed after all, so that the run must be repeated."""
        is_skipping = self.value_layer.effort is not Effort.FULL
        return is_skipping and self.log.made_up_reads != self._reads_before

    def find_cycle(self, step: int, compare: bool) -> int | None:
        """After every step: how many ago memory was in this state, of those with `compare`."""
        self._states.end_step()
        if not compare or (state := self._states.present()) is None:
            return None
        earlier, self._seen[state] = self._seen.get(state), (step, self.log.counts.copy())
        if earlier is None:
            return None
        then, caveats_then = earlier
        self._caveats_of_cycle = self.log.counts - caveats_then
        return step - then

    def count_cycles(self, times: int) -> None:
        """Counts the caveats of the cycle that was just found that many times more."""
        for caveat, count in self._caveats_of_cycle.items():
            self.log.counts[caveat] += times * count

    def most_read_value(self) -> Caveat | None:
        reads = [caveat for caveat in self.log.caveats() if caveat.kind == CaveatKind.MADE_UP_VALUE]
        return max(reads, key=lambda caveat: caveat.count, default=None)

    def caveats(self, failed: bool) -> list[Caveat]:
        caveats = super().caveats(failed) + self.log.caveats()
        caveats += timing_caveats()
        caveats += self.log.timed_engines.caveats()
        if self._cudnn_trial is not None:
            caveats += self._cudnn_trial.caveats()
        return caveats + self._event_caveats()

    def _event_caveats(self) -> list[Caveat]:
        if not (taken := self.runtime.counter("taken_while_pending")):
            return []
        most = torch.cuda.max_memory_reserved(self.torch_device)
        least = max(most - taken, torch.cuda.max_memory_allocated(self.torch_device))
        message = (
            "freed memory waited for another stream while more was reserved. The host is taken to "
            f"run ahead of the card; if the card keeps up, between {format_bytes(least)} and "
            f"{format_bytes(most)} are reserved. Allocated memory is the same"
        )
        return [Caveat(CaveatKind.EVENT_TIMING, message)]

    def check_figures(self) -> None:
        if self.log.refusal:
            raise UnsupportedError(self.log.refusal)
        used = torch.cuda.memory_stats().get("allocation.all.allocated")
        if used and not self.runtime.counter("blocks_seen"):
            raise UnsupportedError(
                f"the null device cannot follow the allocator of torch {torch.__version__}, so "
                "values may be stale; use a version that docs/install.md lists as tested"
            )

    def unsupported_call(self) -> str | None:
        return self.log.refusal or next(
            (str(c) for c in reversed(self.log.caveats()) if c.kind == CaveatKind.UNKNOWN_CALL),
            None,
        )
