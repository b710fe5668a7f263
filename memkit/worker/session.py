"""The one way in which a process is measured."""

import functools
import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import torch

from memkit.backends.capabilities import capabilities_of
from memkit.backends.devices import CpuDevice, CudaDevice, Device
from memkit.backends.extensions import EXTENSION
from memkit.backends.installed import allocator_settings, imported_versions
from memkit.backends.null.device import NullDevice
from memkit.common.errors import UnsupportedError, own_failure
from memkit.common.job_folder import JobFolder
from memkit.common.processes import end_process, flush_output
from memkit.common.writing import says_disk_is_full
from memkit.compat import patching, profiler
from memkit.compat.compiler import compiled_with_cold_cache
from memkit.distributed import ranks
from memkit.distributed.lone_rank import LoneRank
from memkit.distributed.objects import ObjectExchange
from memkit.integrations import Process, Training, libraries
from memkit.probes.events import SizeMadeUp, WorkSkipped
from memkit.probes.hooks import TorchEvents
from memkit.probes.observer import Observer
from memkit.probes.peak_step import PeakWatch
from memkit.probes.rss import RssSampler
from memkit.probes.work.counter import WorkCounter
from memkit.records.attribution import AtOom, package_of
from memkit.records.case import Built, Case
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Observed
from memkit.sandbox.function_guard import Watcher
from memkit.sandbox.policy import Policy, allowed_hosts
from memkit.worker import stalls
from memkit.worker.changes import Changes
from memkit.worker.failures import describe_failure, extension_advice, where_it_was_raised
from memkit.worker.null_run import CommandOnNull, FunctionOnNull
from memkit.worker.protocol import (
    GRACE_SECONDS,
    TIMEOUT_STATUS,
    Job,
    MemoryFigures,
    RerunReason,
    Result,
    partial_peak,
    timeout_advice,
)
from memkit.worker.recording import Recording

# Linux's high-water mark is exact, so there a sampling thread would only disturb the steps.
_RSS_INTERVAL = 3600.0 if sys.platform == "linux" else 0.005
_COLD_COMPILE = Caveat(
    CaveatKind.COLD_COMPILE,
    "torch.compile compiled or autotuned during this run, which takes memory that a run with a "
    "warm cache does not; steady_peak_allocated is not affected",
)


@functools.cache
def process_device(backend: str) -> Device:
    """There is one in a process, since the null device changes torch for all of it."""
    can = capabilities_of(backend)
    return NullDevice() if can.plays_cards else CudaDevice() if can.measures_vram else CpuDevice()


