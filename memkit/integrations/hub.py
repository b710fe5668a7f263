"""The client of the Hugging Face Hub. Weights come as headers, and uploads go nowhere.

What it writes stays in the job's folder, so the user's cache has nothing but true files.
"""

import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from memkit.compat.imports import after_import
from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    PASS_ON,
    Cache,
    Holds,
    Library,
    Loading,
    Process,
    Reply,
    Request,
)
from memkit.integrations.hub_files import HubFile
from memkit.integrations.weight_files import outline_of_sparse, write_stand_in, write_with_holes

_FILES = "huggingface_hub.file_download"
DOWNLOAD = Patch("fetches only the header of weights", f"{_FILES}.hf_hub_download")
LOOK_UP = Patch("finds fetched headers", f"{_FILES}.try_to_load_from_cache")
SNAPSHOT = Patch("finds fetched headers", "huggingface_hub._snapshot_download.snapshot_download")
_PICKLED_WEIGHTS = re.compile(r"(.*/)?(diffusion_)?pytorch_model[^/]*\.bin")
_LARGEST_SENT = 2**20  # the client would read a larger file into RAM
_COMMIT = "0" * 40


class NoHeader(BaseException):
    """The weights' shapes cannot be had. Not an Exception, since loaders catch all of those."""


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
        if is_pickled:  # it has no header to fetch
            if self._process.loading is Loading.MODEL:  # which can do with its config alone
                raise NoHeader
            return str(self._place(options) / name)
        known = self._place(options) / name
        stand_in = known.resolve() if known.exists() else self._fetch(options, name)
        if stand_in is None:
            return download(*args, **kwargs)
        self._on_skip()
        if not options.get("local_dir"):
            return str(stand_in)
        # With --allow-writes this one stays, so it must not pass for the real file.
        write_stand_in(target := Path(options["local_dir"], name), outline_of_sparse(stand_in))
        return str(target)

    def _fetch(self, options: dict[str, Any], name: str) -> Path | None:
        """None if the download itself is to go ahead, be it only to raise the hub's own error."""
        from huggingface_hub import errors

        try:
            if options.get("local_files_only"):
                raise errors.OfflineModeIsEnabled
            file = HubFile(name, options)
        except errors.HfHubHTTPError as error:
            if error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return None
        except Exception:  # offline; the client raises its HTTP library's errors
            if self._process.loading is Loading.MODEL:  # which can do with its config alone
                raise NoHeader from None
            return None
        target = self._place(options | {"revision": file.commit}) / name
        if not target.exists():
            if (outline := file.outline(self._process.loading is not None)) is None:
                return None
            write_with_holes(target, outline)
        self._note_commit(options, file.commit)
        return target

    def _note_commit(self, options: dict[str, Any], commit: str) -> None:
        """A loader asks for one file by its branch and by its commit."""
        with suppress(FileExistsError):
            self._place(options).symlink_to(quote(commit, safe=""))

    def _look_up(self, look_up: Call, *args: Any, **kwargs: Any) -> Any:
        options = _by_name(look_up, args, kwargs)
        found, stand_in = look_up(*args, **kwargs), self._place(options) / options["filename"]
        return str(stand_in) if found is None and stand_in.exists() else found

    def _snapshot(self, download: Call, *args: Any, **kwargs: Any) -> Any:
        """Gives a folder with the stand-ins, and links to all that was really downloaded."""
        real, options = download(*args, **kwargs), _by_name(download, args, kwargs)
        if not isinstance(real, str) or options.get("local_dir"):
            return real
        if not (mirror := self._place(options | {"revision": Path(real).name})).is_dir():
            return real
        self._note_commit(options, mirror.name)
        for folder, _, names in os.walk(real):
            (place := mirror / os.path.relpath(folder, real)).mkdir(exist_ok=True)
            for name in names:
                with suppress(FileExistsError):
                    (place / name).symlink_to(os.path.join(folder, name))
        return str(mirror)

    def _place(self, options: dict[str, Any]) -> Path:
        """Each revision has files of its own."""
        kind, revision = options.get("repo_type") or "model", options.get("revision") or "main"
        parts = options.get("endpoint") or "hub", kind, options["repo_id"], revision
        return self._folder.joinpath(*(quote(part, safe="") for part in parts))


