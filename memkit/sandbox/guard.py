"""Where no overlay takes a command's writes: lets it make new files, and change no others."""

import errno
import os
import queue
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path

from memkit.sandbox.calls import Action, Call, Listener
from memkit.sandbox.contents import is_bytecode, is_lock, may_be_weights
from memkit.sandbox.earlier_runs import was_left_by_a_null_run
from memkit.sandbox.overlay import has_all_ids, is_foreign
from memkit.sandbox.record import Created, Refused, View, add_to_journal, is_beneath

_KERNEL_FOLDERS = Path("/proc"), Path("/sys")


def refusal_text(path: Path) -> str:
    return (
        f"{path} was there before this run, whose values are made up, so it may not be changed; "
        f"write to a new folder, or pass --allow-writes {path.parent} to change it for real"
    )


class Guard:
    def __init__(self, view: View, overlaid: list[Path]) -> None:
        self._view, self._overlaid = view, overlaid
        self._has_all_ids = has_all_ids()
        self._created: set[Path] = set()
        self._refused: set[Path] = set()

    def start(self) -> None:
        """Guards all that this thread starts from now on. Raises OSError if the kernel cannot."""
        handover: queue.SimpleQueue[Listener] = queue.SimpleQueue()
        threading.Thread(target=lambda: self._serve(handover.get()), daemon=True).start()
        handover.put(Listener())

    def _serve(self, listener: Listener) -> None:
        while True:
            if call := listener.receive():
                try:
                    may_go_ahead = call.thread == os.getpid() or self._judge(call)
                    listener.answer(call.number, 0 if may_go_ahead else errno.EPERM)
                except OSError as error:
                    listener.answer(call.number, error.errno or errno.EIO)

    def _judge(self, call: Call) -> bool:
        first, last = call.paths[0], call.paths[-1]
        changed = () if call.action is Action.CREATE else call.paths
        if call.action is Action.LINK:  # the file could be written through its new name
            changed = (first,)
        for path in changed:
            if not self._may_change(path, call.action):
                self._refuse(path)
                return False
        if call.action is Action.RENAME:  # all that is in a folder gets a new name with it
            inside = [p for p in self._created if first in p.parents] if first.is_dir() else []
            for path in inside:
                self._note_created(last / path.relative_to(first))
        if call.action not in (Action.ALTER, Action.REMOVE) and not os.path.lexists(last):
            self._note_created(last)
        return True

    def _may_change(self, path: Path, action: Action) -> bool:
        if is_beneath(path, (self._view.folder, *self._view.allowed, *_KERNEL_FOLDERS)):
            return True
        if path in self._created or not os.path.lexists(path):
            return True
        status = path.lstat()
        is_file = stat.S_ISREG(status.st_mode)
        if not (is_file or stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return True  # a device, a pipe or a socket
        if action is Action.WRITE and not is_file:  # an unnamed temporary file in this folder
            return True
        if is_beneath(path, self._view.downloads):
            is_downloading = path.suffix in (".incomplete", ".partial")
            is_model = "blobs" in path.parts or "checkpoints" in path.parts
            return not (
                action is Action.WRITE and is_model and not is_downloading and may_be_weights(path)
            )
        if is_beneath(path, self._overlaid):
            return self._has_all_ids or not is_foreign(status)
        if is_lock(path):
            return True
        if was_left_by_a_null_run(path):
            self._note_created(path)
            return True
        return False

    def _note_created(self, path: Path) -> None:
        is_elsewhere = self._view.is_real(path) or is_beneath(path, self._overlaid)
        is_shared_memory = is_beneath(path, [Path("/dev/shm")])
        if is_beneath(path, self._view.downloads) or not is_elsewhere:
            self._created.add(path)
        if not (is_elsewhere or (is_shared_memory and path.name.startswith(("torch_", "sem.")))):
            add_to_journal(self._view.folder, Created(path))

    def _refuse(self, path: Path) -> None:
        if path not in self._refused and not is_bytecode(path):  # Python does without that
            self._refused.add(path)
            add_to_journal(self._view.folder, Refused(path))
            with suppress(OSError):
                print(f"memkit: {refusal_text(path)}", file=sys.stderr, flush=True)