class Session:
    """Owns the device, the probes, the timeout and the ending, and writes one Result.

    Whatever drives it only says when set-up and each step end: loop.py does so for a Case or a
    function, and command.py for a script.
    """

    def __init__(
        self, job: Job, folder: JobFolder, device: Device, watcher: Watcher | None = None
    ) -> None:
        self._watcher = watcher  # if one was made ahead
        self.job, self.device, self._folder = job, device, folder
        self.finished_steps = 0
        self.events = TorchEvents(self.blame_memkit)
        self.null = device if isinstance(device, NullDevice) else None
        self.function_on_null: FunctionOnNull | None = None
        self.observer: Observer | None = None
        self._is_script = job.command is not None
        self._libraries = Process(guards_files=job.is_sandboxed)
        self._libraries.sandbox = folder if job.is_sandboxed or not job.command else None
        self._libraries.has_yaml = job.command is not None and job.command.has_yaml
        self._has_guard = False
        self._rank: LoneRank | None = None
        self._caveat_sources: list[Callable[[], list[Caveat]]] = [lambda: self._libraries.caveats]
        self._recording: Recording | None = None
        self.work: WorkCounter | None = None
        self._rss: RssSampler | None = None
        self._changes: Changes | None = None
        self._found = Result("ok")  # grows as the run goes on
        self._missed_attribution = False
        self._handled: BaseException | None = None
        self._oom_before_step = device.last_oom
        self._used_device = False
        self._world_size = 1
        self._pid = os.getpid()
        self._ending = threading.RLock()  # the workload and the timeout may end the run at once
        self._has_clock = False
        self.has_ended = False
        # For a command:
        self.peak_watch: PeakWatch | None = None
        self.complete: Callable[[Result], Result] = lambda result: result
        self.is_out_of_time = self.is_stopping = False

    def open(self, training: Training | None = None) -> None:
        """Starts the clock and readies the device, without starting CUDA."""
        self._libraries.training = training
        self._start_clock()
        if self.job.card is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.job.card
        patching.stop_the_run = self._stop_for_good
        self.device.activate(self.job.backend.profile)
        if self.null and (command := self.job.command):
            self.play_lone_rank(ObjectExchange(self._folder, self.null.value_layer.store))
            support = CommandOnNull(self.null, self.events, self._folder, command.real_weights)
            self._libraries.null_command = support
            self._caveat_sources.append(support.caveats)
        elif self.null:
            self.play_lone_rank()
            self.function_on_null = FunctionOnNull(self.null, self.events, self._folder)
            self._libraries.checkpoints = self.function_on_null.checkpoints
            self._caveat_sources.append(self.function_on_null.checkpoints.caveats)
        if self.job.changes:
            self._libraries.trial = self._changes = Changes(
                self.events, self.job.changes, self.job.length_cap
            )
        for library in libraries():
            library.install(self._libraries)

    def guard_users_code(self) -> None:
        """Before a function of the user's is called."""
        if sys.platform == "linux" and not self._has_guard:
            self._has_guard, on_null = True, self.function_on_null
            policy = Policy(self._folder.path, self._folder.journal, allowed_hosts((), os.environ))
            since = on_null.checkpoints.since if on_null else None
            (self._watcher or Watcher()).guard(policy, since)

    def play_lone_rank(self, objects: ObjectExchange | None = None) -> None:
        """From now on a process group has no other members."""
        if self._rank is None:
            mark = self.null.value_layer.store.mark_as_made_up if self.null else lambda _: None
            self._rank = LoneRank(mark, objects, self.null.runtime if self.null else None)
            self._caveat_sources.append(self._rank.caveats)

    def world_size(self) -> int:
        if self._rank is not None and self._rank.world_size > 1:
            return self._rank.world_size
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_world_size()
        return ranks.announced_world_size()

    def made_up_reads(self) -> int:
        """How often the workload has been given a value that a real run would not have."""
        return self.null.log.made_up_reads if self.null else 0

    def continue_in_fork(self) -> None:
        """A fork has none of its parent's threads."""
        self._pid, self._ending, self._has_clock = os.getpid(), threading.RLock(), False

    @property
    def is_counting(self) -> bool:
        return self._recording is not None

    def start_counting(self) -> None:
        """Starts CUDA, if that is the device."""
        self._found = replace(self._found, allocator_settings=allocator_settings())
        self._recording = Recording(self.events, self.device, self.job)
        if self.null:
            self.null.log.on_length_made_up = lambda n: self.events.send(SizeMadeUp(n))
            # The launches of what is skipped would have pushed them out of CUDA's queue.
            end_events = self.null.runtime.end_events
            self.events.subscribe({WorkSkipped: lambda _: end_events()})
        self.peak_watch = self._recording.peak_watch
        if self.job.count_work and (log := EXTENSION.load()):
            profiler.read_events_with(log)
            self.work = WorkCounter(log, self.device.torch_device)
            if self.null:
                self.null.runtime.log_waits(log.memkit_log_add)
        elif self.job.count_work:
            missing = [Caveat(CaveatKind.NO_WORK, EXTENSION.why_not_built())]
            self._caveat_sources.append(lambda: missing)
        self.device.watch_for_oom(self._describe_oom)
        self._start_clock()
        if self._is_script:
            self._folder.note_device_started()
            if self.job.timeout is None and self.null:
                _in_background(self._watch_for_a_stall)

    def _describe_oom(self, requested: int) -> AtOom:
        recording = self._recording
        return recording.describe_oom(requested) if recording else AtOom(requested=requested)

    def _start_clock(self) -> None:
        if self.job.timeout is not None and not self._has_clock:
            self._has_clock = True
            _in_background(self._watch_the_clock)

    def enter_inference(self, phase: str | None) -> None:
        if self._recording is not None:
            self._recording.enter_inference(phase)

    def note_handled(self, error: BaseException) -> None:
        """The script calls `sys.exit` while it handles this error."""
        self._handled = error

    def end_set_up(self, has_a_forward: bool = False) -> None:
        assert self._recording is not None
        self._recording.end_set_up(has_a_forward)

    def count_work_from_here(self) -> None:
        """Until the step ends. The last step that is counted is the one that is reported."""
        if self.work is not None:
            self.work.start()

    def end_step(self, steady: bool) -> None:
        """A step is steady if it comes after the warm-up."""
        assert self._recording is not None
        if self.work is not None:
            self.work.stop()
        self._recording.end_step(steady)
        if self.observer:
            self.observer.end_step()
        self.finished_steps += 1
        self._oom_before_step = self.device.last_oom
        if self._is_script:  # by its end, it may have destroyed its process group
            self._world_size = self.world_size()

    def end_tail(self, steady: bool) -> None:
        """Ends what a script does after its last step."""
        assert self._recording is not None
        self._recording.end_step(steady, whole=False)

    def restart(self) -> None:
        """The steps so far were none."""
        assert self._recording is not None
        self._recording.restart()
        if self.observer:
            self.observer.restart()
        self.finished_steps = 0

    def before_a_real_call(self) -> None:
        if self._recording is not None:
            self._recording.before_a_real_call()

    def skip_cycles(self, length: int, times: int) -> None:
        """Counts the last `length` steps that many times more, unless attribution needs one."""
        assert self._recording and self.null
        if self._recording.has_every_peak:
            self.null.count_cycles(times)
            self.finished_steps += length * times

    def stop_counting(self) -> Observed:
        assert self._recording is not None
        observed = self.observer.finish() if self.observer else None
        memory = self._recording.finish(observed is not None and observed.shapes_varied)
        trace, work_caveats = self.work.finish() if self.work else (None, ())
        if self.work:
            observed = replace(observed or Observed(), attention=tuple(self.work.attention))
        if observed is not None and self._is_script:
            memory = _of_fullest_card(_with_true_phases(memory, observed), self.device)
        self._used_device = memory.peak_allocated > 0
        self._found = replace(
            self._found,
            memory=memory,
            observed=observed,
            trace=trace,
            caveats=(*self._recording.caveats, *work_caveats),
        )
        self._missed_attribution = self._recording.missed_attribution
        self._recording = None
        return observed or Observed()

    def start_sampling_rss(self) -> None:
        """It lasts until the end."""
        self._rss = RssSampler(_RSS_INTERVAL).__enter__()

    def note_model(self, case: Case, built: Built) -> None:
        self._found = replace(self._found, case=case, built=built)

    def note_metrics(self, metrics: Mapping[str, float | None]) -> None:
        self._found = replace(self._found, metrics=metrics)

    def note_step_seconds(self, seconds: Sequence[float]) -> None:
        self._found = replace(self._found, step_seconds=tuple(seconds))

    def publish(self, caveats: Callable[[Observed], list[Caveat]]) -> None:
        """A script's figures so far."""
        if self._recording and self.observer and os.getpid() == self._pid:
            kernels = tuple(self.work.attention) if self.work else None
            observed = replace(self.observer.so_far(), attention=kernels)
            memory = _with_true_phases(self._recording.so_far(), observed)
            result = Result("ok", memory=_of_fullest_card(memory, self.device), observed=observed)
            result = replace(self._completed(result, caveats(observed)), used_device=True)
            with suppress(OSError):  # a full disk is told of at the end
                self._folder.write_progress(result)

    def finish(self, caveats: Sequence[Caveat] = (), was_stopped: bool = False) -> None:
        """Ends a run in which nothing was raised to the top."""
        oom = self.device.last_oom
        if oom is None or oom is self._oom_before_step:
            message = None
        else:
            message = self._describe_handled_oom() or f"{oom.message} The script caught the error."
            if not self.device.has_allocated_since(oom):  # so it has given up
                self._used_device = True
                return self._write(Result("oom", message))
        result = replace(
            self._found,
            peak_rss=self._rss.peak if self._rss else None,
            ends_command=was_stopped,
            oom_in_last_step=message,
        )
        self._write(result, caveats)

    def _describe_handled_oom(self) -> str | None:
        if self._handled is None:
            return None
        status, message = describe_failure(self._handled, self.device, self._is_script)
        return message if status == "oom" else None

    def fail(self, error: BaseException, was_idle: bool = False) -> None:
        """Ends a run that did not go well."""
        status, message = describe_failure(error, self.device, self._is_script)
        caveats = extension_advice(error) if status == "error" else []
        peak = self._recording.peak_so_far if self._is_script and self._recording else None
        if peak is not None and status != "oom":
            caveats.append(partial_peak(peak))
        self._used_device = self._used_device or bool(peak) or status == "oom"
        at_oom = where_it_was_raised(error) if status == "oom" else None
        self._write(Result(status, message, at_oom=at_oom, was_idle=was_idle), caveats)

    def blame_memkit(self, error: Exception, waits: bool = True) -> None:
        if not self.device.is_out_of_memory(error):
            self._end_at_once(Result("error", own_failure(error)), waits)

    def _stop_for_good(self, error: UnsupportedError) -> None:
        self._end_at_once(Result("unsupported", str(error)))

    def _end_at_once(self, result: Result, waits: bool = True) -> None:
        """The workload gets no exception, which it could catch, or be blamed for."""
        self._used_device = True  # so that no other process's figures are taken instead
        self._write(replace(result, ends_command=True))
        if waits and os.getpid() == self._pid:
            self.wait_to_be_ended() if self._is_script else end_process(0)

    def wait_to_be_ended(self) -> NoReturn:
        """If this process ended by itself, a launcher or a shell would go on to other things."""
        flush_output()
        while True:
            time.sleep(1)

    def _write(self, result: Result, caveats: Sequence[Caveat] = ()) -> None:
        if os.getpid() != self._pid:  # a fork that the workload let run on
            return
        complete = self._completed(result, caveats)
        with self._ending:
            if not self.has_ended:
                self.has_ended = True
                try:
                    self._folder.write_result(complete)
                except OSError as error:  # the caller finds no result, and looks at the disk
                    if not says_disk_is_full(error):
                        raise

    def _completed(self, result: Result, caveats: Sequence[Caveat]) -> Result:
        every = [*caveats, *self.device.caveats(failed=result.status != "ok")]
        every += [caveat for source in self._caveat_sources for caveat in source()]
        every += [
            Caveat(CaveatKind.MISSED_PATCH, str(miss))
            for miss in patching.misses
            if miss.package != "torch" and not miss.patch.is_required
        ]
        if compiled_with_cold_cache():
            every.append(_COLD_COMPILE)
        complete = replace(
            result,
            caveats=(*every, *result.caveats),
            rerun_reasons=self._rerun_reasons(result),
            finished_steps=self.finished_steps,
            allocator_settings=self._found.allocator_settings,
            case=self._found.case,
            built=self._found.built,
            trainer=self._libraries.trainer,
            applications=self._changes.applications() if self._changes else (),
            versions=imported_versions(_packages_with_memory(result.memory)),
            python=platform.python_version(),
            pid=self._pid,
            used_device=self._used_device,
        )
        if result.status == "oom" or result.oom_in_last_step:
            oom = self.device.last_oom
            is_recent = oom is not None and oom is not self._oom_before_step
            complete = replace(complete, at_oom=oom.moment if oom and is_recent else result.at_oom)
        elif result.status == "ok" and self.device.largest_oom:  # the workload went on
            complete = replace(complete, at_oom=self.device.largest_oom)
        if self._is_script:
            complete = replace(complete, world_size=max(self._world_size, self.world_size()))
        return self.complete(complete)

    def _rerun_reasons(self, result: Result) -> tuple[RerunReason, ...]:
        if result.status == "timeout":
            return ()
        reasons = []
        if result.status in ("ok", "oom") and compiled_with_cold_cache():
            reasons.append(RerunReason.COLD_COMPILE)
        if (self.null and self.null.read_a_skipped_value()) or self._missed_attribution:
            reasons.append(RerunReason.SKIPPED_WORK_WAS_NEEDED)
        return tuple(reasons)

    def _watch_the_clock(self) -> None:
        assert self.job.timeout is not None
        deadline = (self.job.started or time.time()) + self.job.timeout
        time.sleep(max(0.0, deadline - time.time()))
        if self._is_script:  # its next call or step ends it, with a whole report
            self.is_out_of_time = True
            time.sleep(GRACE_SECONDS / 2)
        if not self.is_stopping:
            self._time_out(self.job.timeout)

    def _watch_for_a_stall(self) -> None:
        assert self.null
        stalls.wait_for_a_stall(self.null, lambda: self.finished_steps)
        self._time_out(stalls.LONGEST_STALL)

    def _time_out(self, seconds: float) -> None:
        cause = (self.null and stalls.waiting_loop(self.null, seconds)) or timeout_advice(self.job)
        stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
        message = f"no result after {seconds:g} s; {cause}\n{''.join(stack)}"
        with self._ending:
            if self.has_ended:
                return
            try:
                self._used_device = self.is_counting
                self._write(Result("timeout", message, ends_command=self.is_counting))
            finally:
                if not self._is_script:  # a command is ended as a whole, by the caller
                    end_process(TIMEOUT_STATUS)


