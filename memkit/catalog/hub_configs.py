"""Finds the config.json of a Hugging Face model."""

import re
from pathlib import Path
from typing import Any

from memkit.common.errors import BadFileError, missing_package
from memkit.common.reading import read_json
from memkit.common.sizes import MIB


def read_config(source: str) -> dict[str, Any]:
    """`source` is a config.json, a folder with one, or a name on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists():
        if source.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            raise BadFileError(f"{source}: there is no such file or folder")
        path = _download(source)
    config = read_json(path, finite=False, largest=16 * MIB)
    if not isinstance(config, dict):
        raise BadFileError(f"{path}: it is not a model's config, which is a JSON object")
    return config


def _download(name: str) -> Path:
    with missing_package("huggingface_hub", needed_by="a model from the hub"):
        import huggingface_hub
        from huggingface_hub import errors
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        problem = f"it is gated; accept its terms at huggingface.co/{name}, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "no folder or model has this name; if it is private, run `hf auth login`"
    except Exception as error:  # the client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        problem = f"the hub gave no config.json for it ({reason}); check the name and the network"
    raise BadFileError(f"{name}: {problem}. A local config.json works too")
