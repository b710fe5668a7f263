"""After a run: takes away all that the command wrote, and keeps the small files for reading.

If the caller was killed, a shell that outlives it runs `python -m memkit.sandbox.holding_back`.
If that was killed too, the next memkit command finds the journal.
"""

import hashlib
import itertools
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from memkit.common.cache import cache_root, journals
from memkit.common.sizes import MIB
from memkit.integrations import libraries
from memkit.records.measurement import HeldBack, RefusedRequest
from memkit.sandbox.policy import (
    Created,
    Downloaded,
    Entry,
    Overlaid,
    Policy,
    Storage,
    is_beneath,
    read_journal,
)

LARGEST_KEPT, MOST_KEPT_BYTES, MOST_KEPT_FILES, RUNS_KEPT = 16 * MIB, 128 * MIB, 2000, 10
_MOST_NAMED = 100
_HEARTBEAT_SLACK = 0.5  # seconds; the supervisor touches the journal more often than that


def new_journal() -> tuple[Path, BaseFileLock]:
    """Where a restart does not lose it, and the lock that says that its run is alive."""
    (folder := journals()).mkdir(parents=True, exist_ok=True)
    journal = folder / f"{os.getpid()}-{os.urandom(4).hex()}.journal"
    (lock := _lock_of(journal)).acquire()
    return journal, lock


def hold_back(journal: Path, keeps_files: bool, after_a_kill: bool = False) -> HeldBack:
    """Call it outside the sandbox, once the command has ended. Nothing of the job is left then."""
    entries = read_journal(journal)
    if not (entries and isinstance(policy := entries[0], Policy)):
        journal.unlink(missing_ok=True)
        return HeldBack()
    created = {e.path for e in entries if isinstance(e, Created) and os.path.lexists(e.path)}
    if after_a_kill:  # what has changed since then is a later run's, and may be real
        end = journal.stat().st_mtime + _HEARTBEAT_SLACK
        created = {path for path in created if _is_folder(path) or path.lstat().st_ctime <= end}
    created -= _downloads(created, policy, entries)
    # Where each is now, by the path that the command gave it.
    written = {path: path for path in created}
    for entry in entries:
        if keeps_files and isinstance(entry, Overlaid):
            written |= _changes(entry)
    folder = None
    named = sorted(path for path in written if _is_worth_naming(path, written[path], policy))
    if keeps_files:
        with suppress(OSError):  # a full disk must not keep them from being taken away
            folder = _keep({path: written[path] for path in named})
    for path in sorted(created, reverse=True):
        with suppress(OSError):  # a folder in which another program has put something
            path.rmdir() if _is_folder(path) else path.unlink()
    for place in (*(e.path for e in entries if isinstance(e, Storage)), policy.folder):
        _remove_tree(place)
    journal.unlink(missing_ok=True)
    named.sort(key=lambda path: not path.is_relative_to(os.getcwd()))
    return HeldBack(
        folder=str(folder) if folder else None,
        files=tuple(map(str, named[:_MOST_NAMED])),
        file_count=len(named),
        requests=refused_requests(entries),
    )


def refused_requests(entries: Iterable[Entry]) -> tuple[RefusedRequest, ...]:
    counts = Counter(entry for entry in entries if isinstance(entry, RefusedRequest))
    return tuple(replace(request, count=count) for request, count in counts.items())


def clear_killed_runs() -> list[str]:
    """Those of this machine. Returns a sentence for each that had left files."""
    cleared = []
    for journal in journals().glob("*.journal"):
        with suppress(Timeout, OSError), (lock := _lock_of(journal)).acquire(blocking=False):
            _raise_if_supervised(journal)
            has_new_files = any(isinstance(entry, Created) for entry in read_journal(journal))
            cleared.append(hold_back(journal, keeps_files=has_new_files, after_a_kill=True))
            os.unlink(lock.lock_file)
    return [
        f"a run that was killed had left {held.file_count:,} made-up files, such as "
        f"{held.files[0]}; "
        f"they are removed now, and the small ones are in {held.folder}"
        for held in cleared
        if held.file_count
    ]


