"""What a view is given, and the journal that it leaves for the caller."""

import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

# Set for a command inside a view. csrc/files.c reads it too.
VIEW_VARIABLE = "MEMKIT_VIEW"


@dataclass(frozen=True)
class View:
    """All paths are absolute, with links resolved."""

    folder: Path  # the job's own, which holds the journal
    allowed: tuple[Path, ...]  # changes beneath these are real
    downloads: tuple[Path, ...]  # so are these, except that no weights are written over
    caches: tuple[Path, ...]  # these get nothing that a made-up value may have gone into

    def is_real(self, path: Path) -> bool:
        return is_beneath(path, (self.folder, *self.allowed, *self.downloads))


class Protection(Enum):
    OVERLAY = "an overlay takes its writes, so it can run to its end"
    GUARD = "the kernel allows no overlay here, so a change to an earlier file is refused"


class Moment(Enum):
    """When a run first had something on the host that a real run would not have."""

    MADE_UP_VALUE = "made-up-value"
    MADE_UP_WEIGHTS = "made-up-weights"

    def note(self, folder: Path) -> None:
        with suppress(FileExistsError):
            (folder / self.value).touch(exist_ok=False)

    def came_before(self, file: Path, folder: Path) -> bool:
        """By the kernel's own clock, which stamps both. No program can set a ctime back."""
        mark = folder / self.value
        return mark.exists() and mark.stat().st_ctime_ns <= file.lstat().st_ctime_ns


@dataclass(frozen=True)
class Overlaid:
    tree: Path
    changes: Path  # the overlay's upper folder


@dataclass(frozen=True)
class Created:
    """On the real disk, where no overlay is."""

    path: Path


@dataclass(frozen=True)
class Refused:
    path: Path


Entry = Protection | Overlaid | Created | Refused


def add_to_journal(folder: Path, entry: Entry) -> None:
    with (folder / "journal").open("ab") as file:
        file.write(pickle.dumps(entry))


def read_journal(folder: Path) -> list[Entry]:
    entries: list[Entry] = []
    ends = FileNotFoundError, EOFError, pickle.UnpicklingError
    with suppress(*ends), (folder / "journal").open("rb") as file:
        while True:
            entries.append(pickle.load(file))
    return entries


def is_beneath(path: Path, folders: Iterable[Path]) -> bool:
    """A folder is beneath itself. As text, since `is_relative_to` takes ten times as long."""
    text = os.path.join(path, "")
    return any(text.startswith(os.path.join(folder, "")) for folder in folders)
