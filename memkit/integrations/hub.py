"""The client of the Hugging Face Hub. A download of weights fetches only their header.

What it writes stays in the job's folder, so the user's cache has nothing but true files.
"""

import inspect
import os
import re
import urllib.parse
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    Cache,
    Library,
    Loading,
    Process,
)
from memkit.integrations.stand_ins import FROM_THE_HUB, write_stand_in
from memkit.records.caveats import Caveat, CaveatKind

_FILES = "huggingface_hub.file_download"
DOWNLOAD = Patch("fetches only the header of weights", f"{_FILES}.hf_hub_download")
LOOK_UP = Patch("finds fetched headers", f"{_FILES}.try_to_load_from_cache")
SNAPSHOT = Patch("finds fetched headers", "huggingface_hub._snapshot_download.snapshot_download")
UPLOAD = Patch(
    "keeps made-up weights off the hub",
    "huggingface_hub.hf_api.HfApi.create_commit",
    "huggingface_hub.hf_api.HfApi.upload_folder",
)
_PICKLED_WEIGHTS = re.compile(r"(.*/)?(diffusion_)?pytorch_model[^/]*\.bin")
_SECONDS_TO_ANSWER = 60


class NoHeader(BaseException):
    """The weights' shapes cannot be had. Not an Exception, since loaders catch all of those."""


def _install(process: Process) -> None:
    if command := process.null_command:
        UPLOAD.apply_on_import(partial(_skip_upload, process))
        if command.stand_ins:
            _Headers(process, command.stand_ins, command.note_unread_file)


def _skip_upload(process: Process, _: object, api: Any, *args: Any, **kwargs: Any) -> Any:
    """`push_to_hub` would put made-up weights in the place of the user's real ones."""
    import huggingface_hub

    name = kwargs.get("repo_id") or args[0]
    message = f"values are made up here, so nothing was uploaded to {name}"
    process.caveats.append(Caveat(CaveatKind.CHECKPOINT, message))
    commit = huggingface_hub.CommitInfo(f"{api.endpoint}/{name}/commit/0", "", "", "0")
    future: Future[Any] = Future()
    future.set_result(commit)
    return future if kwargs.get("run_as_future") else commit


class _Headers:
    def __init__(self, process: Process, folder: Path, on_skip: Callable[[], None]) -> None:
        self._process, self._folder, self._on_skip = process, folder, on_skip
        DOWNLOAD.apply_on_import(self._download)
        LOOK_UP.apply_on_import(self._look_up)
        SNAPSHOT.apply_on_import(self._snapshot)

    def _download(self, download: Call, *args: Any, **kwargs: Any) -> Any:
        options = _by_name(download, args, kwargs)
        name = "/".join(filter(None, [options.get("subfolder"), options["filename"]]))
        is_pickled = self._process.loading and _PICKLED_WEIGHTS.fullmatch(name)
        is_of_a_model = options.get("repo_type") in (None, "model") and not options.get("dry_run")
        if not (is_of_a_model and (name.endswith(".safetensors") or is_pickled)):
            return download(*args, **kwargs)
        with suppress(OSError):  # the user has it already
            return download(**options | {"local_files_only": True, "force_download": False})
        stand_in = self._place(options) / name
        if is_pickled:  # it has no header to fetch
            if self._process.loading is Loading.MODEL:  # which can do with its config alone
                raise NoHeader
            return str(stand_in)
        if stand_in.exists() or self._fetch_header(options, name, stand_in):
            self._on_skip()
            return str(stand_in)
        return download(*args, **kwargs)

    def _fetch_header(self, options: dict[str, Any], name: str, target: Path) -> bool:
        """False if the download itself is to go ahead, be it only to raise the hub's own error."""
        import huggingface_hub as hub
        from huggingface_hub import errors, utils

        place = {key: options.get(key) for key in ("revision", "endpoint")}
        url = hub.hf_hub_url(options["repo_id"], name, **place)
        try:
            if options.get("local_files_only"):
                raise errors.OfflineModeIsEnabled
            found = hub.get_hf_file_metadata(url, token=options.get("token"))
        except errors.HfHubHTTPError:
            return False
        except Exception:  # offline; the client raises its HTTP library's errors
            if self._process.loading is Loading.MODEL:  # which can do with its config alone
                raise NoHeader from None
            return False
        is_same_host = urllib.parse.urlsplit(found.location)[1] == urllib.parse.urlsplit(url)[1]
        headers = utils.build_hf_headers(token=options.get("token") if is_same_host else False)

        def read(start: int, count: int) -> bytes:
            span = {"Range": f"bytes={start}-{start + count - 1}"}
            request = urllib.request.Request(found.location, headers=span)
            for key, value in headers.items():  # the token must not follow a redirect
                request.add_unredirected_header(key, value)
            with urllib.request.urlopen(request, timeout=_SECONDS_TO_ANSWER) as response:
                if response.status != 206:  # a mirror that sends all of it, from its start
                    if start > 8:
                        raise OSError("the server sends no ranges")
                    response.read(start)
                return bytes(response.read(count))

        return write_stand_in(target, found.size or 0, read, FROM_THE_HUB)

    def _look_up(self, look_up: Call, *args: Any, **kwargs: Any) -> Any:
        options = _by_name(look_up, args, kwargs)
        found, stand_in = look_up(*args, **kwargs), self._place(options) / options["filename"]
        return str(stand_in) if found is None and stand_in.exists() else found

    def _snapshot(self, download: Call, *args: Any, **kwargs: Any) -> Any:
        """Gives a folder with the stand-ins, and links to all that was really downloaded."""
        real, mirror = download(*args, **kwargs), self._place(_by_name(download, args, kwargs))
        if not (isinstance(real, str) and mirror.is_dir()):
            return real
        for folder, _, names in os.walk(real):
            (place := mirror / os.path.relpath(folder, real)).mkdir(exist_ok=True)
            for name in names:
                with suppress(FileExistsError):
                    (place / name).symlink_to(os.path.join(folder, name))
        return str(mirror)

    def _place(self, options: dict[str, Any]) -> Path:
        return self._folder / "hub" / str(options.get("repo_type") or "model") / options["repo_id"]


def _by_name(function: Call, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without `bind`, since the client accepts and drops arguments that it no longer declares."""
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


LIBRARY = Library(
    name="huggingface_hub",
    tested="2.8",
    patches=(DOWNLOAD, LOOK_UP, SNAPSHOT, UPLOAD),
    install=_install,
    caches=(
        Cache("HF_HOME", "{XDG_CACHE_HOME}/huggingface", holds_downloads=False),
        Cache("HF_HUB_CACHE", "{HF_HOME}/hub", is_made_on_use=True),
        Cache("HF_MODULES_CACHE", "{HF_HOME}/modules", is_made_on_use=True),
        Cache("HF_XET_CACHE", "{HF_HOME}/xet"),
        # What `Dataset.map` stores here may have come from a model.
        Cache("HF_DATASETS_CACHE", "{HF_HOME}/datasets", holds_downloads=False),
    ),
)
