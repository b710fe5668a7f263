"""Mounts an overlay in front of each writable tree, for this process and all that it starts.

The kernel never writes to an overlay's lower folder, so no kill and no power cut can harm it.
"""

import ctypes
import itertools
import os
import re
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from memkit.sandbox.policy import Overlaid, Policy, is_beneath

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 4096, 16384, 1 << 19
# Devices and sockets do not work through an overlay.
SYSTEM_FOLDERS = tuple(map(Path, ("/proc", "/sys", "/dev", "/run")))
# How far a folder that is not the user's is searched for some that are, as in /data/team/name.
_DEEPEST_SEARCH, _WIDEST_SEARCH = 3, 256
_MOST_ADOPTED, _MOST_ADOPTED_BYTES = 5000, 64 * 2**20

_libc = ctypes.CDLL(None, use_errno=True)


def can_overlay(storage: Path) -> bool:
    """Tried in a fork: Ubuntu lets a process into a namespace, and only then denies it all."""
    if (child := os.fork()) == 0:
        try:
            _try_an_overlay(storage / "trial")
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


class Overlays:
    """A tree that the kernel refuses is left out. Make it before any thread is started."""

    def __init__(self, policy: Policy, storage: Path, sockets: Iterable[Path]) -> None:
        """`sockets` are those of other programs that have to work; none does through an overlay."""
        here, self._policy = Path.cwd(), policy
        self.has_every_id = _enter_namespace()
        self._real = [
            p for p in (*policy.downloads, *policy.allowed, policy.folder, *sockets) if p.exists()
        ]
        self._storage, self._stored, self._layers = storage, _handle(storage), itertools.count()
        self.trees: dict[Path, Path] = {}  # with a handle on what is really there
        self._mounts = {path: _handle(path) for path in sorted(self._real)}
        trees = _Trees(here, self.has_every_id).beneath(Path("/"), 0)
        for tree in [tree for tree in trees if not is_beneath(tree, self._real)]:
            with suppress(OSError):
                self._cover(tree, _handle(tree), None if self.has_every_id else here)
        os.chdir(here)  # or this process would stay beneath the overlay

    def covers(self, path: Path) -> bool:
        return is_beneath(path, self.trees) and not is_beneath(path, self._real)

    def is_foreign(self, status: os.stat_result) -> bool:
        return not self.has_every_id and _is_foreign(status)

    def make_writable(self, folder: Path) -> None:
        """An overlay cannot copy a folder of a shared group, but need not copy its own top."""
        if self.has_every_id or not self.covers(folder) or not os.access(folder, os.W_OK):
            return
        tree = max(tree for tree in self.trees if folder.is_relative_to(tree))
        between = (path for path in (folder, *folder.parents) if tree in path.parents)
        if any(_is_foreign(path.stat()) for path in between):
            self._cover(folder, _handle(self.trees[tree] / folder.relative_to(tree)))

    def make_the_rest_read_only(self) -> None:
        """For a kernel that allows overlays, but not the guard. Downloads are then not kept."""
        kept_open = [*self.trees, *map(Path, ("/proc", "/sys", "/dev"))]
        for path in self._policy.downloads:
            with suppress(OSError):
                self._cover(path, self._mounts[path])
                kept_open.append(path)
        for path in (*self._policy.allowed, self._policy.folder):
            _mount(path, path, None, _BIND | _RECURSIVE)  # so that it has flags of its own
        for point in _mount_points():
            if not (is_beneath(point, kept_open) or self._policy.is_real(point)) and point.exists():
                # A remount must repeat the flags that are locked. They have one number in both.
                flags = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
                _mount(None, point, None, _REMOUNT | _BIND | _READ_ONLY | flags)
        os.chdir(os.getcwd())

    def _cover(self, tree: Path, real: Path, project: Path | None = None) -> None:
        layer = self._stored / (number := str(next(self._layers)))
        _copy_folder(tree, layer / "changes")
        if project and project.is_relative_to(tree):
            _adopt_foreign_files(tree, project, layer / "changes")
        _mount_overlay(tree, layer, real)
        self.trees[tree] = real
        for path, handle in sorted(self._mounts.items()):  # the new mount has hidden these
            if tree in path.parents:
                _mount(handle, path, None, _BIND | _RECURSIVE)
        self._mounts[tree] = _handle(tree)
        # Only now: the journal may be in this tree, and the overlay would have taken the line.
        self._policy.note(Overlaid(tree, self._storage / number / "changes"))


def _is_foreign(status: os.stat_result) -> bool:
    """A user namespace knows one user and one group. An overlay cannot copy what is another's."""
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def _has_all_ids() -> bool:
    return Path("/proc/self/uid_map").read_text().split()[2:3] != ["1"]


