"""The folders that libraries download and compile into."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from memkit.common.cache import cache_root
from memkit.integrations import Cache, libraries
from memkit.sandbox.record import View


def view_for(
    folder: Path, allowed: Iterable[Path], variables: Mapping[str, str], directory: str
) -> View:
    """All of ~/.cache cannot be real: people keep checkpoints there too."""

    def place(name: str | None, default: str | Path) -> Path:
        return Path(directory, os.path.expanduser(variables.get(name or "") or default)).resolve()

    home = Path(variables.get("HOME") or os.path.expanduser("~"))
    cache = place("XDG_CACHE_HOME", home / ".cache")
    known: dict[str | None, Path] = {"XDG_CACHE_HOME": cache, "MEMKIT": cache_root()}
    own = Cache("TORCHINDUCTOR_CACHE_DIR", "{MEMKIT}", is_made_on_use=True)
    downloads, caches = [cache_root().resolve(), place("UV_CACHE_DIR", cache / "uv")], [cache]
    for each in (own, *(each for library in libraries() for each in library.caches)):
        known[each.variable] = path = place(each.variable, each.default.format_map(known))  # type: ignore[arg-type]
        (downloads if each.holds_downloads else caches).append(path)
        if each.is_made_on_use:  # only a folder that exists can be mounted
            with suppress(OSError):
                path.mkdir(parents=True, exist_ok=True)

    def apart_from_the_project(folders: list[Path]) -> tuple[Path, ...]:
        return tuple(each for each in folders if not Path(directory).is_relative_to(each))

    return View(
        folder.resolve(),
        tuple(path.resolve() for path in allowed),
        apart_from_the_project(downloads),
        apart_from_the_project(caches),
    )
