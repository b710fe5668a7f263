"""The folders that libraries download and compile into."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from memkit.common.cache import cache_root
from memkit.sandbox.record import View


def view_for(
    folder: Path, allowed: Iterable[Path], variables: Mapping[str, str], directory: str
) -> View:
    """All of ~/.cache cannot be real: people keep checkpoints there too."""

    def place(name: str, default: Path) -> Path:
        return Path(directory, os.path.expanduser(variables.get(name) or default)).resolve()

    home = Path(variables.get("HOME") or os.path.expanduser("~"))
    cache = place("XDG_CACHE_HOME", home / ".cache")
    hugging_face, torch = (
        place("HF_HOME", cache / "huggingface"),
        place("TORCH_HOME", cache / "torch"),
    )
    compiled = place("TORCHINDUCTOR_CACHE_DIR", cache_root())
    essential = [place("HF_HUB_CACHE", hugging_face / "hub"), torch / "hub", compiled]
    essential.append(place("HF_MODULES_CACHE", hugging_face / "modules"))
    for each in essential:  # only a folder that exists can be mounted
        with suppress(OSError):
            each.mkdir(parents=True, exist_ok=True)
    downloads = [
        *essential,
        cache_root().resolve(),
        place("HF_XET_CACHE", hugging_face / "xet"),
        place("UV_CACHE_DIR", cache / "uv"),
    ]
    # What `Dataset.map` stores here may have come from a model.
    caches = [cache, hugging_face, place("HF_DATASETS_CACHE", hugging_face / "datasets")]

    def apart_from_the_project(folders: list[Path]) -> tuple[Path, ...]:
        return tuple(each for each in folders if not Path(directory).is_relative_to(each))

    return View(
        folder.resolve(),
        tuple(path.resolve() for path in allowed),
        apart_from_the_project(downloads),
        apart_from_the_project(caches),
    )