class _Trees:
    """The largest folders that can take an overlay: the kernel refuses one with a mount in it."""

    def __init__(self, here: Path, has_every_id: bool) -> None:
        self._here, self._has_every_id = here, has_every_id
        self._mounts = _mount_points()
        self._above_a_mount = {parent for point in self._mounts for parent in point.parents}
        self._landmarks = here, Path(os.path.expanduser("~")), Path(tempfile.gettempdir())

    def beneath(self, folder: Path, depth: int) -> Iterator[Path]:
        if folder in SYSTEM_FOLDERS or self._mounts.get(folder) == "autofs":
            return
        with suppress(OSError):
            if folder not in self._above_a_mount and self._is_usable(folder):
                yield folder
                return
            depth = 0 if folder in self._mounts else depth
            for child in self._worth_a_look(folder, depth):
                yield from self.beneath(child, depth + 1)

    def _is_usable(self, folder: Path) -> bool:
        if not os.access(folder, os.W_OK):
            return False
        if self._has_every_id or folder == self._here:
            return True
        status = folder.stat()
        return not _is_foreign(status) or bool(status.st_mode & stat.S_IWOTH)

    def _worth_a_look(self, folder: Path, depth: int) -> list[Path]:
        children = {
            folder / known.relative_to(folder).parts[0]
            for known in (*self._landmarks, *self._mounts)
            if folder in known.parents
        }
        children.add(folder / self._landmarks[1].name)  # as in /scratch/name
        is_split_by_a_mount = folder in self._above_a_mount and os.access(folder, os.W_OK)
        if depth < _DEEPEST_SEARCH or is_split_by_a_mount:
            with suppress(OSError), os.scandir(folder) as entries:
                children |= {Path(e.path) for e in itertools.islice(entries, _WIDEST_SEARCH)}
        # Looking at an automounted folder would mount it.
        unmounted = {child for child in children if self._mounts.get(child) == "autofs"}
        return sorted(c for c in children - unmounted if os.path.isdir(c) and not c.is_symlink())


def _enter_namespace() -> bool:
    """True if that took no user namespace, as for root."""
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNTS):
        _check(_libc.unshare(_NEW_MOUNTS | _NEW_USERS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount(None, Path("/"), None, _SLAVE | _RECURSIVE)  # no mount of ours is seen outside
    return _has_all_ids()


def _try_an_overlay(trial: Path) -> None:
    _enter_namespace()
    (trial / "tree" / "old").mkdir(parents=True)
    (trial / "changes").mkdir()
    _mount_overlay(trial / "tree", trial)
    # This takes extended attributes, which the storage's file system may lack.
    (trial / "tree" / "old").rmdir()
    (trial / "tree" / "old").mkdir()


def _mount_overlay(tree: Path, layer: Path, real: Path | None = None) -> None:
    (layer / "work").mkdir()
    folders = {"lowerdir": real or tree, "upperdir": layer / "changes", "workdir": layer / "work"}
    # By handle, since a comma or a colon in a path would end the option.
    options = [f"{name}={_handle(path)}" for name, path in folders.items()]
    try:  # "volatile": nothing here needs to reach the disk, which a sync would wait for
        _mount("overlay", tree, "overlay", 0, ",".join([*options, "userxattr", "volatile"]))
    except OSError:  # gVisor does not know it
        _mount("overlay", tree, "overlay", 0, ",".join([*options, "userxattr"]))


def _adopt_foreign_files(tree: Path, here: Path, changes: Path) -> None:
    """Gives the overlay copies of its own, of what the user may change in the project."""
    room = _MOST_ADOPTED_BYTES
    for path in (here, *itertools.islice(_nearest_first(here), _MOST_ADOPTED)):
        with suppress(OSError):
            status, relative = path.lstat(), path.relative_to(tree)
            if path != here and not (_is_foreign(status) and os.access(path, os.W_OK)):
                continue
            for parent in reversed(relative.parents):
                _copy_folder(tree / parent, changes / parent)
            if stat.S_ISDIR(status.st_mode):
                _copy_folder(path, changes / relative)
            elif stat.S_ISREG(status.st_mode) and status.st_size <= room:
                room -= status.st_size
                shutil.copy2(path, changes / relative)


def _nearest_first(top: Path) -> Iterator[Path]:
    folders = deque([top])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    folders.append(Path(entry.path))
                yield Path(entry.path)


def _copy_folder(folder: Path, copy: Path) -> None:
    """Without what is in it."""
    if not copy.exists():
        copy.mkdir(parents=True)
        status = folder.stat()
        copy.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        with suppress(OSError):
            os.chown(copy, status.st_uid, status.st_gid)


def _mount_points() -> dict[Path, str]:
    """With the type of each one's file system."""
    points = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        points[Path(os.fsdecode(point))] = fields[fields.index(b"-") + 1].decode()
    return points


def _handle(folder: Path) -> Path:
    """A path that leads to this folder whatever is mounted over it later."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def _mount(
    source: Path | str | None, target: Path, kind: str | None, flags: int, options: str = ""
) -> None:
    texts = [text and os.fsencode(text) for text in (source, target, kind)]
    _check(_libc.mount(*texts, ctypes.c_ulong(flags), os.fsencode(options)))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
