"""Weights & Biases. In the sandbox it logs offline, into a folder that is held back."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from memkit.compat.patching import Call, Patch
from memkit.integrations import Allows, Library, Process

INIT = Patch(
    "keeps a run offline, whatever its `mode`", "wandb.sdk.wandb_init.init", is_required=False
)
_OFFLINE = "MEMKIT_WANDB_OFFLINE"


def _offline(variables: Mapping[str, str], allows: Allows) -> dict[str, str]:
    server = urlsplit(variables.get("WANDB_BASE_URL") or "https://api.wandb.ai")
    if allows(server.hostname or "", server.port or 443):
        return {}
    mode = "disabled" if variables.get("WANDB_MODE") == "disabled" else "offline"
    return {_OFFLINE: "1", "WANDB_MODE": mode, "WANDB_ERROR_REPORTING": "false"}


def _init(init: Call, *args: Any, **kwargs: Any) -> Any:
    if _OFFLINE in os.environ and "disabled" not in (
        kwargs.get("mode"),
        os.environ.get("WANDB_MODE"),
    ):
        kwargs["mode"] = "offline"
    return init(*args, **kwargs)


def _install(process: Process) -> None:
    if process.sandbox:
        INIT.apply_on_import(_init)


LIBRARY = Library(name="wandb", tested="0.32", patches=(INIT,), install=_install, offline=_offline)
