"""Turns a Command into the words that start it."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from memkit.backends.selection import Backend
from memkit.distributed import ranks
from memkit.integrations import launcher_in
from memkit.records.command import Command
from memkit.run.launch.environment import command_variables

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz")


def command_line(
    command: Command, backend: Backend, inherited: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """And its variables. `inherited` is the caller's. Raises ValueError for what cannot start."""
    words, assigned = [str(word) for word in command.words], {}
    while len(words) > 1 and _ASSIGNMENT.fullmatch(words[0]) and not os.path.exists(words[0]):
        name, _, assigned[name] = words.pop(0).partition("=")
    has_launcher = launcher_in(words) is not None
    if command.world_size is not None:
        _check_world_size(command.world_size, backend, {**inherited, **assigned}, has_launcher)
    variables = command_variables(command, backend, inherited, assigned, has_launcher)
    words = _executable(words, variables["PATH"])
    options = itertools.takewhile(lambda word: re.fullmatch(r"-[A-Za-z]+", word), words[1:])
    if Path(words[0]).name.startswith("python") and (
        flag := next((w for w in options if re.match(r"-[bBdOPqsuv]*[IES]", w)), None)
    ):
        raise ValueError(
            f"memkit cannot join a Python that is started with {flag}; run the command without it"
        )
    if command.world_size is None or has_launcher:  # that has its own settings
        return words, variables
    if not backend.capabilities.makes_values_up:
        words = _under_torchrun(words, ["--standalone", f"--nproc-per-node={command.world_size}"])
    elif command.ranks is not None:
        nodes, local = ranks.split_into_nodes(command.world_size)
        words = _under_torchrun(words, [f"--nnodes={nodes}", f"--nproc-per-node={local}"])
    return words, variables


def _executable(words: list[str], search_path: str) -> list[str]:
    first = words[0]
    python = _python(search_path)
    if first.startswith("-"):  # as `-m package`
        return [python, *words]
    if os.path.isfile(first):
        return [*_interpreter(Path(first), python), *words[1:]]
    if shutil.which(first, path=search_path):
        return words
    if os.path.isfile(os.path.join(first, "__main__.py")):
        return [python, "--", *words]
    if os.path.isdir(first):
        raise ValueError(f"{first} is a folder; name the script in it")
    if len(words) == 1 and " " in first:
        raise ValueError(f"there is no script or program {first!r}; give its words one by one")
    hint = "check its path" if os.sep in first or first.endswith(".py") else "for a module, use -m"
    raise ValueError(f"there is no script or program {first}; {hint}")


def _python(search_path: str) -> str:
    """For a script that is named alone: the shell's, if the shell has found `memkit` too.

    Whoever names memkit by its path, or calls it from Python, has chosen its Python with that.
    """
    typed = shutil.which("memkit")
    if typed is not None and os.path.abspath(typed) == os.path.abspath(sys.argv[0]):
        return shutil.which("python", path=search_path) or sys.executable
    return sys.executable


def _interpreter(file: Path, python: str) -> list[str]:
    """With the file's own name. Unless it says otherwise, it is for that Python."""
    try:
        with file.open("rb") as opened:
            first_line = opened.readline(256)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    named = shlex.split(os.fsdecode(first_line[2:])) if first_line.startswith(b"#!") else []
    if (
        named
        and Path(named[0]).name.startswith("python")
        and os.access(file, os.X_OK)
        and os.path.exists(named[0])
    ):
        return [*named, "--", str(file)]  # as `./train.py` would run
    if file.suffix in _PYTHON_SUFFIXES or any(word.startswith("python") for word in named):
        return [python, "--", str(file)]
    if first_line.startswith(b"\x7fELF") or file.suffix == ".exe":
        return [str(file.absolute())]
    if named and os.path.exists(named[0]):
        return [*named, str(file)]
    if file.suffix in (".sh", ".bash", ".slurm", ".sbatch"):
        return [shutil.which("bash") or "sh", str(file)]
    return [python, "--", str(file)]


def _check_world_size(
    world_size: int, backend: Backend, variables: Mapping[str, str], has_launcher: bool
) -> None:
    if "LOCAL_RANK" in variables:
        raise ValueError("torchrun has set the world size already; drop --world-size")
    if has_launcher and not backend.capabilities.makes_values_up:
        raise ValueError("the launcher sets the world size; drop --world-size")
    if backend.cards and world_size > len(backend.cards):
        raise ValueError(
            f"--world-size is {world_size}, but this machine has {len(backend.cards)} such "
            "GPUs; name a card with --gpu to play one rank without them"
        )


def _under_torchrun(words: list[str], options: list[str]) -> list[str]:
    python = words[0] if Path(words[0]).name.startswith("python") else sys.executable
    if words[0] == python:
        words = [python, "-u", *words[1:]]
    # The "--" keeps torchrun from taking the script's options for short forms of its own.
    torchrun = [python, "-P", "-m", "torch.distributed.run"]
    return [*torchrun, *options, "--no-python", "--", *words]
