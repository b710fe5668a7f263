"""The baseline file: what the gate keeps of each Measurement. See docs/files.md."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from memkit.common.errors import BadFileError
from memkit.common.reading import read_json
from memkit.common.writing import write_atomically
from memkit.records.attribution import Alive, Line
from memkit.records.caveats import CaveatKind
from memkit.records.measurement import Measurement, Status, short_message
from memkit.records.results_file import (
    check_sizes,
    convert,
    parse_results,
    parse_unmeasured,
    sizes_of,
)

FORMAT, SCHEMA = "memkit-baseline", 1
# Modules and lines below this share of the peak are left out, which keeps a diff short.
_SMALLEST_SHARE = 0.002
INCOMPLETE = "incomplete"  # among a workload's facts: the caveats that left a part of the job out
_NOT_WRITTEN = ("message", "places", "leaks")


@dataclass(frozen=True)
class Causes:
    """Bytes at a peak. A line is "file: function: code", so that moving it changes nothing."""

    kinds: Mapping[str, int] = field(default_factory=dict)
    modules: Mapping[str, int] = field(default_factory=dict)
    lines: Mapping[str, int] = field(default_factory=dict)
    calls: Mapping[str, int] = field(default_factory=dict)
    library_lines: Mapping[str, int] | None = None  # the first baselines have none


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Entries are comparable if `conditions` and `workload` agree; `versions` are only shown."""

    status: Status
    conditions: Mapping[str, str]
    workload: Mapping[str, str] | None = None  # the first baselines have none
    versions: Mapping[str, str] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    lower_bound: bool = False
    largest_workspace: int = 0
    engine_fallback: bool = False
    at_peak: Causes | None = None
    at_steady_peak: Causes | None = None
    # Not written: they change with every edit, and only a fresh result's are shown.
    message: str = ""
    places: Mapping[str, str] = field(default_factory=dict)
    leaks: tuple[Line, ...] = ()

    @property
    def device(self) -> str:
        return " ".join(filter(None, map(self.conditions.get, ("backend", "gpu"))))


Entries = dict[str, dict[str, Entry]]  # by test id, then by device


@dataclass(frozen=True)
class Contents:
    """Any of memkit's files. The reasons are by test id, or for a whole file or folder."""

    entries: Entries
    exempt: Mapping[str, str] = field(default_factory=dict)  # of a baseline
    unmeasured: Mapping[str, str] = field(default_factory=dict)  # of a run


def entry_of(result: Measurement) -> Entry:
    environment, attribution = result.environment, result.attribution
    conditions = {
        "backend": environment.backend,
        "gpu": environment.gpu,
        "model": result.case.model if result.case else None,
        "warmup": str(environment.warmup),
        "steps": str(environment.steps),
        "world_size": str(environment.world_size) if environment.world_size > 1 else None,
        **environment.allocator_settings,
    }
    versions = {"torch": environment.torch, **environment.libraries}
    if environment.cudnn:
        versions["cudnn"] = environment.cudnn
    peak, steady = (attribution.peak, attribution.steady) if attribution else (None, None)
    places: dict[str, str] = {}
    for alive in filter(None, (steady, peak)):
        for line in (*alive.calls, *alive.lines):
            places.setdefault(_line_key(line), line.place)
        for line in alive.library_lines:
            places.setdefault(_library_line_key(line), line.place)
    return Entry(
        status=result.status,
        conditions={name: value for name, value in conditions.items() if value},
        workload=_workload(result),
        versions=versions,
        sizes={name: size for name, size in sizes_of(result).items() if size is not None},
        lower_bound=result.is_lower_bound,
        largest_workspace=result.largest_workspace or 0,
        engine_fallback=result.has_caveat(CaveatKind.ENGINE_FALLBACK),
        at_peak=_causes(peak) if peak else None,
        at_steady_peak=_causes(steady) if steady else None,
        message=result.why_out_of_memory or short_message(result.message),
        places=places,
        leaks=attribution.leaks if attribution else (),
    )


def _line_key(line: Line) -> str:
    return _library_line_key(replace(line, file=os.path.basename(line.file)))


def _library_line_key(line: Line) -> str:
    """With its folders, which name the package and are the same on every machine."""
    return f"{line.file}: {line.function}: {' '.join(line.code.split())}"


