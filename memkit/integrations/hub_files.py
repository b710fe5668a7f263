"""Fetches the outline of a file on the Hugging Face Hub, with the hub's own client."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from memkit.common.errors import UnsupportedError
from memkit.integrations.weight_files import FROM_THE_HUB, Outline, outline_of

_RETRIED = (408, 429, 500, 502, 503, 504)
_SECONDS_TO_ANSWER = 60
_CHUNK = 2**16


class HubFile:
    """`options` are those of `hf_hub_download`. Making one asks the hub, and raises its errors."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        import huggingface_hub as hub
        from huggingface_hub import errors, utils

        place = {key: options.get(key) for key in ("revision", "endpoint")}
        url, token = hub.hf_hub_url(options["repo_id"], name, **place), options.get("token")
        try:
            found = hub.get_hf_file_metadata(url, token=token)
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _RETRIED:
                raise
            with _request("HEAD", url, utils.build_hf_headers(token=token)):  # it waits its turn
                found = hub.get_hf_file_metadata(url, token=token)
        self.commit, self._size, self._url = str(found.commit_hash), found.size, found.location
        is_same_host = urlsplit(found.location).netloc == urlsplit(url).netloc
        self._headers = utils.build_hf_headers(token=token if is_same_host else False)
        self._title = f"{options['repo_id']}/{name}"

    def outline(self, is_of_a_model: bool) -> Outline | None:
        return outline_of(self._size or 0, self._read, FROM_THE_HUB, is_of_a_model)

    def _read(self, start: int, count: int) -> bytes:
        span = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        with _request("GET", self._url, self._headers | span) as (status, chunks):
            # A mirror that knows no ranges sends all of it, which will do for the header.
            if status != 206 and start > 8:
                raise UnsupportedError(
                    f"the hub sends no parts of {self._title}; use another, or --real-weights"
                )
            end, content = count if status == 206 else start + count, bytearray()
            for chunk in chunks:
                if len(content := content + chunk) >= end:
                    break
        if len(content) < min(end, self._size or 0):
            raise OSError(f"the hub sent only a part of what was asked of {self._title}")
        return bytes(content[end - count : end])


@contextmanager
def _request(method: str, url: str, headers: Mapping[str, str]) -> Iterator[tuple[int, Any]]:
    """The status and the body's chunks. It waits and tries again as the client's downloads do."""
    from huggingface_hub import utils

    options = {"headers": headers, "timeout": _SECONDS_TO_ANSWER, "retry_on_status_codes": _RETRIED}
    if is_httpx := hasattr(utils, "http_stream_backoff"):  # since 1.0
        opened: Any = utils.http_stream_backoff(method, url, **options)  # type: ignore[arg-type]
    else:
        opened = utils.http_backoff(method, url, stream=True, **options)  # type: ignore[arg-type]
    with opened as response:
        if response.status_code >= 400:
            utils.hf_raise_for_status(response)
        read = response.iter_bytes if is_httpx else response.iter_content
        yield response.status_code, read(_CHUNK)
