"""What crosses the border between processes: a Job one way, and a Result the other.

Both pass as files in the job's own folder, so nothing that a workload prints or closes can reach
them. Whoever starts a process gives it the folder; a process that joins finds it in MEMKIT_JOB.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from memkit.backends.installed import installed_torch
from memkit.backends.selection import Backend
from memkit.catalog.gpus import GpuProfile
from memkit.common.sizes import format_bytes
from memkit.common.writing import says_disk_is_full
from memkit.records.advice import Advice, Application, Change
from memkit.records.attribution import AtOom, Attribution, Finding
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.command import Command
from memkit.records.measurement import Observed, PhasePeaks, Status
from memkit.records.work import StepTrace

WORKER_VARIABLE = "MEMKIT_WORKER"  # set in every measured process
OUTPUT_FILE = "output"
STARTED_PREFIX = "started-"  # and a pid: an empty file for each process that has started its device
NEVER_USED = "the script never used the GPU"
TIMEOUT_STATUS = 124  # as timeout(1) exits
# A Session reports its own timeout. One that is too stuck for that is killed this much later.
GRACE_SECONDS = 3.0


class RerunReason(Enum):
    """Why a Result may not be the last word. run/reruns.py decides what follows."""

    OUT_OF_MEMORY = auto()  # so how much it needs is not known
    NEED_IS_KNOWN = auto()  # but not yet a card on which it runs
    COLD_COMPILE = auto()  # compiling takes memory that later runs do not
    SKIPPED_WORK_WAS_NEEDED = auto()  # see `Job.skip_unused_work`


class Preload(Enum):
    """Slow start-up work that many workers would each repeat, and that a server can do once."""

    INDUCTOR = auto()
    DISTRIBUTED_TENSORS = auto()
    TRITON = auto()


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
    preloads: tuple[Preload, ...] = ()


@dataclass(frozen=True)
class Script:
    """A command, which runs its own steps."""

    command: Command
    steps: int | None = None  # it is ended after so many
    warmup: int = 1
    torch_version: str = field(default_factory=lambda: installed_torch().version)  # the caller's
    keep_logs: bool = True  # a search leaves none of its many runs' files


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
    advise: bool = False
    changes: tuple[Change, ...] = ()  # to make to the workload, for a trial
    larger_cards: tuple[GpuProfile, ...] = ()  # those that are left to try, the smallest first
    rerun_for: tuple[RerunReason, ...] = ()  # what has led to this job
    directory: str = field(default_factory=os.getcwd)
    import_path: tuple[str, ...] = ()
    # Set by whoever starts the process:
    card: str | None = None  # the real GPU that is this job's, for CUDA_VISIBLE_DEVICES
    started: float | None = None  # the `time.time()` that the timeout counts from


@dataclass(frozen=True)
class MemoryFigures:
    peak_allocated: int
    peak_reserved: int | None
    steady_peak_allocated: int | None
    phase_peaks: PhasePeaks | None
    peak_pinned: int | None
    peak_managed: int | None
    peak_host_tensors: int | None
    attribution: Attribution | None
    findings: tuple[Finding, ...]
    snapshot: bytes | None


@dataclass(frozen=True)
class Result:
    """What one Session found. Without status ok it has no memory figures and no times."""

    status: Status
    message: str | None = None
    caveats: tuple[Caveat, ...] = ()
    rerun_reasons: tuple[RerunReason, ...] = ()
    memory: MemoryFigures | None = None
    workspace_allowance: int | None = None
    largest_workspace: int | None = None
    step_seconds: tuple[float, ...] | None = None
    trace: StepTrace | None = None  # of one steady step
    peak_rss: int | None = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    finished_steps: int = 0
    allocator_settings: Mapping[str, str] | None = None  # as they were when the device started
    at_oom: AtOom | None = None
    applications: tuple[Application, ...] = ()  # of the job's changes
    # Of a process under a command:
    pid: int = 0
    rank: int | None = None
    world_size: int | None = None
    observed: Observed | None = None
    used_device: bool = False  # a launcher has a Session too, and allocates nothing
    ends_command: bool = False  # it has made its steps or timed out, and waits to be killed
    oom_in_last_step: str | None = None  # caught; but only the caller sees the exit status
    # Added by the caller:
    rank_peaks: tuple[int, ...] | None = None
    need: MemoryFigures | None = None  # after an OOM: the figures on a card without a limit
    smallest_gpu: str | None = None
    advice: Advice | None = None
    seconds: float = 0.0
    start_method: str | None = None
    output: str = ""


def write_job(folder: Path, job: Job) -> None:
    (folder / "job").write_bytes(pickle.dumps(job))


def read_job(folder: Path) -> Job:
    job: Job = pickle.loads((folder / "job").read_bytes())
    return job


def write_result(folder: Path, result: Result) -> None:
    """Whole or not at all, and under a name of this process's own."""
    staged = folder / f"staged-{os.getpid()}"
    try:
        staged.write_bytes(pickle.dumps(result))
        staged.rename(folder / f"result-{os.getpid()}")
    except OSError as error:
        if not says_disk_is_full(error):  # the caller finds no result then, and looks at the disk
            raise


def read_results(folder: Path) -> list[Result]:
    """One for each process that had a Session, in the order in which they ended."""
    files = sorted(folder.glob("result-*"), key=lambda file: file.stat().st_mtime_ns)
    return [pickle.loads(file.read_bytes()) for file in files]


# Both sides word these, since either may be the one that sees a run end.
def timeout_advice(job: Job) -> str:
    if isinstance(job.workload, Script):
        return "raise --timeout, or set --steps"
    return "raise `timeout` if it needs longer"


def partial_peak(size: int) -> Caveat:
    return Caveat(CaveatKind.PARTIAL, f"until then the peak was {format_bytes(size)}")