def _by_name(function: Call, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without `bind`, since the client accepts and drops arguments that it no longer declares."""
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


class _Uploads:
    """Answers as the hub would if it took them. A repository that was not made is an empty one."""

    def __init__(self, _: Path) -> None:
        self._made: set[str] = set()

    def __call__(self, request: Request) -> Reply | None:
        path = unquote(request.path)
        if request.method in ("GET", "HEAD"):
            name = next((name for name in self._made if f"/{name}/" in f"{path}/"), None)
            return _in_an_empty_repository(name, path) if name else None
        if re.search(r"^/api/.*/paths-info/|/git-upload-pack$", path):
            return PASS_ON
        if path == "/api/repos/create":
            asked = json.loads(request.body())
            self._made.add(asked["name"])
            kind = f"{asked['type']}s/" if asked.get("type") not in (None, "model") else ""
            owner = asked.get("organization") or "memkit"
            return Reply({"url": f"{request.origin}/{kind}{owner}/{asked['name']}"})
        if path.endswith(".git/info/lfs/objects/batch"):
            asked = json.loads(request.body())  # without an action, each counts as uploaded
            return (
                PASS_ON
                if asked["operation"] == "download"
                else Reply({"objects": asked["objects"]})
            )
        if found := re.match(
            r"/api/(?:model|dataset|space)s/([^/]+/[^/]+)/(preupload|commit|branch|tag)/", path
        ):
            if found[2] == "preupload":
                return Reply({"files": _upload_modes(json.loads(request.body())["files"])})
            address = f"{request.origin}/{found[1]}/commit/{_COMMIT}"
            return Reply({"commitUrl": address, "commitOid": _COMMIT})
        return Reply({}) if path == "/api/validate-yaml" else None


def _upload_modes(files: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The client skips those that are to be ignored, but needs one to commit."""
    smallest = min(files, key=lambda file: file["size"], default=None)
    return [
        {
            "path": file["path"],
            "uploadMode": "lfs" if file["size"] > _LARGEST_SENT else "regular",
            "shouldIgnore": file is not smallest,
        }
        for file in files
    ]


def _in_an_empty_repository(name: str, path: str) -> Reply:
    if not path.startswith("/api/"):
        return Reply({}, 404, {"X-Error-Code": "EntryNotFound"}, is_for_a_read=True)
    content = [] if "/tree/" in path else {"id": name, "sha": _COMMIT, "siblings": []}
    return Reply(content, is_for_a_read=True)


def _install(process: Process) -> None:
    if (command := process.null_command) and command.stand_ins:
        _Headers(process, command.stand_ins, command.note_unread_file)
    if folder := process.sandbox:

        def note_its_server() -> None:
            if port := urlsplit(sys.modules["huggingface_hub.constants"].ENDPOINT).port:
                folder.note_service(port)

        after_import("huggingface_hub.constants", note_its_server)


LIBRARY = Library(
    name="huggingface_hub",
    tested="1.33 and 2.8",
    patches=(DOWNLOAD, LOOK_UP, SNAPSHOT),
    install=_install,
    caches=(
        Cache("HF_HOME", "{XDG_CACHE_HOME}/huggingface", Holds.ANYTHING),
        Cache(
            "HF_HUB_CACHE",
            "{HF_HOME}/hub",
            Holds.DOWNLOADS,
            r"--[^/]+/(refs|\.no_exist)/|/\.locks/",
        ),
    ),
    service=_Uploads,
    # Xet fetches a file in pieces, so the proxy could not tell that the cache has it whole.
    offline=lambda *_: {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
)
