"""The environment that a measured process gets. It is built nowhere else."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

import psutil

import memkit.worker
from memkit.backends.extensions import EXTENSION
from memkit.backends.installed import installed_torch
from memkit.backends.null.build import NVML, PROGRAMS, RUNTIME
from memkit.backends.null.runtime import (
    CARD_VARIABLE,
    COUNT_VARIABLE,
    FOLDER_VARIABLE,
    OWNER_VARIABLE,
    STAND_INS_VARIABLE,
    describe_for_nvml,
)
from memkit.backends.selection import Backend
from memkit.common.cache import cache_root
from memkit.common.job_folder import JOB_VARIABLE, KEPT_PREFIX, PATH_VARIABLE
from memkit.distributed import ranks
from memkit.records.command import Command
from memkit.worker.protocol import WORKER_VARIABLE

_VOLATILE_VARIABLES = ("PYTEST_CURRENT_TEST",)
_WORKER_PACKAGE = Path(memkit.worker.__file__).absolute().parent
# Its sitecustomize imports this very memkit, and joins a job if there is one.
STARTUP_FOLDER = _WORKER_PACKAGE / "startup"


# Its number rises whenever memkit changes what Inductor compiles, as null/timings.py does.
COMPILER_CACHE = "null-inductor-3"

_REMOTE_CACHES = ("AUTOGRAD", "AUTOTUNE", "BUNDLED_AUTOTUNE", "FX_GRAPH")


def worker_variables(backend: Backend, inherited: Mapping[str, str]) -> dict[str, str]:
    """`inherited` is the caller's own environment."""
    EXTENSION.start_building()
    variables = {k: v for k, v in inherited.items() if k not in _VOLATILE_VARIABLES}
    # The order of a set of strings can decide the order of allocations.
    variables.setdefault("PYTHONHASHSEED", "0")
    variables = _with_this_memkit(variables)
    variables[WORKER_VARIABLE] = "1"
    if backend.library is not None:
        return preload_environment(backend.library, variables)
    return variables if backend.card else variables | {"CUDA_VISIBLE_DEVICES": ""}


def command_variables(
    command: Command,
    backend: Backend,
    inherited: Mapping[str, str],
    assigned: Mapping[str, str],
    has_launcher: bool,
) -> dict[str, str]:
    """`assigned` are those in front of the command, as in `SEED=1 python train.py`."""
    variables = worker_variables(backend, inherited)
    variables["PATH"] = _search_path(variables)
    if not (installed_torch().folder / "__pycache__").exists():
        # As uv installs it. Each sandboxed run would compile torch again, and lose that.
        variables.setdefault("PYTHONPYCACHEPREFIX", str(cache_root() / "bytecode"))
    variables[KEPT_PREFIX + "PYTHONPATH"] = str(STARTUP_FOLDER)
    if backend.library is None or backend.profile is None:
        return variables | dict(assigned)
    preloaded = preload_environment(backend.library, {})
    variables |= {KEPT_PREFIX + name: preloaded[name] for name in ("LD_PRELOAD", "LD_LIBRARY_PATH")}
    # It picks its own cards. People set this to nothing in order to keep a run off their real ones.
    del variables["CUDA_VISIBLE_DEVICES"]
    if inherited.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        variables["CUDA_VISIBLE_DEVICES"] = inherited["CUDA_VISIBLE_DEVICES"]
    # Else `is_available` would fix the number of cards before a launcher has named it.
    variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    variables["PATH"] = os.pathsep.join([str(backend.library / PROGRAMS), variables["PATH"]])
    variables[CARD_VARIABLE] = describe_for_nvml(backend.profile)
    if not command.real_weights:
        variables[STAND_INS_VARIABLE] = "1"
    variables[OWNER_VARIABLE] = "0"  # until a Session takes them
    variables |= assigned
    variables[ranks.RANKS_VARIABLE] = _chosen_ranks(command, variables)
    if command.world_size and has_launcher:  # it may count the cards
        variables[COUNT_VARIABLE] = str(command.world_size)
    elif command.world_size and command.ranks is None:
        variables |= ranks.as_from_torchrun(0, *ranks.split_into_nodes(command.world_size))
    return variables