def _raise_if_supervised(journal: Path) -> None:
    """Its caller is dead, but its command may still make files, and its own shell clears them."""
    if sys.platform == "linux":
        import fcntl

        with journal.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _lock_of(journal: Path) -> BaseFileLock:
    return FileLock(journal.with_suffix(".lock"), thread_local=False)


def _downloads(created: set[Path], policy: Policy, entries: list[Entry]) -> set[Path]:
    """What stays in a cache: files that came whole through the proxy, and its own notes on them."""
    checksums = {entry.sha256 for entry in entries if isinstance(entry, Downloaded)}
    notes = [cache.notes for library in libraries() for cache in library.caches if cache.notes]
    cached, kept = {path for path in created if is_beneath(path, policy.downloads)}, set()
    for path in cached:
        with suppress(OSError):
            if any(re.search(pattern, str(path)) for pattern in notes):
                kept.add(path)
            elif checksums and stat.S_ISREG(path.lstat().st_mode):
                with path.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() in checksums:
                        kept.add(path)
    links = (path for path in cached if path.is_symlink() and path.exists())
    return kept | {
        link for link in links if link.resolve() in kept or link.resolve() not in created
    }


def _changes(overlay: Overlaid) -> dict[Path, Path]:
    found = {}
    for stored in _all_beneath(overlay.changes):
        path = overlay.tree / stored.relative_to(overlay.changes)
        with suppress(OSError):
            if not (os.path.lexists(path) and _is_same(stored, path)):
                found[path] = stored
    return found


def _is_same(stored: Path, real: Path) -> bool:
    """An overlay copies a file when it is opened for writing, even if nothing is written."""
    one, other = stored.lstat(), real.lstat()
    return all(getattr(one, n) == getattr(other, n) for n in ("st_size", "st_mtime_ns", "st_mode"))


def _is_worth_naming(path: Path, stored: Path, policy: Policy) -> bool:
    is_scratch = "__pycache__" in path.parts or is_beneath(
        path, [*policy.downloads, Path("/dev/shm")]
    )
    is_scratch |= any(path.name in library.scratch_files for library in libraries())
    return not (is_scratch or _is_folder(stored))


def _keep(written: dict[Path, Path]) -> Path | None:
    """Copies the smallest, which the logs are among. Only the last few runs' folders stay."""
    statuses = {path: stored.lstat() for path, stored in written.items()}
    sizes = {
        p: s.st_size
        for p, s in statuses.items()
        if stat.S_ISREG(s.st_mode) and s.st_size <= LARGEST_KEPT
    }
    paths = sorted(sizes, key=sizes.__getitem__)[:MOST_KEPT_FILES]
    if not paths:
        return None
    (top := cache_root() / "held-back").mkdir(exist_ok=True)
    earlier = sorted(top.iterdir(), key=lambda folder: -folder.stat().st_mtime_ns)
    for old in earlier[RUNS_KEPT - 1 :]:
        _remove_tree(old)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=top))
    for path, total in zip(paths, itertools.accumulate(map(sizes.__getitem__, paths)), strict=True):
        with suppress(PermissionError):
            if total <= MOST_KEPT_BYTES:
                (copy := folder / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(written[path], copy)
    return folder


def _all_beneath(top: Path) -> Iterator[Path]:
    """An overlay's work folder has no permissions, and a command may have made others such."""
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in (*folders, *files)):
            if _is_folder(path):
                with suppress(OSError):
                    path.chmod(0o700)
            yield path


def _remove_tree(top: Path) -> None:
    list(_all_beneath(top))
    shutil.rmtree(top, ignore_errors=True)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


if __name__ == "__main__":
    clear_killed_runs()
    _remove_tree(Path(sys.argv[1]))
