"""The environment that a measured process gets, and the record of it that a Measurement gets."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path

import memkit.worker
from memkit._version import __version__
from memkit.backends.extensions import OPERATOR_LOG
from memkit.backends.installed import allocator_settings, installed_torch, library_versions
from memkit.backends.null.toolchain import cudnn_version
from memkit.backends.selection import Backend
from memkit.records.measurement import Environment
from memkit.worker.protocol import WORKER_VARIABLE, Job, Result, Script

_VOLATILE_VARIABLES = ("PYTEST_CURRENT_TEST",)
# Outside torch's allocator. The least and the most in the public reports of docs/backends.md.
_NCCL_BUFFERS = (544 * 10**6, 3300 * 10**6)
_WORKER_PACKAGE = Path(memkit.worker.__file__).absolute().parent
# Its sitecustomize imports this very memkit, and joins a job if there is one.
STARTUP_FOLDER = _WORKER_PACKAGE / "startup"


def worker_variables(backend: Backend) -> dict[str, str]:
    OPERATOR_LOG.ensure_built()  # here, so that it takes nothing from a job's timeout
    variables = {k: v for k, v in os.environ.items() if k not in _VOLATILE_VARIABLES}
    # The order of a set of strings can decide the order of allocations.
    variables.setdefault("PYTHONHASHSEED", "0")
    inherited = variables.get("PYTHONPATH", "").split(os.pathsep)
    path = [str(STARTUP_FOLDER), *inherited, *_folders_outside_python()]
    variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, path)))
    return backend.worker_environment({**variables, WORKER_VARIABLE: "1"})


def _folders_outside_python() -> list[str]:
    """Where torch and memkit are, if a new process might not look there, as after `pip -t`."""
    homes = installed_torch().folder.absolute().parent, _WORKER_PACKAGE.parents[1]
    on_path = {Path(entry).absolute() for entry in sys.path}
    installed = sys.prefix, sys.base_prefix
    return [str(home) for home in homes if home in on_path and not str(home).startswith(installed)]


def describe_script_run(job: Job, result: Result) -> Environment:
    """With the steps that the script has made, which may be fewer than were asked for."""
    assert isinstance(job.workload, Script)
    warmup = min(job.workload.warmup, result.finished_steps)
    steps = result.finished_steps - warmup
    return describe_environment(job.backend, warmup, steps, result.world_size or 1)


def describe_environment(backend: Backend, warmup: int, steps: int, world_size: int) -> Environment:
    torch = installed_torch()
    return Environment(
        backend=backend.name,
        backend_reason=backend.reason,
        gpu=backend.gpu_name,
        gpu_memory=backend.gpu_memory,
        context_allowance=backend.card.context if backend.card else None,
        nccl_allowance=_NCCL_BUFFERS if backend.card and world_size > 1 else None,
        memkit=__version__,
        python=platform.python_version(),
        torch=torch.version,
        cuda=torch.cuda,
        cudnn=cudnn_version() if backend.card else None,
        libraries={name: version for name, version in library_versions().items() if version},
        allocator_settings=allocator_settings(),
        warmup=warmup,
        steps=steps,
        world_size=world_size,
        start_method=None,
    )
