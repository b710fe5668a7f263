"""Builds the null device for the installed torch, once, into the user's cache."""

import hashlib
import os
import platform
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from memkit.backends.null import stubs
from memkit.backends.null.toolchain import Toolchain, find_compiler, find_toolchain, run_compiler
from memkit.common.cache import cache_root, is_intact, write_checksum
from memkit.common.errors import BackendUnavailableError
from memkit.common.writing import full_disk_advice, says_disk_is_full

SOURCES = Path(__file__).with_name("csrc")
RUNTIME = "libmemkit_null.so"
NVML = "libmemkit_null_nvml.so"
PROGRAMS = "bin"
# MEMKIT_PATH starts with the caller's Python.
_NVIDIA_SMI = '#!/bin/sh\nexec "${MEMKIT_PATH%%:*}" -P -m memkit.backends.null.nvidia_smi "$@"\n'
# The names under which torch, Triton and the linker look for a driver.
_ALIASES = {"libcuda.so.1": RUNTIME, "libcuda.so": RUNTIME, "libnvidia-ml.so.1": NVML}


def ensure_built() -> Path:
    """The folder that holds the libraries. Safe to call from many processes at once."""
    toolchain = find_toolchain()
    folder = cache_root() / f"null-cuda{toolchain.cuda}-{_fingerprint(toolchain)}"
    if any(mark in str(folder) for mark in ":;$"):
        raise BackendUnavailableError(
            f"the loader cannot search {folder}, because of a ':', ';' or '$' in it; "
            "set MEMKIT_CACHE_DIR to another folder"
        )
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not _is_whole(folder):
                _build(toolchain, folder)
    except OSError as error:
        if says_disk_is_full(error):
            raise _no_room(folder) from error
        raise BackendUnavailableError(
            f"the null device cannot be built in {folder.parent} ({error}); "
            "set MEMKIT_CACHE_DIR to a folder you can write to"
        ) from error
    return folder


def _no_room(folder: Path) -> BackendUnavailableError:
    return BackendUnavailableError(full_disk_advice(folder.parent, "MEMKIT_CACHE_DIR"))


def _is_whole(folder: Path) -> bool:
    return all(is_intact(folder / name) for name in (RUNTIME, NVML, *_ALIASES))


def _fingerprint(toolchain: Toolchain) -> str:
    digest = hashlib.sha256(f"{platform.machine()} {os.confstr('CS_GNU_LIBC_VERSION')}".encode())
    recipes = [Path(__file__), Path(stubs.__file__)]
    for path in [*sorted(SOURCES.rglob("*.[ch]")), *recipes, *toolchain.headers]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(toolchain: Toolchain, folder: Path) -> None:
    """Builds beside `folder` and renames, so that no process ever loads half a library."""
    command = [*find_compiler(), "-std=gnu11", "-O1", "-fPIC", "-shared", "-pthread"]
    # The library's calls of its own CUDA functions must not go to another library's.
    command += ["-Wl,-Bsymbolic-functions", "-Wno-deprecated-declarations"]
    command += ["-fexceptions"]  # torch's own pass through csrc/host.c
    command += [f"-I{path}" for path in (SOURCES, *toolchain.include_folders)]
    with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as scratch:
        staged = Path(scratch, "lib")
        staged.mkdir()
        generated = Path(scratch, "stubs.c")
        generated.write_text(stubs.generate_stubs(toolchain.headers))
        nvml = [SOURCES / "nvml.c", SOURCES / "linked.c"]
        runtime = [*sorted(set(SOURCES.glob("*.c")) - set(nvml)), generated]
        _compile(command, runtime, staged / RUNTIME, soname="libcuda.so.1")
        _compile(command, nvml, staged / NVML, soname="libnvidia-ml.so.1")
        for alias, target in _ALIASES.items():
            (staged / alias).symlink_to(target)
        (staged / PROGRAMS).mkdir()
        (staged / PROGRAMS / "nvidia-smi").write_text(_NVIDIA_SMI)
        (staged / PROGRAMS / "nvidia-smi").chmod(0o755)
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)


def _compile(command: list[str], sources: list[Path], output: Path, soname: str) -> None:
    arguments = [*map(str, sources), f"-Wl,-soname,{soname}", "-o", str(output), "-ldl"]
    done = run_compiler([*command, *arguments], output.parent)
    if done.returncode or not output.is_file():
        raise BackendUnavailableError(
            f"the C compiler {command[0]!r} could not build the null device (it needs the C "
            f"library's headers too: libc6-dev or glibc-devel):\n{done.stderr.strip()[-2000:]}"
        )
    write_checksum(output)
