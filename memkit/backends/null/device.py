"""The null backend, inside a worker."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from memkit.backends.devices import CudaDevice
from memkit.backends.null.card import play_card
from memkit.backends.null.caveats import CaveatKey, CaveatLog
from memkit.backends.null.commands import CommandSupport
from memkit.backends.null.cudnn_trial import CudnnTrial
from memkit.backends.null.host_optimizers import skip_arithmetic_of_host_optimizers
from memkit.backends.null.host_weights import HostWeights
from memkit.backends.null.repetition import MemoryStates
from memkit.backends.null.runtime import OWNER_VARIABLE, Runtime
from memkit.backends.null.timings import take_the_likely_outcomes, timing_caveats
from memkit.backends.null.values.install import ValueLayer
from memkit.backends.null.values.wrapper import Effort
from memkit.catalog.gpus import GpuProfile
from memkit.common.errors import UnsupportedError
from memkit.compat.cuda import when_cuda_starts
from memkit.distributed.objects import Mailbox
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.command import Command
from memkit.sandbox.checkpoints import CheckpointGuard

_EVENT_TIMING = Caveat(
    CaveatKind.EVENT_TIMING,
    "memory waited on events, which finish at once here; on a GPU reserved and pinned memory can "
    "be higher, while allocated memory is the same",
)


class NullDevice(CudaDevice):
    def __init__(self) -> None:
        super().__init__()
        self._runtime = Runtime()
        self._log = CaveatLog()
        self._runtime.listen(self._log.add_note)
        self._guard = CheckpointGuard(self._log)
        self._commands: CommandSupport | None = None
        self._host_weights: HostWeights | None = None
        self._cudnn_trial: CudnnTrial | None = None
        self.value_layer = ValueLayer(self._runtime, self._log)
        self._reads_before: int | None = None  # of inexact values, before the present step
        self._states = MemoryStates(self._runtime)
        self._seen: dict[Hashable, tuple[int, Counter[CaveatKey]]] = {}  # the step, and its caveats
        self._caveats_of_cycle: Counter[CaveatKey] = Counter()

    def activate(self, gpu: GpuProfile | None, scratch: Path, command: Command | None) -> None:
        assert gpu is not None
        super().activate(gpu, scratch, command)
        play_card(gpu)
        self._cudnn_trial = CudnnTrial(gpu)
        self._runtime.set_cudnn_trial(self._cudnn_trial.passes)
        torch.set_num_threads(1)  # every core has a worker of its own
        self._runtime.restart_host_peak()
        take_the_likely_outcomes()
        self.play_lone_rank()
        assert self._rank is not None
        if command is None:
            _take_the_cards()
            self._guard.install(scratch)
        else:
            self._commands = CommandSupport(self._runtime, self._log, scratch, command.real_weights)
            self._rank.mailbox = Mailbox(scratch)

    def when_first_used(self, callback: Callable[[], None]) -> None:
        when_cuda_starts(_take_the_cards)  # not now, since a fork may be the one to use them
        super().when_first_used(callback)

    def before_users_function(self) -> None:
        self._guard.add_backstop()

    @contextmanager
    def building_users_model(self) -> Iterator[None]:
        self.before_users_function()
        self._host_weights = self._host_weights or HostWeights(self._runtime, self._note_zeros)
        yield
        self._runtime.restart_host_peak()  # or the constructor's copy would hide what offload costs

    def before_optimizer_on_the_host(self) -> None:
        skip_arithmetic_of_host_optimizers()

    def _note_zeros(self) -> None:
        self._log.has_unread_weights = True
        self._log.made_up_on_host = True  # so that no checkpoint of them is written

    def made_up_reads(self) -> int:
        return self._log.made_up_reads

    def peak_host_tensors(self) -> int:
        return self._runtime.counter("peak_host")

    def skip_unread_values(self, expects_reads: bool) -> None:
        if self.value_layer.effort is not Effort.FULL:
            return
        if not expects_reads:
            self.value_layer.effort = Effort.NONE
        elif self._log.made_up_reads == self._reads_before:  # a whole step has read no stand-in
            self.value_layer.effort = Effort.KNOWN_ONLY
        self._reads_before = self._log.made_up_reads

    def read_a_skipped_value(self) -> bool:
        is_skipping = self.value_layer.effort is not Effort.FULL
        return is_skipping and self._log.made_up_reads != self._reads_before

    def find_cycle(self, step: int, compare: bool) -> int | None:
        self._states.end_step()
        if not compare or (state := self._states.present()) is None:
            return None
        earlier, self._seen[state] = self._seen.get(state), (step, self._log.counts.copy())
        if earlier is None:
            return None
        then, caveats_then = earlier
        self._caveats_of_cycle = self._log.counts - caveats_then
        return step - then

    def count_cycles(self, times: int) -> None:
        for caveat, count in self._caveats_of_cycle.items():
            self._log.counts[caveat] += times * count

    def mark_as_made_up(self, tensor: torch.Tensor) -> None:
        self.value_layer.store.mark_as_made_up(tensor)

    def workspace_allowance(self) -> int | None:
        return self._log.workspace_allowance

    def largest_workspace(self) -> int | None:
        return self._runtime.counter("largest_workspace") or None

    def most_read_value(self) -> Caveat | None:
        reads = [
            caveat for caveat in self._log.caveats() if caveat.kind == CaveatKind.MADE_UP_VALUE
        ]
        return max(reads, key=lambda caveat: caveat.count, default=None)

    def peak_managed(self) -> int:
        return self._runtime.counter("peak_managed")

    def caveats(self, failed: bool) -> list[Caveat]:
        caveats = super().caveats(failed) + self._log.caveats() + self._guard.caveats()
        caveats += timing_caveats()
        caveats += self._log.timed_engines.caveats()
        if self._cudnn_trial is not None:
            caveats += self._cudnn_trial.caveats()
        if self._commands is not None:
            caveats += self._commands.caveats()
        if self._runtime.counter("event_queries"):
            caveats.append(_EVENT_TIMING)
        return caveats

    def check_figures(self) -> None:
        used = torch.cuda.memory_stats().get("allocation.all.allocated")
        if used and not self._runtime.counter("blocks_seen"):
            raise UnsupportedError(
                f"the null device cannot follow the allocator of torch {torch.__version__}, so "
                "values may be stale; use a version that docs/backends.md lists as tested"
            )

    def unsupported_call(self) -> str | None:
        return next(
            (str(c) for c in reversed(self._log.caveats()) if c.kind == CaveatKind.UNKNOWN_CALL),
            None,
        )


def _take_the_cards() -> None:
    os.environ[OWNER_VARIABLE] = str(os.getpid())
