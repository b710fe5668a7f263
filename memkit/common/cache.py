"""The folder that compiled libraries are kept in, and the check that one is still whole."""

import functools
import hashlib
import os
import platform
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("MEMKIT_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "memkit"


def journals() -> Path:
    """Those of this machine's sandboxes. Several machines may share a home folder."""
    return cache_root() / "running" / platform.node()


def write_checksum(library: Path) -> None:
    _checksum_file(library.resolve()).write_bytes(_checksum(library))


def is_intact(library: Path) -> bool:
    """The loader checks nothing: it maps a library that was cut short, and SIGBUS comes later."""
    try:
        status = library.stat()
        known = _checksum_of_version(library, status.st_size, status.st_ctime_ns)
        return _checksum_file(library.resolve()).read_bytes() == known
    except OSError:
        return False


@functools.cache
def _checksum_of_version(library: Path, size: int, changed: int) -> bytes:
    return _checksum(library)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _checksum_file(library: Path) -> Path:
    return library.with_name(f"{library.name}.sha256")