def _packages_with_memory(memory: MemoryFigures | None) -> list[str]:
    attribution = memory.attribution if memory else None
    peaks = filter(None, (attribution.peak, attribution.steady)) if attribution else ()
    return sorted({package_of(line.file) for alive in peaks for line in alive.library_lines})


def _with_true_phases(memory: MemoryFigures, observed: Observed) -> MemoryFigures:
    """What looked like an evaluation may have been a call of a model that is never trained."""
    phases = memory.phase_peaks
    if phases is None or phases.evaluation is None or observed.evaluation:
        return memory
    forward = max(phases.forward or 0, phases.evaluation)
    return replace(memory, phase_peaks=replace(phases, forward=forward, evaluation=None))


def _of_fullest_card(memory: MemoryFigures, device: Device) -> MemoryFigures:
    """That card decides whether the script fits. Of any but its own, only the peaks are known."""
    card = max(device.other_cards(), key=lambda each: each.allocated, default=None)
    if card is None or card.allocated <= memory.peak_allocated:
        return memory
    return replace(
        memory,
        peak_allocated=card.allocated,
        peak_reserved=card.reserved,
        steady_peak_allocated=None,
        phase_peaks=None,
        attribution=None,
        findings=(),
        snapshot=None,
    )


def _in_background(watch: Callable[[], None]) -> None:
    # The CPU's ledger warns of threads, unless their name starts with "memkit".
    threading.Thread(target=watch, name="memkit-timeout", daemon=True).start()
