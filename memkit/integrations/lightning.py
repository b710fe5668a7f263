"""Lightning, under each of its four names."""

import inspect
import re
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    Library,
    Process,
)

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
PARSE_DEVICES = Patch(
    "gives Lightning as many cards as it is asked for",
    *(f"{package}.accelerators.cuda.CUDAAccelerator.parse_devices" for package in _PACKAGES),
    is_required=False,
)


def cards_named(devices: Any) -> int:
    """It takes a count, a list of cards, or either as text. -1 is all that there are."""
    highest = max(map(int, re.findall(r"-?\d+", str(devices))), default=0)
    is_list = isinstance(devices, list | tuple) or "," in str(devices)
    return highest + 1 if is_list else highest


def autocast_edit() -> str | None:
    """How to turn on bf16 autocast, if Lightning is what runs now."""
    is_running = any(frame.function == "training_step" for frame in inspect.stack(0))
    return 'Trainer(precision="bf16-mixed")' if is_running else None


def _install(process: Process) -> None:
    if command := process.null_command:

        def parse_devices(parse: Call, devices: Any) -> Any:
            command.provide_cards(cards_named(devices))
            return parse(devices)

        PARSE_DEVICES.apply_on_import(parse_devices)


LIBRARY = Library(name="lightning", tested="2.6", patches=(PARSE_DEVICES,), install=_install)
