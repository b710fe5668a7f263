"""Gives this process, and all that it starts, the best view that the kernel allows."""

import tempfile
from contextlib import suppress
from pathlib import Path

from memkit.common.cache import cache_root
from memkit.sandbox.guard import Guard
from memkit.sandbox.overlay import can_overlay, enter_overlays, make_the_rest_read_only
from memkit.sandbox.record import Protection, View, add_to_journal

_STORAGE = "layers"


class NoProtectionError(Exception):
    pass


def enter_view(view: View) -> None:
    """Call it before any thread is started."""
    if Path("/") in view.allowed:
        return
    storage = _find_storage(view.folder)
    overlaid = enter_overlays(view, storage) if storage else []
    for entry in (*overlaid, Protection.OVERLAY if overlaid else Protection.GUARD):
        add_to_journal(view.folder, entry)
    try:
        Guard(view, [each.tree for each in overlaid]).start()
    except OSError as error:
        if not overlaid:
            raise NoProtectionError(
                "your files cannot be protected here, since the kernel allows neither a user "
                f"namespace nor seccomp's user notification ({error.strerror}); to run with no "
                "protection, on a copy of your files, pass --allow-writes /"
            ) from None
        make_the_rest_read_only(view, overlaid)


def outside_storage(folder: Path) -> list[Path]:
    """What a job keeps outside its own folder."""
    return [link.readlink() for link in folder.glob(f"{_STORAGE}-*")]


def _find_storage(folder: Path) -> Path | None:
    """For the overlays' changes. NFS cannot hold them, nor can a container's own overlay."""
    if can_overlay(folder / _STORAGE):
        return folder / _STORAGE
    for number, place in enumerate((cache_root(), Path("/dev/shm"))):
        with suppress(OSError):
            storage = Path(tempfile.mkdtemp(prefix="memkit-", dir=place)).resolve()
            (folder / f"{_STORAGE}-{number}").symlink_to(storage)
            if can_overlay(storage):
                return storage
    return None