def helper_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """For memkit's own helpers, which take no part in the job."""
    return _with_this_memkit(
        {name: value for name, value in inherited.items() if name != JOB_VARIABLE}
    )


def _with_this_memkit(variables: Mapping[str, str]) -> dict[str, str]:
    """No package comes before those that Python would find without memkit."""
    path = dict.fromkeys([str(STARTUP_FOLDER), *variables.get("PYTHONPATH", "").split(os.pathsep)])
    added = [sys.executable, *_folders_outside_python()]
    return {
        **variables,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        PATH_VARIABLE: os.pathsep.join(added),
    }


def _search_path(variables: Mapping[str, str]) -> str:
    """The shell's. memkit's own programs come last, for `.venv/bin/memkit run torchrun ...`."""
    folders, own = os.get_exec_path(variables), sysconfig.get_path("scripts")
    # uvx has put them first, although the user has not activated that environment.
    is_from_uvx = (
        "UV" in variables and variables.get("VIRTUAL_ENV") != sys.prefix != sys.base_prefix
    )
    if is_from_uvx and folders[:1] == [own]:
        del folders[0]
    return os.pathsep.join(dict.fromkeys([*folders, own]))


def _chosen_ranks(command: Command, variables: Mapping[str, str]) -> str:
    if "LOCAL_RANK" in variables:  # memkit is itself under a launcher, and each rank has one
        return variables.get("RANK", variables["LOCAL_RANK"])
    if command.ranks is None:
        return ranks.FIRST
    return ranks.ALL if command.ranks == "all" else ",".join(map(str, command.ranks))


def preload_environment(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """`environment`, changed so that a process started in it finds the null device first."""

    def in_front(name: str, value: str) -> str:
        return ":".join(filter(None, [value, environment.get(name)]))

    # LD_PRELOAD cannot hold a path with a space in it. A bare name is searched for.
    place = "" if " " in str(folder) else os.path.join(folder, "")
    compiler_cache = Path(
        environment.get("TORCHINDUCTOR_CACHE_DIR") or folder.parent, COMPILER_CACHE
    )
    return {
        **environment,
        "LD_PRELOAD": in_front("LD_PRELOAD", f"{place}{RUNTIME}:{place}{NVML}"),
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", str(folder)),
        FOLDER_VARIABLE: str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "0",
        # Autotuning times nothing here, and some kernels have no machine code. Neither may reach
        # a cache that a real GPU reads.
        "TORCHINDUCTOR_CACHE_DIR": str(compiler_cache),
        "TRITON_CACHE_DIR": str(compiler_cache / "triton"),
        "TORCH_EXTENSIONS_DIR": str(compiler_cache / "extensions"),  # built for a card not there
        "TRITON_CACHE_MANAGER": "triton.runtime.cache:FileCacheManager",
        **{f"TORCHINDUCTOR_{cache}_REMOTE_CACHE": "0" for cache in _REMOTE_CACHES},
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # every core has a worker of its own
        # Else glibc keeps the value layer's short-lived CPU tensors in a heap that only grows.
        "MALLOC_MMAP_THRESHOLD_": environment.get("MALLOC_MMAP_THRESHOLD_", "262144"),
    }


def _folders_outside_python() -> list[str]:
    """Where memkit's packages are, if a new process might not look there, as after `pip -t`."""
    homes = installed_torch().folder.absolute().parent, Path(psutil.__file__).parents[1]
    on_path = {Path(entry).absolute() for entry in sys.path}
    installed = sys.prefix, sys.base_prefix
    return [str(home) for home in homes if home in on_path and not str(home).startswith(installed)]
