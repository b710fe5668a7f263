"""Writes output files so that nothing is lost, and recognises a full disk however it shows."""

import errno
import os
import tempfile
from pathlib import Path

from memkit.common.sizes import MIB

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def check_writable(path: Path, what: str, start: bytes) -> None:
    """Raises before the work is done. A file is replaced only if it starts as `what` does."""
    if problem := why_not_writable(path, start):
        raise ValueError(f"cannot write {what} to {path}: {problem}; name another file")


def why_not_writable(path: Path, start: bytes) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return f"the folder {path.parent} does not exist"
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        return "permission is denied"
    if path.is_file():
        with path.open("rb") as file:
            found = file.read(64).translate(None, b"\0\xef\xbb\xbf\xff\xfe")  # any UTF
        found = b"".join(found.split())
        if found and not found.lower().startswith(start):
            return "it holds something else, which would be lost"
    return None


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one. Links and permissions stay."""
    try:
        if path.exists() and not path.is_file():  # /dev/stdout
            path.write_bytes(content)
        else:
            _replace(path, content)
    except OSError as error:
        error.filename = str(path)  # a failed write names no file, and the staged one is gone
        raise


def _replace(path: Path, content: bytes) -> None:
    target = path.resolve()
    staged = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            staged.chmod(target.stat().st_mode)
        staged.replace(target)
    finally:
        staged.unlink(missing_ok=True)


def says_disk_is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def raise_if_disk_is_full(output: str) -> None:
    """Turns what another program has printed about it into the error that it got."""
    for code in _NO_ROOM:
        if os.strerror(code) in output:
            raise OSError(code, os.strerror(code))


def is_disk_full(folder: Path) -> bool:
    """Tries a write, since free space says nothing about a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(MIB))
    except OSError as error:
        return says_disk_is_full(error)
    return False


def full_disk_advice(place: Path | str, variable: str | None = None) -> str:
    """`variable` is the one that moves `place` elsewhere."""
    other = f"set {variable} to a folder on another disk" if variable else "write to another disk"
    return f"the disk that holds {place} is full; free some space, or {other}"
