"""Finds what the null device is built with: a C compiler, and the CUDA headers that torch uses."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from memkit.backends.installed import installed_torch
from memkit.common.errors import BackendUnavailableError
from memkit.common.words import say
from memkit.common.writing import raise_if_disk_is_full

HEADERS = (
    "cuda_runtime_api.h",
    "cuda.h",
    "cublas_api.h",
    "cublasLt.h",
    "cusolverDn.h",
    "cusparse.h",
    "cufft.h",
    "cufftXt.h",
    "cudnn_version.h",
    "cudnn_graph.h",
    "cudnn_ops.h",
    "cudnn_adv.h",
    "cudnn_cnn.h",
)


@dataclass(frozen=True)
class Toolchain:
    """The headers, in the order of HEADERS, and the CUDA release they are from."""

    cuda: str
    headers: tuple[Path, ...]

    @property
    def include_folders(self) -> list[Path]:
        return list(dict.fromkeys(header.parent for header in self.headers))


def find_compiler() -> list[str]:
    """The command that compiles C: $CC, or the first of the usual names."""
    if named := shlex.split(os.environ.get("CC", "")):
        if shutil.which(named[0]):
            return named
        raise BackendUnavailableError(
            f"CC names the C compiler {named[0]!r}, which was not found; correct or unset CC"
        )
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise BackendUnavailableError(
        "no C compiler was found (cc, gcc or clang); install one, "
        "for example with `apt-get install gcc libc6-dev`"
    )


@contextmanager
def announced(what: str) -> Iterator[None]:
    start = time.monotonic()
    say(f"compiling {what} for this torch, once")
    yield
    say(f"compiled {what} in {time.monotonic() - start:.0f} s")


def run_compiler(command: list[str], scratch: Path) -> subprocess.CompletedProcess[str]:
    """Raises OSError if it failed for lack of room. Its temporary files go to `scratch`."""
    done = subprocess.run(
        command,
        env=os.environ | {"LC_ALL": "C", "TMPDIR": str(scratch)},  # messages in English
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise_if_disk_is_full(done.stderr)
    return done


def find_toolchain() -> Toolchain:
    if sys.platform != "linux":
        raise BackendUnavailableError("the null device runs on Linux only (WSL 2 counts)")
    torch = installed_torch()
    if torch.cuda is None:
        raise BackendUnavailableError(
            f"torch {torch.version} is not a CUDA build; install the one on PyPI, which needs no "
            "GPU: `pip install --force-reinstall torch`"
        )
    return _toolchain_of(torch.folder.parent, torch.cuda, torch.cuda_major)


@functools.cache
def _toolchain_of(site_packages: Path, cuda: str, major: int) -> Toolchain:
    folders = _include_folders(site_packages, major)
    return Toolchain(cuda, tuple(_find_header(name, folders, cuda) for name in HEADERS))


@functools.cache
def cudnn_version() -> str | None:
    """That of the cuDNN that came with torch, as in "9.24.0". None if its header is not there."""
    torch = installed_torch()
    for folder in _include_folders(torch.folder.parent, torch.cuda_major):
        if (header := folder / "cudnn_version.h").is_file():
            text = header.read_text(errors="replace")
            return ".".join(re.findall(r"#define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) +(\d+)", text))
    return None


def _include_folders(site_packages: Path, major: int) -> list[Path]:
    """pip's folders first; then those of a torch that came from conda or a container image."""
    roots = [path / "nvidia" for path in (site_packages, *map(Path, sys.path))]
    # CUDA 13 wheels share nvidia/cu13; CUDA 12 wheels have a folder each.
    folders = [root / f"cu{major}" / "include" for root in roots]
    folders += [folder for root in roots for folder in sorted(root.glob("*/include"))]
    folders += [*Path(sys.prefix).glob("targets/*/include"), Path(sys.prefix, "include")]
    folders += [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")]
    folders += [Path("/usr/include")]
    return [folder for folder in folders if _runtime_major(folder) in (None, major)]


def _runtime_major(folder: Path) -> int | None:
    header = folder / "cuda_runtime_api.h"
    if not header.is_file():
        return None
    found = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", header.read_bytes())
    return int(found[1]) // 1000 if found else None


def _find_header(name: str, folders: list[Path], cuda: str) -> Path:
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise BackendUnavailableError(
        f"the CUDA {cuda} header {name} was not found; it comes with the nvidia-* packages that "
        "torch depends on: `pip install --force-reinstall torch`"
    )
