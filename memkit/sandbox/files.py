"""Where no overlay takes a command's writes: its new files are noted, and others stay as they are.

A change to an earlier file goes to a copy in the job's folder, which later opens of it get too.
"""

import errno
import os
import shutil
import stat
from pathlib import Path

from memkit.sandbox.calls import Action, Answer, Call
from memkit.sandbox.overlay import Overlays
from memkit.sandbox.policy import Created, Overlaid, Policy, is_beneath

_KERNEL_FOLDERS = Path("/proc"), Path("/sys")
_SHARED_MEMORY = Path("/dev/shm")


class FileGuard:
    def __init__(self, policy: Policy, overlays: Overlays | None) -> None:
        self._policy, self._overlays = policy, overlays
        self._store = policy.folder / "copies"
        self._created: set[Path] = set()
        self._copies: dict[Path, Path] = {}
        self._removed: set[Path] = set()  # as far as the command knows
        self._store.mkdir()
        policy.note(Overlaid(Path("/"), self._store))

    def judge(self, call: Call) -> Answer | Path:
        if call.action is Action.READ:
            return self._read(call)
        first, last = call.paths[0], call.paths[-1]
        if call.action is Action.WRITE and self._leads_to_a_moved_file(call):
            (link := call.link).unlink()
            link.touch() if call.flags & os.O_TRUNC else shutil.copy2(first, link)
            return Answer.GO_AHEAD
        if self._overlays:
            for path in call.paths:
                self._overlays.make_writable(path if call.action is Action.ENTER else path.parent)
        if call.action in (Action.RENAME, Action.LINK) and any(map(self._is_earlier, call.paths)):
            return self._give_a_name(first, last, call.action)
        if call.action is not Action.ENTER and self._is_earlier(last):
            return self._change(last, call)
        if call.action is Action.RENAME and first.is_dir():  # all that is in it gets a new name too
            for path in [path for path in self._created if first in path.parents]:
                self.note_new(last / path.relative_to(first))
        if call.action not in (Action.ALTER, Action.REMOVE, Action.ENTER) and not os.path.lexists(
            last
        ):
            self.note_new(last)
        return Answer.GO_AHEAD

    def note_new(self, path: Path) -> None:
        if path not in self._created and not (
            self._policy.is_real(path) or self._is_overlaid(path)
        ):
            self._created.add(path)
            # torch makes one of these for each tensor that it shares, and unlinks it itself.
            if not (path.parent == _SHARED_MEMORY and path.name.startswith(("torch_", "sem."))):
                self._policy.note(Created(path))

    def _is_overlaid(self, path: Path) -> bool:
        return self._overlays is not None and self._overlays.covers(path)

    def _is_earlier(self, path: Path) -> bool:
        """True if a call would change what was there before the run."""
        if path in self._created or not os.path.lexists(path):
            return False
        if self._policy.is_real(path) or is_beneath(path, _KERNEL_FOLDERS):
            return False
        status = path.lstat()
        if stat.S_ISCHR(status.st_mode) and is_beneath(path, [Path("/dev")]):
            return False  # a terminal or a GPU
        if self._overlays and self._overlays.covers(path):
            return self._overlays.is_foreign(status)
        # Other programs wait for such a lock while this one downloads.
        return not (path.suffix == ".lock" and is_beneath(path, self._policy.downloads))

    def _leads_to_a_moved_file(self, call: Call) -> bool:
        """By the link that is its new name."""
        return call.paths[0] in self._removed and call.link in self._created

    def _read(self, call: Call) -> Answer | Path:
        if not (self._copies or self._removed):
            return Answer.GO_AHEAD
        if self._leads_to_a_moved_file(call):
            return Answer.GO_AHEAD
        if call.paths[0] in self._removed and not call.paths[0].is_dir():
            raise OSError(errno.ENOENT, "")
        return self._copies.get(call.paths[0], Answer.GO_AHEAD)

    def _change(self, path: Path, call: Call) -> Answer | Path:
        is_removed = path in self._removed
        if call.action is Action.WRITE:
            return self._write(path, call)
        if call.action is Action.CREATE:
            if not is_removed:
                raise OSError(errno.EEXIST, "")
            self._removed.remove(path)
        elif call.action is Action.REMOVE:
            inside = path.iterdir() if path.is_dir() and not path.is_symlink() else ()
            if not self._removed.issuperset(inside):
                raise OSError(errno.ENOTEMPTY, "")
            self._remove(path)
        return Answer.PRETEND

    def _write(self, path: Path, call: Call) -> Answer | Path:
        if path.is_dir():  # an unnamed temporary file in there
            return Answer.GO_AHEAD
        if call.flags & os.O_EXCL and path not in self._removed:
            raise OSError(errno.EEXIST, "")
        if not (path.is_file() and os.access(path, os.W_OK)):  # a pipe leads to another program
            raise OSError(errno.EACCES, "")
        copy = self._copies.get(path) or self._place_for(path)
        if not copy.exists() or copy.is_symlink():
            source = copy.resolve() if copy.is_symlink() else path
            copy.unlink(missing_ok=True)
            is_emptied = call.flags & os.O_TRUNC or path in self._removed
            copy.touch() if is_emptied else shutil.copy2(source, copy)
        self._copies[path] = copy
        self._removed.discard(path)
        if call.name == "truncate":
            os.truncate(copy, call.arguments[1])
            return Answer.PRETEND
        return copy

    def _give_a_name(self, source: Path, target: Path, action: Action) -> Answer:
        """An earlier file gets its new name as a link, through which no write reaches it."""
        if not os.path.lexists(source) or source in self._removed:
            raise OSError(errno.ENOENT, "")
        is_taken = os.path.lexists(target) and target not in self._removed
        if is_taken and action is Action.LINK:
            raise OSError(errno.EEXIST, "")
        if source == target or (source.is_dir() and os.path.lexists(target)):
            return Answer.PRETEND  # two folders cannot be shown as one
        if self._is_earlier(target):
            self._removed.discard(target)
            place = self._copies[target] = self._place_for(target)
        else:
            self.note_new(place := target)
        place.unlink(missing_ok=True)
        own = self._copies.get(source) if self._is_earlier(source) else source
        if own is not None:
            shutil.move(own, place) if action is Action.RENAME else shutil.copy2(own, place)
        elif source.is_dir() and not source.is_symlink():
            for path in (source, *sorted(source.rglob("*"))):
                self.note_new(twin := place / path.relative_to(source))
                twin.mkdir() if path.is_dir() and not path.is_symlink() else twin.symlink_to(path)
        else:
            place.symlink_to(source)
        if action is Action.RENAME and own != source:
            self._remove(source)
        return Answer.PRETEND

    def _remove(self, path: Path) -> None:
        self._removed.add(path)
        if copy := self._copies.pop(path, None):
            copy.unlink(missing_ok=True)

    def _place_for(self, path: Path) -> Path:
        copy = self._store / path.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        return copy
