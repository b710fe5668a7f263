"""Reads a baseline as each commit left it. Nothing is measured, and nothing is checked out."""

import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from memkit.common.errors import BadFileError
from memkit.gate.baseline import Entries, Entry, read_baseline
from memkit.gate.policy import WORK

UNCOMMITTED = "(now)"


@dataclass(frozen=True)
class Commit:
    id: str
    date: str
    subject: str


@dataclass(frozen=True)
class Point:
    """An entry as a commit left it; None if that commit removed it."""

    commit: Commit
    entry: Entry | None

    @property
    def size(self) -> int | None:
        """The peak, or the need of a run that was out of memory."""
        sizes = self.entry.sizes if self.entry else {}
        return sizes.get("peak_allocated", sizes.get("needed_allocated"))


@dataclass(frozen=True)
class Series:
    """One test on one device, with a point wherever its figures changed."""

    name: str
    device: str
    points: tuple[Point, ...]


@dataclass(frozen=True)
class History:
    commits: tuple[Commit, ...]  # the oldest first
    series: tuple[Series, ...]
    notes: tuple[str, ...] = ()


def read_history(path: Path) -> History:
    path = path.resolve()
    if not path.parent.is_dir() or path.is_dir():
        raise BadFileError(f"{path}: there is no such file; name a baseline, such as vram.json")
    notes = []
    if _git(path, "rev-parse", "--is-shallow-repository").strip() == b"true":
        notes.append("This clone is shallow; `git fetch --unshallow` gets the earlier commits.")
    versions: list[tuple[Commit, Entries]] = []
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        for commit, blob in reversed(list(_changes(path))):
            copy.unlink(missing_ok=True)
            if blob.strip("0"):  # zeros stand for a deleted file
                copy.write_bytes(_git(path, "cat-file", "blob", blob))
            try:
                versions.append((commit, read_baseline(copy)))
            except BadFileError as error:
                notes.append(f"{commit.id} is left out: {_problem(error, copy)}")
    if not versions:
        problem = notes[-1] if notes else "commit the file that `pytest --memkit-update` writes"
        raise BadFileError(f"{path}: no commit has it as a baseline; {problem}")
    try:
        if (now := read_baseline(path)) != versions[-1][1]:
            versions.append((Commit(UNCOMMITTED, "", "not committed"), now))
    except BadFileError as error:
        notes.append(f"The file as it is now is left out: {_problem(error, path)}")
    return History(tuple(commit for commit, _ in versions), _series(versions), tuple(notes))


def _problem(error: BadFileError, path: Path) -> str:
    """Without the path, and without the advice, which is for a file that can still be mended."""
    return str(error).removeprefix(f"{path}: ").partition("; ")[0].partition(", and would")[0]


def _changes(path: Path) -> Iterator[tuple[Commit, str]]:
    """The newest first, each with the file's blob. A merged branch counts as its merge."""
    log = _git(
        path,
        *("log", "--follow", "--first-parent", "-m", "--root", "--no-show-signature"),
        *("--raw", "--no-abbrev", "--no-color", "--format=%x00%H %cs %s", "--", path.name),
    )
    for record in log.decode(errors="replace").split("\0")[1:]:
        head, *rest = record.split("\n")
        commit, date, subject = head.split(" ", 2)
        if change := next((line for line in rest if line.startswith(":")), None):
            yield Commit(commit[:7], date, subject), change.split()[3]


def _git(path: Path, *arguments: str) -> bytes:
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(command, cwd=path.parent, capture_output=True)
    except FileNotFoundError:
        raise ValueError("a baseline's history is read with git; install it") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise BadFileError(f"{path}: it must be committed to a git repository ({said})")
    return done.stdout


def _series(versions: list[tuple[Commit, Entries]]) -> tuple[Series, ...]:
    keys = {
        (name, device) for _, entries in versions for name in entries for device in entries[name]
    }
    series = []
    for name, device in sorted(keys):
        points, last = [], None
        for commit, entries in versions:
            entry = entries.get(name, {}).get(device)
            if _figures(entry) != _figures(last):
                points.append(Point(commit, entry))
            last = entry
        series.append(Series(name, device, tuple(points)))
    return tuple(series)


def _figures(entry: Entry | None) -> object:
    if entry is None:
        return None
    memory = {name: size for name, size in entry.sizes.items() if name not in WORK}
    return (entry.status, memory, entry.conditions, entry.workload)
