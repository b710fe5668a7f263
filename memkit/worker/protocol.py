"""What crosses the border between processes: a Job one way, and a Result the other.

Both pass as files in the job's own folder (common/job_folder.py).
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple, cast

from memkit.backends.installed import installed_torch
from memkit.backends.selection import Backend
from memkit.common.extensions import Interest
from memkit.common.sizes import format_bytes
from memkit.records.advice import Advice, Application, Change
from memkit.records.attribution import AtOom, Attribution, Finding
from memkit.records.case import Built, Case
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.command import Command
from memkit.records.measurement import (
    Coverage,
    HeldBack,
    Observed,
    OtherMemory,
    PeakStep,
    PhasePeaks,
    Status,
)
from memkit.records.work import StepTrace

WORKER_VARIABLE = "MEMKIT_WORKER"  # set in every measured process
TIMEOUT_STATUS = 124  # as timeout(1) exits
# A Session reports its own timeout. One that is too stuck for that is killed this much later.
GRACE_SECONDS = 3.0


class RerunReason(Enum):
    """Why a Result may not be the last word. run/reruns.py decides what follows."""

    COLD_COMPILE = auto()  # compiling takes memory that later runs do not
    SKIPPED_WORK_WAS_NEEDED = auto()  # see `Job.skip_unused_work`
    SKIPPING_MAY_HAVE_FAILED = auto()  # the script has failed after it got a stand-in


class Suspect(NamedTuple):
    """Calls that were skipped, and the level that the job may reach if they run."""

    reach: float
    first: int
    last: int


class CardUse(NamedTuple):
    """What one process has taken of one card."""

    card: str
    is_its_own: bool
    allocated: int  # at the peak
    reserved: int
    kept: int  # reserved still, at its end


@dataclass(frozen=True)
class Loop:
    """A Case or a function, whose steps memkit calls."""

    workload: bytes  # pickled; unpickling it can import anything, so only the worker does
    warmup: int
    steps: int
    # What is known of memkit's own workloads. These save time, and change no figure.
    steps_alike_from: int | None = None  # from this step on, every step runs the same code
    unless_by_chance: bool = False  # unless one draws on the host or reads a made-up value
    expects_reads: bool = True  # its steps may read a value from the device
    # Slow start-up work that a server can do once: modules to import, and "module:function"s.
    preloads: tuple[str, ...] = ()
    builds: str | None = None  # the model of a Case, if the workload is a function that does that
    case: Case | None = None  # the workload, if it is one


@dataclass(frozen=True)
class Script:
    """A command, which runs its own steps."""

    command: Command
    steps: int | None = None  # it is ended after so many
    warmup: int = 1
    torch_version: str = field(default_factory=lambda: installed_torch().version)  # the caller's
    keeps_files: bool = True  # for reading; a search keeps none of its many runs'
    is_repeated: bool = False  # as for advice
    forced_calls: tuple[tuple[int, int], ...] = ()  # the first and the last of those that must run
    is_plain: bool = False  # it gets no stand-in for a call, nor a number that is followed
    stands_for_all_ranks: bool = False  # although its command names some


@dataclass(frozen=True)
class Job:
    workload: Loop | Script
    backend: Backend
    timeout: float | None = None
    count_memory: bool = True
    time_steps: bool = False
    attribute: bool = False
    snapshot: bool = False
    # Allows to stop recording and computing what the steps so far have had no use for.
    skip_unused_work: bool = False
    explain_oom: bool = True  # by reruns that find the need, and the smallest card
    count_work: bool = True
    sets_allowances_aside: bool = False  # by a rerun, if only they stand against a fit
    has_terminal: bool = False  # the caller's own input and output are the command's
    changes: tuple[Change, ...] = ()  # to make to the workload, for a trial
    length_cap: int = 0  # for that change
    directory: str = field(default_factory=os.getcwd)
    import_path: tuple[str, ...] = ()
    # Set by whoever starts the process:
    card: str | None = None  # the real GPU that is this job's, for CUDA_VISIBLE_DEVICES
    started: float | None = None  # the `time.time()` that the timeout counts from

    @property
    def command(self) -> Command | None:
        return self.workload.command if isinstance(self.workload, Script) else None

    @property
    def script(self) -> Script:
        return cast(Script, self.workload)

    @property
    def loop(self) -> Loop:
        return cast(Loop, self.workload)

    @property
    def is_sandboxed(self) -> bool:
        """Any command is but the user's real job: one that runs to its end, and really computes."""
        if self.command is None:
            return False
        is_a_trial = self.script.steps is not None or self.script.is_repeated
        return is_a_trial or self.backend.capabilities.makes_values_up


