"""What is real in a sandbox, and the journal that it leaves for the caller."""

import os
import pickle
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from memkit.common.cache import cache_root
from memkit.integrations import Holds, libraries
from memkit.records.command import ANY_HOST, parse_host
from memkit.records.measurement import RefusedRequest

SANDBOX_VARIABLE = "MEMKIT_SANDBOX"  # the job's folder, for a command. csrc/ reads it too
NETWORK_VARIABLE = "MEMKIT_ALLOW_NETWORK"  # hosts, with commas between them


@dataclass(frozen=True)
class Policy:
    """All paths are absolute, with links resolved."""

    folder: Path  # the job's own
    journal: Path
    hosts: tuple[str, ...] = ()  # requests to these are real
    allowed: tuple[Path, ...] = ()  # changes beneath these are real
    downloads: tuple[Path, ...] = ()  # caches, which keep only what came whole from the network

    @property
    def guards_files(self) -> bool:
        return Path("/") not in self.allowed

    @property
    def guards_network(self) -> bool:
        return ANY_HOST not in self.hosts

    def is_real(self, path: Path) -> bool:
        return is_beneath(path, (self.folder, *self.allowed))

    def allows(self, host: str, port: int | None) -> bool:
        return any(
            parse_host(each) in ((host.lower(), port), (host.lower(), None)) for each in self.hosts
        )

    def note(self, entry: "Entry") -> None:
        descriptor = os.open(self.journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, pickle.dumps(entry))
        finally:
            os.close(descriptor)


def allowed_hosts(named: Iterable[str], variables: Mapping[str, str]) -> tuple[str, ...]:
    """Raises ValueError for one that is no host."""
    hosts = (*named, *filter(None, re.split(r"[,\s]+", variables.get(NETWORK_VARIABLE, ""))))
    return tuple(host for host in hosts if parse_host(host))


def cache_folders(holding: Holds, variables: Mapping[str, str], directory: str) -> list[Path]:
    """Made now, since only a folder that exists can be mounted. None holds the project."""
    home = variables.get("HOME") or os.path.expanduser("~")
    known = {"XDG_CACHE_HOME": variables.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")}
    known |= {"TMPDIR": tempfile.gettempdir(), "USER": variables.get("USER") or "root"}
    found = [cache_root()] if holding is Holds.KERNELS else []
    for cache in (cache for library in libraries() for cache in library.caches):
        place = variables.get(cache.variable) or cache.default.format_map(known)
        known[cache.variable] = place = os.path.expanduser(place)
        if cache.holds is holding:
            found.append(Path(directory, place))
            with suppress(OSError):
                found[-1].mkdir(parents=True, exist_ok=True)
    return [path.resolve() for path in found if not Path(directory).is_relative_to(path.resolve())]


class Protection(Enum):
    OVERLAY = "an overlay takes its writes"
    GUARD = "the kernel allows no overlay here, so new files are real until the command has ended"


@dataclass(frozen=True)
class Overlaid:
    tree: Path
    changes: Path  # the overlay's upper folder


@dataclass(frozen=True)
class Storage:
    """Of overlays, outside the job's folder."""

    path: Path


@dataclass(frozen=True)
class Created:
    """On the real disk, where no overlay is."""

    path: Path


@dataclass(frozen=True)
class Downloaded:
    sha256: str


Entry = Policy | Protection | Overlaid | Storage | Created | Downloaded | RefusedRequest


def read_journal(journal: Path) -> list[Entry]:
    entries: list[Entry] = []
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), journal.open("rb") as file:
        while True:
            entries.append(pickle.load(file))
    return entries


def is_beneath(path: Path, folders: Iterable[Path]) -> bool:
    """A folder is beneath itself. As text, since `is_relative_to` takes ten times as long."""
    text = os.path.join(path, "")
    return any(text.startswith(os.path.join(folder, "")) for folder in folders)
