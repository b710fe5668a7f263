"""Turns a Command into the words and variables that start it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from memkit.backends.launcher_names import launcher_in
from memkit.backends.selection import Backend
from memkit.distributed import ranks
from memkit.records.command import Command
from memkit.worker.names import KEPT_PREFIX

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz")


@dataclass(frozen=True)
class CommandLine:
    words: tuple[str, ...]
    variables: Mapping[str, str]


def command_line(command: Command, backend: Backend, inherited: Mapping[str, str]) -> CommandLine:
    """`inherited` is what any measured process gets. Raises ValueError for what cannot start."""
    words = [str(word) for word in command.words]
    variables = _with_memkits_programs(inherited) | _kept_on_paths(inherited, backend)
    variables = backend.command_environment(variables)
    while len(words) > 1 and _ASSIGNMENT.fullmatch(words[0]) and not os.path.exists(words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    has_launcher = launcher_in(words) is not None
    words = _executable(words, variables["PATH"])
    if not backend.capabilities.runs_kernels:
        variables[ranks.RANKS_VARIABLE] = _chosen_ranks(command, variables)
    if command.world_size is None:
        return CommandLine(tuple(words), variables)
    _check_world_size(command.world_size, backend, variables, has_launcher)
    nodes, local = ranks.split_into_nodes(command.world_size)
    if backend.capabilities.runs_kernels:
        words = _under_torchrun(words, ["--standalone", f"--nproc-per-node={command.world_size}"])
    elif has_launcher:  # it has its own settings, and may count the cards
        variables |= backend.node_environment(command.world_size)
    elif command.ranks is None:
        variables |= ranks.as_from_torchrun(0, nodes, local)
    else:
        words = _under_torchrun(words, [f"--nnodes={nodes}", f"--nproc-per-node={local}"])
    return CommandLine(tuple(words), variables)


def _with_memkits_programs(variables: Mapping[str, str]) -> dict[str, str]:
    """So that `.venv/bin/memkit run torchrun ...` finds the torchrun and the Python beside it."""
    folders, own = os.get_exec_path(variables), sysconfig.get_path("scripts")
    return {**variables, "PATH": os.pathsep.join(folders if own in folders else [own, *folders])}


def _kept_on_paths(variables: Mapping[str, str], backend: Backend) -> dict[str, str]:
    kept = {"PYTHONPATH": variables["PYTHONPATH"].partition(os.pathsep)[0]}
    kept |= {k: v for k, v in backend.worker_environment({}).items() if k.startswith("LD_")}
    return {KEPT_PREFIX + name: value for name, value in kept.items()}


def _executable(words: list[str], search_path: str) -> list[str]:
    first = words[0]
    if first.startswith("-"):  # as `-m package`
        return [sys.executable, *words]
    if os.path.isfile(first):
        return [*_interpreter(Path(first)), *words[1:]]
    if shutil.which(first, path=search_path):
        return words
    if os.path.isfile(os.path.join(first, "__main__.py")):
        return [sys.executable, "--", *words]
    if os.path.isdir(first):
        raise ValueError(f"{first} is a folder; name the script in it")
    if len(words) == 1 and " " in first:
        raise ValueError(f"there is no script or program {first!r}; give its words one by one")
    hint = "check its path" if os.sep in first or first.endswith(".py") else "for a module, use -m"
    raise ValueError(f"there is no script or program {first}; {hint}")


def _interpreter(file: Path) -> list[str]:
    """With the file's own name. Unless it says otherwise, it is for memkit's own Python."""
    try:
        with file.open("rb") as opened:
            first_line = opened.readline(256)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    named = shlex.split(os.fsdecode(first_line[2:])) if first_line.startswith(b"#!") else []
    if file.suffix in _PYTHON_SUFFIXES or any(word.startswith("python") for word in named):
        return [sys.executable, "--", str(file)]
    if first_line.startswith(b"\x7fELF") or file.suffix == ".exe":
        return [str(file.absolute())]
    if named and os.path.exists(named[0]):
        return [*named, str(file)]
    if file.suffix in (".sh", ".bash", ".slurm", ".sbatch"):
        return [shutil.which("bash") or "sh", str(file)]
    return [sys.executable, "--", str(file)]


def _chosen_ranks(command: Command, variables: Mapping[str, str]) -> str:
    if "LOCAL_RANK" in variables:  # memkit is itself under a launcher, and each rank has one
        return variables.get("RANK", variables["LOCAL_RANK"])
    if command.ranks is None:
        return ranks.FIRST
    return ranks.ALL if command.ranks == "all" else ",".join(map(str, command.ranks))


def _check_world_size(
    world_size: int, backend: Backend, variables: Mapping[str, str], has_launcher: bool
) -> None:
    if "LOCAL_RANK" in variables:
        raise ValueError("torchrun has set the world size already; drop --world-size")
    if has_launcher and backend.capabilities.runs_kernels:
        raise ValueError("the launcher sets the world size; drop --world-size")
    if backend.cards and world_size > len(backend.cards):
        raise ValueError(
            f"--world-size is {world_size}, but this machine has {len(backend.cards)} such "
            "GPUs; name a card with --gpu to play one rank without them"
        )


def _under_torchrun(words: list[str], options: list[str]) -> list[str]:
    if words[0] == sys.executable:
        words = [sys.executable, "-u", *words[1:]]
    # The "--" keeps torchrun from taking the script's options for short forms of its own.
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run"]
    return [*torchrun, *options, "--no-python", "--", *words]
