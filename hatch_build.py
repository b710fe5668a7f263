"""Puts the folder that MEMKIT_PREBUILT names into the wheel. `make wheel` fills it."""

import os
import platform
import re
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrebuiltLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not (folder := os.environ.get("MEMKIT_PREBUILT")):
            return
        libraries = b"".join(path.read_bytes() for path in Path(folder).rglob("*.so"))
        glibc = max(map(int, re.findall(rb"GLIBC_2\.(\d+)", libraries)))
        build_data["force_include"][os.path.abspath(folder)] = "memkit/backends/null/prebuilt"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_{glibc}_{platform.machine()}"
