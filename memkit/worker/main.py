"""A process that memkit starts for one Loop: forked by the server, or spawned as

python -m memkit.worker.main FOLDER
"""

import faulthandler
import gc
import importlib
import logging
import os
import random
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import certifi
import numpy
import torch
import trustme

from memkit.backends.devices import Device
from memkit.backends.extensions import EXTENSION
from memkit.backends.null.device import NullDevice
from memkit.common.job_folder import OWN_SEED, JobFolder, read_pickle
from memkit.common.processes import detach_from_siblings, end_process
from memkit.compat.compiler import import_compiler
from memkit.compat.cuda import load_cudnn
from memkit.compat.tensors import pytree_logger_name
from memkit.sandbox.function_guard import Watcher
from memkit.worker.loop import run_loop
from memkit.worker.protocol import GRACE_SECONDS, Job
from memkit.worker.session import Session, process_device


def prepare(backend: str) -> Device:
    """All that does not depend on the job. It leaves CUDA alone, so the process can still fork."""
    import_compiler()
    importlib.import_module("cloudpickle")
    if sys.platform == "linux":  # which each function's guard would import again
        importlib.import_module("memkit.sandbox.entering")
        trustme.CA(), certifi.where()  # each takes ten times as long the first time
    _seed()  # and so does this
    device = process_device(backend)
    if isinstance(device, NullDevice):
        load_cudnn()
    EXTENSION.load()  # here, so that waiting for it takes nothing from a timeout
    return device


def work(
    device: Device,
    folder: JobFolder,
    leave: Callable[[], object] | None = None,
    watcher: Watcher | None = None,
) -> NoReturn:
    """Runs the job in `folder` and ends the process, whatever threads or exit handlers are left.

    `leave` says early that all is done, where the process holds nothing that another job needs.
    """
    worker = os.getpid()  # a fork that the workload lets run on ends here too
    try:
        job: Job = read_pickle(folder.job)
        _redirect_output(folder.output, job.timeout)
        session = Session(job, folder, device, watcher)
        try:
            session.open()
            _start_as_every_job_does(job)
            run_loop(session, job.loop)
        except BaseException as error:
            session.fail(error)
        else:
            session.finish()
    except BaseException:
        traceback.print_exc()
    finally:
        end_process(0, leave if isinstance(device, NullDevice) and os.getpid() == worker else None)


def _redirect_output(path: Path, timeout: float | None) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.close(file)
    faulthandler.enable(all_threads=False)
    if timeout is not None:
        # Native code that keeps the GIL keeps the Session from reporting. This needs no GIL.
        faulthandler.dump_traceback_later(timeout + GRACE_SECONDS / 2)
    # Importing torchao logs this twice, which in a suite would be twice for every case.
    logging.getLogger(pytree_logger_name()).addFilter(
        lambda record: "is an Enum subclass" not in record.getMessage()
    )


def _start_as_every_job_does(job: Job) -> None:
    os.chdir(job.directory)
    sys.path[:] = job.import_path
    for folder in sys.path:  # the server may have listed one before a module was written there
        sys.path_importer_cache.pop(folder, None)
    _seed()
    gc.collect()  # the collector's counts decide when tensors in a cycle are freed


def _seed() -> None:
    random.seed(OWN_SEED)
    numpy.random.seed(OWN_SEED)
    torch.manual_seed(OWN_SEED)


if __name__ == "__main__":
    detach_from_siblings()
    job_folder = JobFolder(sys.argv[1])
    prepared = prepare(read_pickle(job_folder.job).backend.name)
    gc.freeze()  # as in the server, so that collections come at the same moments
    work(prepared, job_folder)
