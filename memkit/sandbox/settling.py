"""After a run: puts its new logs and plots in place, and holds back the rest."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from memkit.sandbox import earlier_runs
from memkit.sandbox.contents import is_bytecode, is_lock, may_be_weights
from memkit.sandbox.record import (
    Created,
    Moment,
    Overlaid,
    Refused,
    View,
    is_beneath,
    read_journal,
)

# Trainers resume from the newest folder of such a name, whatever is in it.
_CHECKPOINT = re.compile(r"(?i)(checkpoint|ckpt)[-_=]?\d+")
# Such a folder is one checkpoint, even if its weights are a level down.
_NUMBERED = re.compile(r"(?i)checkpoint|ckpt|(step|epoch|iter)\D{0,6}\d|^(best|last|final)")
# Python's and torch's own, which they remove unless they are killed.
_TEMPORARY = re.compile(r"(tmp|pymp-|torchelastic_|torch-shm-dir-)\w{6,8}(\.\w+)?")
_LONGEST_POINTER = 1024


@dataclass
class HeldBack:
    """Real paths. A folder stands for all that is in it."""

    weights: list[Path] = field(default_factory=list)  # and their folders, and links to them
    changes: list[Path] = field(default_factory=list)  # to what was there before
    refused: list[Path] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def settle(view: View, keep_logs: bool, was_cut_short: bool = False) -> HeldBack:
    """Call it outside the view, once the command has ended."""
    journal, held = read_journal(view.folder), HeldBack()
    held.refused = [entry.path for entry in journal if isinstance(entry, Refused)]
    # Where each new thing is now, by the path that the command gave it.
    new = {e.path: e.path for e in journal if isinstance(e, Created) and os.path.lexists(e.path)}
    for entry in journal:
        if isinstance(entry, Overlaid) and keep_logs:
            new.update(_sort_changes(entry.changes, entry.tree, held.changes))
    weights = _weights_and_their_company(new, view)
    unwanted = set(_unwanted(new, view, was_cut_short))
    held.weights = _outermost(p for p in weights if not _is_in(p, unwanted, view))
    held.changes = [p for p in held.changes if not _is_in(p, set(), view)]
    dropped = weights | unwanted
    kept = {path for path in new if keep_logs and dropped.isdisjoint((path, *path.parents))}
    for path in sorted(new.keys() - kept, reverse=True):
        if new[path] == path:  # it is on the real disk already
            with suppress(OSError):  # a folder in which another program has put something
                path.rmdir() if _is_folder(path) else path.unlink()
    for path in sorted(kept):
        try:
            _put_in_place(new[path], path)
        except OSError as error:
            kept.remove(path)
            held.failures.append(f"{path}: {error.strerror}")
    earlier_runs.remember(p for p in kept if not (_is_folder(p) or is_bytecode(p)))
    return held


def _sort_changes(changes: Path, real: Path, held: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Yields what is new in an overlay's folder, and adds to `held` what is not."""
    changes.chmod(changes.stat().st_mode | stat.S_IRWXU)
    for stored in sorted(changes.iterdir()):
        path, mode = real / stored.name, stored.lstat().st_mode
        exists = os.path.lexists(path)
        is_file = stat.S_ISREG(mode) or stat.S_ISLNK(mode)  # a removal is stored as a device
        if stat.S_ISDIR(mode) and (not exists or _is_folder(path)):
            if not exists:
                yield path, stored
            elif _was_made_afresh(stored):
                held += [p for p in sorted(path.iterdir()) if not os.path.lexists(stored / p.name)]
            yield from _sort_changes(stored, path, held)
        elif exists and is_file and _is_same(stored, path):
            continue
        elif is_file and (not exists or earlier_runs.was_left_by_a_null_run(path)):
            yield path, stored
        elif exists and not (is_bytecode(path) or is_lock(path)):
            held.append(path)


def _was_made_afresh(folder: Path) -> bool:
    return "user.overlay.opaque" in os.listxattr(folder)


