"""Tells when this machine, or the container that it runs in, is about to run out of RAM."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from memkit.common.sizes import GIB, MIB, format_bytes

_CGROUPS = Path("/sys/fs/cgroup")
# A limit, what counts against it, and the part of that which is files' cache, in each version.
_CGROUP_FILES = (
    (_CGROUPS, "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    (
        _CGROUPS / "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        r"^total_(?:in)?active_file (\d+)",
    ),
)


class HostMemory:
    def __init__(self) -> None:
        self._total = psutil.virtual_memory().total
        self._cgroup: tuple[Path, str, str] | None = None
        for root, limit_file, use_file, cache in _CGROUP_FILES:
            for folder in _own_cgroups(root):
                with suppress(OSError, ValueError):  # "max" is no limit
                    if (limit := int((folder / limit_file).read_text())) < self._total:
                        self._total, self._cgroup = limit, (folder, use_file, cache)
        # What a program can fill between two looks.
        self._reserve = min(max(self._total // 16, 128 * MIB), GIB)

    def why_to_end(self, pid: int) -> str | None:
        """None while there is room, and if the room has gone to other programs."""
        if self._room() > self._reserve or (held := _resident(pid)) < self._reserve:
            return None
        return (
            "the command was ended, since this machine's RAM was about to run out: it held "
            f"{format_bytes(held)} of {format_bytes(self._total)}. What it loads is real, apart "
            "from weights; load less data, use fewer data loader workers, or run fewer --ranks"
        )

    def _room(self) -> int:
        room: int = psutil.virtual_memory().available
        if room <= self._reserve:
            room += psutil.swap_memory().free
        if self._cgroup is not None:
            folder, use_file, cache = self._cgroup
            with suppress(OSError, ValueError):
                statistics = (folder / "memory.stat").read_text()
                cached = sum(map(int, re.findall(cache, statistics, re.MULTILINE)))
                room = min(room, self._total - int((folder / use_file).read_text()) + cached)
        return room


def _own_cgroups(root: Path) -> list[Path]:
    """A limit on any folder above counts too."""
    with suppress(OSError):
        own = re.findall(r"^\d+:(?:memory)?:/(.*)", Path("/proc/self/cgroup").read_text(), re.M)
        return [root / part for path in map(Path, own) for part in (path, *path.parents)]
    return []


def _resident(pid: int) -> int:
    held = 0
    with suppress(psutil.Error):
        for process in (top := psutil.Process(pid), *top.children(recursive=True)):
            with suppress(psutil.Error):
                held += process.memory_info().rss
    return held
