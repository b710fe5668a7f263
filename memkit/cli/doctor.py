"""Try each backend and say what is missing. Exits with 1 if neither cuda nor null works."""

import argparse
import platform

from memkit._version import __version__
from memkit.backends.capabilities import CAPABILITIES
from memkit.backends.extensions import EXTENSION
from memkit.backends.installed import installed_torch, installed_version, library_versions
from memkit.backends.selection import select_backend
from memkit.catalog.gpus import DEFAULT_GPU
from memkit.common.errors import BackendUnavailableError
from memkit.integrations import Library, libraries
from memkit.records.case import Case
from memkit.report.terminal import render_fields
from memkit.run.api import measure
from memkit.run.launch.command import describe_protection


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--patches",
        action="store_true",
        help="only list the functions that memkit stands in front of while it measures",
    )


def run(options: argparse.Namespace) -> int:
    if options.patches:
        for patch in (patch for library in libraries() for patch in library.patches):
            print(f"{patch.purpose}:", *patch.targets, sep="\n  ")
        return 0
    _say("memkit", f"{__version__}, Python {platform.python_version()} on {platform.system()}")
    try:
        installed_torch()
    except BackendUnavailableError as error:
        _say("torch", str(error))
        return 1
    for name, version in library_versions().items():
        if version is None:
            _say(name, f"not installed (optional): `pip install {name}`")
    for library in libraries():
        if version := installed_version(library.name):
            _say(library.name, f"{version} (tested: {library.tested}){describe_patches(library)}")
    working = [can for name, can in CAPABILITIES.items() if _try(name)]
    if any(can.plays_cards for can in working):
        _say("sandbox", describe_protection(select_backend(gpu=DEFAULT_GPU)))
    is_built = EXTENSION.ensure_built() is not None
    _say("C++ extension", "built" if is_built else f"not built: {EXTENSION.why_not_built()}")
    _say("auto", f"selects {select_backend().name}")
    return 0 if any(can.measures_vram for can in working) else 1


def describe_patches(library: Library) -> str:
    """Imports what they patch, since only that tells whether it is there."""
    try:
        misses = [miss for patch in library.patches for miss in patch.misses() if miss.version]
    except Exception as error:  # any release may be installed, and may be broken
        return f"; it cannot be imported: {error}"
    return "".join(
        f"\n  missing: {miss.target}, where memkit {miss.patch.purpose}"
        + ("; a run that needs it stops" if miss.patch.is_required else "")
        for miss in misses
    )


def _try(name: str) -> bool:
    """Measures a small model for real, since a library that builds can still fail to load."""
    try:
        backend = select_backend(name)
    except BackendUnavailableError as error:
        _say(name, str(error))
        return False
    result = measure(Case("transformer-small"), backend=name, warmup=0, steps=1)
    if result.status != "ok":
        _say(name, f"a trial run ended as {result.status}: {result.message}")
        return False
    details = [backend.gpu_name, f"built in {backend.library}" if backend.library else None]
    _say(name, ", ".join(map(str, filter(None, ["works", *details]))))
    return True


def _say(subject: str, finding: str) -> None:
    print(render_fields([(f"{subject:<15}", finding)], indent=""), flush=True)
