"""What `importlib.metadata` says of a package that has a stand-in. Libraries check its version."""

import importlib.metadata
import os
from pathlib import Path

from memkit.common.extensions import Extension


class Metadata(importlib.metadata.Distribution):
    def __init__(self, extension: Extension) -> None:
        packages = [name for name in extension.modules if "." not in name]
        self._files = {
            "METADATA": f"Name: {extension.distribution}\nVersion: {extension.version}\n",
            "top_level.txt": "\n".join(packages),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(os.devnull, path)
