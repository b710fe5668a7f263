"""Puts the null device for the installed torch into the user's cache, once.

It is copied from the wheel, if that was built for this CUDA, and is compiled otherwise.
`make wheel` runs this module with a folder, to which it adds this CUDA's libraries.
"""

import functools
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from memkit.backends.null import stubs
from memkit.backends.null.toolchain import (
    Toolchain,
    announced,
    find_compiler,
    find_toolchain,
    run_compiler,
)
from memkit.common.cache import cache_root, is_intact, write_checksum
from memkit.common.errors import BackendUnavailableError
from memkit.common.writing import full_disk_advice, says_disk_is_full

SOURCES = Path(__file__).with_name("csrc")
PREBUILT = Path(__file__).with_name("prebuilt")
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


@functools.cache
def _fingerprint(toolchain: Toolchain) -> str:
    """Several machines may share a cache."""
    libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    return _digest(libc.encode(), *(header.read_bytes() for header in toolchain.headers))


def _name_in_a_wheel(toolchain: Toolchain) -> str:
    """Of the headers, only their functions count: types do not change within a release of CUDA."""
    return f"cuda{toolchain.cuda}-{_digest(stubs.generate_stubs(toolchain.headers).encode())}"


def _digest(*more: bytes) -> str:
    recipes = [*sorted(SOURCES.rglob("*.[ch]")), Path(__file__), Path(stubs.__file__)]
    parts = [platform.machine().encode(), *(path.read_bytes() for path in recipes), *more]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _build(toolchain: Toolchain, folder: Path) -> None:
    """Builds beside `folder` and renames, so that no process ever loads half a library."""
    with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as scratch:
        staged = Path(scratch, "lib")
        if PREBUILT.exists() and (prebuilt := PREBUILT / _name_in_a_wheel(toolchain)).is_dir():
            staged.mkdir()
            for name in (RUNTIME, NVML):
                shutil.copyfile(prebuilt / name, staged / name)
        else:
            _compile_libraries(toolchain, staged)
        for name in (RUNTIME, NVML):
            write_checksum(staged / name)
        for alias, target in _ALIASES.items():
            (staged / alias).symlink_to(target)
        (staged / PROGRAMS).mkdir()
        (staged / PROGRAMS / "nvidia-smi").write_text(_NVIDIA_SMI)
        (staged / PROGRAMS / "nvidia-smi").chmod(0o755)
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)


def _compile_libraries(toolchain: Toolchain, folder: Path) -> None:
    command = [*find_compiler(), "-std=gnu11", "-O1", "-fPIC", "-shared", "-pthread"]
    # The library's calls of its own CUDA functions must not go to another library's.
    command += ["-Wl,-Bsymbolic-functions", "-Wno-deprecated-declarations"]
    command += ["-fexceptions"]  # torch's own pass through csrc/host.c
    command += [f"-I{path}" for path in (SOURCES, *toolchain.include_folders)]
    folder.mkdir(parents=True)
    with announced("the null device"), tempfile.TemporaryDirectory(dir=folder) as scratch:
        generated = Path(scratch, "stubs.c")
        generated.write_text(stubs.generate_stubs(toolchain.headers))
        # Optimising these thousands of one-liners would take a third of the time.
        _compile([*command, "-O0", "-c", generated], compiled := generated.with_suffix(".o"))
        nvml = [SOURCES / "nvml.c", SOURCES / "linked.c"]
        runtime = [*sorted(set(SOURCES.glob("*.c")) - set(nvml)), compiled]
        _compile([*command, *runtime, "-Wl,-soname,libcuda.so.1", "-ldl"], folder / RUNTIME)
        _compile([*command, *nvml, "-Wl,-soname,libnvidia-ml.so.1", "-ldl"], folder / NVML)


def _compile(command: list[str | Path], output: Path) -> None:
    done = run_compiler([*map(str, command), "-o", str(output)], output.parent)
    if done.returncode or not output.is_file():
        raise BackendUnavailableError(
            f"the C compiler {command[0]!r} could not build the null device (it needs the C "
            f"library's headers too: libc6-dev or glibc-devel):\n{done.stderr.strip()[-2000:]}"
        )


if __name__ == "__main__":
    installed = find_toolchain()
    _compile_libraries(installed, Path(sys.argv[1], _name_in_a_wheel(installed)))