def _causes(alive: Alive) -> Causes:
    least = max(1, _SMALLEST_SHARE * sum(alive.kinds.values()))

    def summed(lines: Iterable[Line], key: Callable[[Line], str] = _line_key) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for line in lines:
            sizes[key(line)] += line.bytes
        return large(sizes)

    def large(sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: size for name, size in sizes.items() if size >= least}

    kinds = {kind: size for kind, size in alive.kinds.items() if size}
    return Causes(
        kinds,
        large(alive.modules),
        summed(alive.lines),
        summed(alive.calls),
        summed(alive.library_lines, _library_line_key),
    )


def entries_of(results: Mapping[str, Measurement]) -> Entries:
    return {name: {(e := entry_of(result)).device: e} for name, result in results.items()}


def read_contents(path: Path) -> Contents:
    data = read_json(path)
    if _is_baseline(data):
        return _parse(data, path)
    return Contents(entries_of(parse_results(data, path)), {}, parse_unmeasured(data, path))


def read_baseline(path: Path) -> Entries:
    return read_for_update(path).entries


def read_for_update(path: Path) -> Contents:
    """Nothing but a baseline will do, since it is going to be replaced. A missing one is empty."""
    if not path.exists():
        return Contents({})
    if not _is_baseline(data := read_json(path)):
        raise BadFileError(f"{path}: it is not a baseline, and would be lost; name another file")
    return _parse(data, path)


def update_baseline(path: Path, measured: Entries, removed: Iterable[str] = ()) -> None:
    """Keeps every other entry, and the exemptions."""
    baseline = read_for_update(path)
    for name in removed:
        baseline.entries.pop(name, None)
    for name, by_device in measured.items():
        baseline.entries.setdefault(name, {}).update(by_device)
    stored = {
        name: {device: _stored(entry) for device, entry in by_device.items()}
        for name, by_device in baseline.entries.items()
    }
    content = {"format": FORMAT, "schema": SCHEMA, "entries": stored, "exempt": baseline.exempt}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(content, indent=1, sort_keys=True).encode() + b"\n")


def lowered(old: Entry, new: Entry) -> Entry:
    """`new`, with no figure above `old`'s: not within the tolerance, nor one that is not gated."""
    sizes = {name: min(size, old.sizes.get(name, size)) for name, size in new.sizes.items()}
    return replace(new, sizes=sizes)


def _stored(entry: Entry) -> dict[str, Any]:
    fields = asdict(entry, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
    # An empty `workload` stays: without one, an entry is taken for one of the first baselines.
    return {k: v for k, v in fields.items() if (v or k == "workload") and k not in _NOT_WRITTEN}


def _is_baseline(data: Any) -> bool:
    return isinstance(data, dict) and data.get("format") == FORMAT


def _parse(data: Any, path: Path) -> Contents:
    baseline = convert(data, Contents, SCHEMA, path)
    for name, by_device in baseline.entries.items():
        for device, entry in by_device.items():
            check_sizes(entry.status, dict(entry.sizes), path, f" in {name!r}")
            if not device or device != entry.device:
                raise BadFileError(f"{path}: {name!r} has conditions that are not {device!r}")
    for name, reason in baseline.exempt.items():
        if not (name.strip("/ ") and reason.strip()):
            raise BadFileError(f'{path}: write the exemption {name!r} as "TEST ID": "the reason"')
    return baseline


def is_within(name: str, scope: str) -> bool:
    """A scope is a test's id, or its function, class, file or folder. An empty one is the root."""
    scope = scope.rstrip("/")
    return scope in ("", name) or name.startswith((f"{scope}/", f"{scope}::", f"{scope}["))


def look_up(name: str, by_scope: Mapping[str, str]) -> str | None:
    """What the narrowest scope that holds the test says."""
    if name in by_scope:
        return by_scope[name]
    scopes = [scope for scope in by_scope if is_within(name, scope)]
    return by_scope[max(scopes, key=len)] if scopes else None


def without_folders(name: str) -> str:
    path, separator, test = name.partition("::")
    return path.rpartition("/")[2] + separator + test


def _workload(result: Measurement) -> dict[str, str]:
    """How much work was done. Dtypes and techniques are left out: they are ways to save memory."""
    facts: dict[str, str] = {}
    if result.case:
        facts |= {"batch": str(result.case.batch), "seq": str(result.case.seq)}
        facts |= {"resolution": str(result.case.resolution)} if result.case.resolution else {}
    elif result.observed and result.observed.largest_input:
        facts["input"] = ", ".join(str(list(each.sizes)) for each in result.observed.largest_input)
    if result.status == "ok":
        facts[INCOMPLETE] = ", ".join(k for k in CaveatKind if k.left_out and result.has_caveat(k))
        if result.environment.world_size > 1:
            facts["ranks_measured"] = str(len(result.rank_peaks or [0]))
    return facts