def _is_same(stored: Path, real: Path) -> bool:
    """An overlay copies a file when it is opened for writing, even if nothing is written."""
    one, other = stored.lstat(), real.lstat()
    return all(getattr(one, n) == getattr(other, n) for n in ("st_size", "st_mtime_ns", "st_mode"))


def _weights_and_their_company(new: dict[Path, Path], view: View) -> set[Path]:
    files = {path for path, stored in new.items() if _is_weights(stored, view)}
    held = files | {p for p in new if _is_folder(new[p]) and _CHECKPOINT.fullmatch(p.name)}
    for file in files:
        held |= {
            p for p in file.parents if p in new and (p == file.parent or _NUMBERED.search(p.name))
        }
    while pointers := {p for p in new.keys() - held if _points_at(p, new[p], held)}:
        held |= pointers
    # A new folder with nothing else in it, deepest first.
    has_more: set[Path] = set()
    holds_some = {parent for path in held for parent in path.parents}
    for path in sorted(new.keys() - held, reverse=True):
        if path in holds_some and path not in has_more:
            held.add(path)
        elif held.isdisjoint(path.parents):
            has_more.add(path.parent)
    return held


def _is_weights(stored: Path, view: View) -> bool:
    if not stat.S_ISREG(stored.lstat().st_mode):
        return False
    if not Moment.MADE_UP_WEIGHTS.came_before(stored, view.folder):
        return False  # real data, such as a download or tokenized text
    return not os.access(stored, os.R_OK) or may_be_weights(stored)


def _points_at(path: Path, stored: Path, held: set[Path]) -> bool:
    """A link does, an index of shards, and a file that is only a name, as DeepSpeed's `latest`."""
    status = stored.lstat()
    if stat.S_ISLNK(status.st_mode):
        name = os.readlink(stored)
    elif path.name.endswith(".index.json"):
        return any(other.parent == path.parent for other in held)
    elif held and stat.S_ISREG(status.st_mode) and 0 < status.st_size < _LONGEST_POINTER:
        name = os.fsdecode(stored.read_bytes()).strip().replace("\0", "")
    else:
        return False
    targets = {Path(os.path.normpath(start / name)) for start in (path.parent, Path.cwd())}
    return any(not held.isdisjoint((target, *target.parents)) for target in targets)


def _unwanted(new: dict[Path, Path], view: View, was_cut_short: bool) -> Iterator[Path]:
    temporary = Path(tempfile.gettempdir()).resolve()
    for path, stored in new.items():
        if is_beneath(path, view.caches):
            # A real run would take it on trust.
            if not _is_folder(stored) and Moment.MADE_UP_VALUE.came_before(stored, view.folder):
                yield path.parent if path.parent in new else path
        elif was_cut_short and path.parent == temporary and _TEMPORARY.fullmatch(path.name):
            yield path


def _is_in(path: Path, unwanted: set[Path], view: View) -> bool:
    """What stays out of a cache or a temporary folder is not worth a line in the report."""
    is_hidden_cache = is_beneath(path, view.caches[1:])
    return is_hidden_cache or not unwanted.isdisjoint((path, *path.parents))


def _outermost(paths: Iterator[Path]) -> list[Path]:
    every = set(paths)
    return sorted(path for path in every if every.isdisjoint(path.parents))


def _put_in_place(stored: Path, path: Path) -> None:
    if stored == path:
        return
    if _is_folder(stored):
        return path.mkdir(stat.S_IMODE(stored.stat().st_mode), exist_ok=True)
    staged = path.with_name(f".memkit-{os.getpid()}-{os.urandom(4).hex()}.part")
    try:
        shutil.copy2(stored, staged, follow_symlinks=False)
        # Another program may have made it while this one was copied.
        if os.path.lexists(path) and not earlier_runs.was_left_by_a_null_run(path):
            raise FileExistsError(0, "another program has written it meanwhile")
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
