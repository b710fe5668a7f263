"""`measure` and `sweep`."""

import sys
import warnings
from collections.abc import Iterable, Sequence

from memkit.backends.selection import select_backend
from memkit.common.words import say
from memkit.records.measurement import Measurement, Sweep
from memkit.run.progress import ProgressBar
from memkit.run.results import FilePath
from memkit.run.runs import STEPS, TIMEOUT, WARMUP, Run, Schedule, Workload


def measure(
    workload: Workload,
    *,
    backend: str = "auto",
    gpu: str | None = None,
    warmup: int = WARMUP,
    steps: int | None = STEPS,
    timeout: float | None = TIMEOUT,
    attribute: bool = True,
    snapshot: FilePath | None = None,
    advise: bool = False,
) -> Measurement:
    """Runs a Case, a Command, or a function `device -> step`, in a process of its own.

    Bad arguments raise. Whatever goes wrong in the workload becomes the result's `status`.
    `steps=None` follows a Command's whole job.
    `attribute=False` saves the time that the breakdown takes. `snapshot` names a file to write for
    pytorch.org/memory_viz. `advise` runs it again with changes that may save memory.
    """
    schedule = Schedule(warmup, steps, timeout, attribute, snapshot, advise=advise)
    return measure_all([workload], backend, gpu, schedule, keep_partial=False)[0]


def sweep(
    workloads: Iterable[Workload],
    *,
    backend: str = "auto",
    gpu: str | None = None,
    warmup: int = WARMUP,
    steps: int | None = STEPS,
    timeout: float | None = TIMEOUT,
    attribute: bool = True,
) -> Sweep:
    """`measure` for each workload; in parallel on the null backend. `timeout` is for each.

    An interrupt stops the workers. In a notebook or at a prompt, the results so far are returned.
    """
    if not isinstance(workloads, Iterable):
        raise TypeError("sweep takes a list of workloads; for a single one use memkit.measure")
    schedule = Schedule(warmup, steps, timeout, attribute)
    return measure_all(list(workloads), backend, gpu, schedule, keep_partial=is_interactive())


def measure_all(
    workloads: Sequence[Workload],
    name: str,
    gpu: str | None,
    schedule: Schedule,
    keep_partial: bool,
    quiet: bool = False,
) -> Sweep:
    """`quiet` keeps back what they print."""
    runs = [Run(workload, schedule) for workload in workloads]
    backend = select_backend(name, gpu)
    if backend.is_fallback:
        warnings.warn(f"memkit measures the CPU, not a GPU: {backend.reason}", stacklevel=3)
    results: list[Measurement] = []
    bar = ProgressBar(len(runs), lambda: sum(run.is_done for run in runs))
    try:
        for run in runs:
            run.start(backend)
        for run in runs:
            with bar.shown() as draw:
                run.wait(meanwhile=draw)
            results.append(run.result(quiet))
    except KeyboardInterrupt:
        if not keep_partial:  # a script must not go on as though it had them all
            raise
        results += [run.result(quiet) for run in runs[len(results) :] if run.is_done]
        say(f"interrupted; {len(results)} of {len(runs)} results kept")
    finally:
        for run in reversed(runs):  # the queued ones first, or each would take a freed slot
            run.cancel()
    return Sweep(results)


def is_interactive() -> bool:
    """True in a notebook's kernel, in IPython and at Python's prompt."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or bool(ipython and ipython.get_ipython())
