"""Builds and loads memkit's C++, which is optional, for the installed torch."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from memkit.backends.installed import installed_torch
from memkit.backends.null.toolchain import announced, run_compiler
from memkit.common.cache import cache_root, is_intact, write_checksum
from memkit.common.words import say
from memkit.common.writing import full_disk_advice, says_disk_is_full

_started: dict[Path, threading.Thread] = {}
_unloadable: dict[Path, str] = {}  # and the loader's words


def find_cxx() -> list[str] | None:
    named = shlex.split(os.environ.get("CXX", ""))
    choices = [named] if "CXX" in os.environ else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in choices if command and shutil.which(command[0])), None)


@dataclass(frozen=True)
class Extension:
    source: Path
    purpose: str  # follows "compiling"
    without_it: str
    included: tuple[Path, ...]

    def start_building(self) -> None:
        """Beside whatever else is compiled or imported. `load` waits for it, in any process."""
        if (library := self._library()) and _is_due(library) and library not in _started:
            _started[library] = threading.Thread(target=self.ensure_built, name="memkit-compiler")
            _started[library].start()

    def ensure_built(self) -> Path | None:
        """A failed build is remembered, with the compiler's words."""
        if (library := self._library()) is None:
            return None
        try:
            if _is_due(library):
                with FileLock(f"{library}.lock"):
                    if _is_due(library):
                        self._build(library)
        except OSError as error:  # it is tried again the next time
            if says_disk_is_full(error):
                advice = full_disk_advice(library.parent, "MEMKIT_CACHE_DIR")
                say(f"{self.without_it}, as {advice}")
        return library if is_intact(library) else None

    def why_not_built(self) -> str:
        if (library := self._library()) is None:
            return f"{self.without_it}, as no C++ compiler was found; install g++"
        if library in _unloadable:
            return (
                f"{self.without_it}, as what was compiled cannot be loaded "
                f"({_unloadable[library]}); set CXX to a compiler that suits this Python"
            )
        return f"{self.without_it}, as compiling failed; see {library.with_suffix('.log')}"

    def load(self) -> ctypes.PyDLL | None:
        """Only after torch has been imported."""
        if (path := self.ensure_built()) is None:
            return None
        try:
            return ctypes.PyDLL(str(path))
        except OSError as error:  # built with a newer C++ library than Python has loaded
            _unloadable[path] = str(error)
            return None

    def _library(self) -> Path | None:
        if (compiler := find_cxx()) is None:
            return None
        torch = installed_torch()
        recipe = [self.source, *self.included, torch.folder / "version.py"]
        text = b"".join(path.read_bytes() for path in recipe) + str(compiler).encode()
        digest = hashlib.sha256(text).hexdigest()[:16]
        return cache_root() / f"{self.source.stem}-{torch.version}-{digest}.so"

    def _build(self, library: Path) -> None:
        torch, compiler = installed_torch().folder, find_cxx() or []
        with tempfile.TemporaryDirectory(prefix="building-", dir=library.parent) as scratch:
            staged = Path(scratch, library.name)
            command = [*compiler, "-std=c++20", "-O1", "-w", "-fPIC", "-shared", str(self.source)]
            command += [f"-I{torch / 'include'}", f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
            try:
                with announced(self.purpose):
                    done = run_compiler([*command, "-o", str(staged)], staged.parent)
                    done.check_returncode()
            except subprocess.CalledProcessError:
                if done.returncode > 0:  # else it was killed, as by Ctrl-C
                    library.with_suffix(".log").write_text(done.stderr, "utf-8")
            else:
                staged.replace(library)
                write_checksum(library)


def wait_for_builds() -> None:
    for thread in list(_started.values()):
        thread.join()


def _is_due(library: Path) -> bool:
    return not (is_intact(library) or library.with_suffix(".log").exists())


_OWN, _NULL = Path(__file__).with_name("csrc"), Path(__file__).with_name("null") / "csrc"
EXTENSION = Extension(
    _OWN / "extension.cpp",
    "the C++ extension",
    "a step's work is not counted, nor its time estimated",
    (_OWN / "operator_log.cpp", _OWN / "cpu_events.cpp", _NULL / "shortcut.cpp", _NULL / "null.h"),
)
