"""PyYAML."""

from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Library, Process

REPRESENT = Patch(
    "writes a made-up number as a plain one",
    "yaml.representer.BaseRepresenter.represent_data",
    is_required=False,
)


def _install(process: Process) -> None:
    if process.null_command:
        REPRESENT.apply_on_import(_represent)


def _represent(represent: Call, representer: Any, value: Any) -> Any:
    """It goes by the exact type."""
    return represent(representer, getattr(type(value), "as_plain_number", lambda same: same)(value))


LIBRARY = Library(name="pyyaml", tested="6.0", patches=(REPRESENT,), install=_install)
