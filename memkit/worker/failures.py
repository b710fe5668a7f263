"""Says why a run failed: its status, and a message whose first line stands on its own."""

import linecache
import re
import traceback
from collections.abc import Iterator

from memkit.backends.devices import Device
from memkit.common.errors import BadFileError, UnsupportedError
from memkit.integrations import libraries
from memkit.probes.callers import recorded_sites
from memkit.records.attribution import AtOom
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Status


def extension_advice(error: BaseException) -> list[Caveat]:
    """The figures would then be those of the changed script, so each says how it differs."""
    text = "".join(traceback.format_exception(error))
    for patterns, advice in (hint for library in libraries() for hint in library.hints):
        if all(re.search(pattern, text) for pattern in patterns):
            return [Caveat(CaveatKind.EXTENSION, advice)]
    return []


def describe_failure(error: BaseException, device: Device, is_script: bool) -> tuple[Status, str]:
    if isinstance(error, UnsupportedError):
        return "unsupported", str(error)
    if isinstance(error, BadFileError):
        return "error", str(error)
    if is_script and isinstance(error, KeyboardInterrupt):
        return "error", "the script was interrupted"
    for cause in _causes(error, is_script):
        if device.is_out_of_memory(cause):
            return "oom", f"{type(cause).__name__}: {cause}"
    trace = "".join(traceback.format_exception(error))
    if call := device.unsupported_call():
        return "unsupported", f"{call}\n{trace}"
    summary = str(error).strip().partition("\n")[0]
    return "error", f"{type(error).__name__}: {summary}\n{trace}"


def where_it_was_raised(error: BaseException) -> AtOom:
    """For an allocation that failed past torch's allocator, of which no more is known."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    site, through = recorded_sites(
        {"filename": frame.filename, "line": frame.lineno, "name": frame.name} for frame in frames
    )
    if site is None:
        return AtOom()
    code = linecache.getline(site.file, site.number).strip()
    return AtOom(
        source=str(site), through=str(through) if through not in (None, site) else None, code=code
    )


def _causes(error: BaseException | None, is_script: bool) -> Iterator[BaseException]:
    """A framework's own error may not name its cause, and only be raised while that is handled."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        inner = getattr(error, "inner_exception", None)  # as torch.compile keeps it
        error = error.__cause__ or inner or (error.__context__ if is_script else None)