@dataclass(frozen=True)
class MemoryFigures:
    peak_allocated: int
    peak_reserved: int | None
    steady_peak_allocated: int | None
    phase_peaks: PhasePeaks | None
    other: OtherMemory
    attribution: Attribution | None = None
    findings: tuple[Finding, ...] = ()
    snapshot: bytes | None = None


@dataclass(frozen=True)
class Result:
    """What one Session found. Without status ok it has no memory figures and no times."""

    status: Status
    message: str | None = None
    caveats: tuple[Caveat, ...] = ()
    rerun_reasons: tuple[RerunReason, ...] = ()
    memory: MemoryFigures | None = None
    step_seconds: tuple[float, ...] | None = None
    trace: StepTrace | None = None  # of one steady step
    peak_rss: int | None = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    finished_steps: int = 0
    allocator_settings: Mapping[str, str] | None = None  # as they were when the device started
    at_oom: AtOom | None = None
    versions: Mapping[str, str] | None = None  # of the packages that it has imported
    python: str | None = None
    applications: tuple[Application, ...] = ()  # of the job's changes
    built: Built | None = None  # for a Case
    case: Case | None = None  # with the size of input that its model has chosen
    # Of a process under a command:
    pid: int = 0
    rank: int | None = None
    world_size: int | None = None
    observed: Observed | None = None
    used_device: bool = False  # a launcher has a Session too, and allocates nothing
    was_idle: bool = False  # so its status says nothing of the job
    ends_command: bool = False  # it has made its steps, or must stop, and waits to be killed
    oom_in_last_step: str | None = None  # caught; but only the caller sees the exit status
    coverage: Coverage | None = None
    peak_step: PeakStep | None = None
    job_seconds: float | None = None  # of the steps that it has made
    step_seconds_by_parts: float | None = None  # for want of a trace
    suspects: tuple[Suspect, ...] = ()
    allocations_skipped: int = 0  # about so many, and frees
    opening: tuple[tuple[int, str | None], ...] = ()  # the peaks and inputs of its first steps
    cards: tuple[CardUse, ...] = ()
    trainer: str | None = None  # whose settings it has read
    lifetime: tuple[float, float] = (0, 0)  # of its use of the device
    # Added by the caller:
    extensions: tuple[tuple[str, Interest], ...] = ()  # see `JobFolder.extensions`
    contexts: int = 1  # on the fullest card
    ranks: tuple[Result, ...] = ()  # of a command: those that ran, in their order
    held_back: HeldBack | None = None
    exit_status: int = 0
    need: MemoryFigures | None = None  # after an OOM: the figures on a card without a limit
    need_seconds: float | None = None  # of the job there, or else of a step
    smallest_gpu: str | None = None
    advice: Advice | None = None
    seconds: float = 0.0
    start_method: str | None = None
    output: str = ""

    @property
    def was_cut_short(self) -> bool:
        return self.coverage is not None and self.coverage.was_cut_short

    def with_caveat(self, caveat: Caveat) -> Result:
        return replace(self, caveats=(*self.caveats, caveat))


# Both sides word these, since either may be the one that sees a run end.
def timeout_advice(job: Job) -> str:
    if job.command:
        return "raise --timeout, or set --steps"
    return "raise `timeout` if it needs longer"


def partial_peak(size: int) -> Caveat:
    return Caveat(CaveatKind.PARTIAL, f"until then the peak was {format_bytes(size)}")
