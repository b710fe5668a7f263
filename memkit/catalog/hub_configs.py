"""Finds the config of a Hugging Face model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memkit.common.errors import BadFileError, UnsupportedError, missing_package
from memkit.common.reading import read_json
from memkit.common.sizes import MIB

CONFIG, PIPELINE_INDEX = "config.json", "model_index.json"
TIMM_PREFIX = "timm/"


def read_config(source: str, part: str = "", file: str = CONFIG) -> dict[str, Any]:
    """`source` is a config, a folder with one, or a name on the hub. A pipeline gives its index.

    `part` is one of a pipeline's.
    """
    path, names = Path(source).expanduser(), [file] if part else [CONFIG, PIPELINE_INDEX]
    if path.is_file() and part:
        path = path.parent
    if path.is_dir():
        # The repository of a pipeline may have a config.json too, which says nothing.
        files = [path / part / name for name in names]
        path = next((each for each in reversed(files) if each.exists()), files[0])
    elif not path.exists():
        if source.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*){0,2}", source):
            raise BadFileError(f"{source}: there is no such file or folder")
        if source.startswith(TIMM_PREFIX):  # timm knows its own
            return {"architecture": source.removeprefix(TIMM_PREFIX), "pretrained_cfg": {}}
        path = _download(source, part, names)
    config = read_json(path, finite=False, largest=16 * MIB)
    if not isinstance(config, dict):
        raise BadFileError(f"{path}: it is not a model's config, which is a JSON object")
    return config


def _download(source: str, part: str, names: list[str]) -> Path:
    """A third word in `source` is a folder of the repository, as in "owner/pipeline/unet"."""
    with missing_package("huggingface_hub", needed_by="a model from the hub"):
        from huggingface_hub import errors, hf_hub_download
    words = source.split("/")
    repository, folder = "/".join(words[:2]), "/".join(filter(None, [*words[2:], part])) or None
    with hub_errors(repository, ". A local config.json works too"):
        try:
            return Path(hf_hub_download(repository, names[0], subfolder=folder))
        except errors.EntryNotFoundError:
            if not names[1:]:
                raise
            return Path(hf_hub_download(repository, names[1], subfolder=folder))


@contextmanager
def hub_errors(name: str, more: str = "") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        problem = f"it is gated; accept its terms at huggingface.co/{name}, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "no folder or model has this name; if it is private, run `hf auth login`"
    except Exception as error:  # the client raises its HTTP library's errors too
        is_local = isinstance(error, OSError) and error.filename
        if is_local or type(error) in (ValueError, UnsupportedError):
            raise
        reason = str(error).strip().partition("\n")[0]
        problem = f"the hub did not give it ({reason}); check the name and the network"
    else:
        return
    raise BadFileError(f"{name}: {problem}{more}")
