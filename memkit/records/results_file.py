"""Reads Measurements back from pytest-benchmark's JSON and from `memkit run --json`."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from memkit.common.errors import BadFileError
from memkit.records.measurement import SCHEMA, Measurement, TensorShape

Record = TypeVar("Record")
SCRIPT_NAME = "memkit run"  # what a lone Measurement is called
FLOPS, TRANSFERS = "flops", "transfer_bytes"  # of one step
UNMEASURED = "memkit_unmeasured"  # a key of our own in pytest-benchmark's JSON


def parse_results(data: Any, path: Path) -> dict[str, Measurement]:
    """By test id. Benchmarks that are not memkit's are passed over."""
    if isinstance(data, dict) and "status" in data:
        return {SCRIPT_NAME: _measurement(data, path, "")}
    if not (isinstance(data, dict) and isinstance(data.get("benchmarks"), list)):
        raise BadFileError(
            f"{path}: it is not a result; those come from `pytest --benchmark-json` and "
            "`memkit run --json`"
        )
    results = {}
    for index, row in enumerate(data["benchmarks"]):
        if not isinstance(row, dict) or not isinstance(row.get("fullname"), str):
            raise BadFileError(f"{path}: benchmarks[{index}] has no test id; write the file again")
        if isinstance(row.get("extra_info"), dict) and "memkit" in row["extra_info"]:
            name = row["fullname"]
            if name in results:
                raise BadFileError(f"{path}: {name!r} stands twice; keep one")
            results[name] = _measurement(row["extra_info"]["memkit"], path, f" in {name!r}")
    if not results and not data.get(UNMEASURED):
        raise BadFileError(f"{path}: none of its benchmarks used the memory_benchmark fixture")
    return results


def parse_unmeasured(data: Any, path: Path) -> dict[str, str]:
    """Why what the run selected has no result: by test id, or for a whole file or folder."""
    try:
        return msgspec.convert(data.get(UNMEASURED, {}), dict[str, str])
    except msgspec.ValidationError as error:
        raise BadFileError(f"{path}: {error} in `{UNMEASURED}`; write the file again") from None


def convert(data: Any, kind: type[Record], newest: int, path: Path, where: str = "") -> Record:
    """Checks the schema's version, and then every field's type."""
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is not int or schema < 1:
        raise BadFileError(f"{path}: there is no valid `schema`{where}; write the file again")
    if schema > newest:
        raise BadFileError(
            f"{path}: its schema is {schema}, and this memkit reads up to {newest}; upgrade memkit"
        )
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise BadFileError(f"{path}: {error}{where}; write the file again") from None


def check_sizes(status: str, sizes: dict[str, int | None], path: Path, where: str) -> None:
    if status == "ok" and sizes.get("peak_allocated") is None:
        raise BadFileError(f"{path}: the status is ok, but there is no peak_allocated{where}")
    for name, size in sizes.items():
        if size is not None and not 0 <= size < 2**63:
            raise BadFileError(
                f"{path}: {name} is not a possible size{where}; write the file again"
            )


def sizes_of(result: Measurement) -> dict[str, int | None]:
    """Every figure that can be gated, by name; a phase's peak is `forward_peak` and so on."""
    names = ["peak_allocated", "steady_peak_allocated", "peak_reserved", "peak_managed"]
    names += ["peak_rss", "peak_pinned", "peak_host_tensors", "needed_allocated"]
    phases = asdict(result.phase_peaks) if result.phase_peaks else {}
    sizes = {name: getattr(result, name) for name in names}
    if result.status == "ok":
        sizes["workspace_allowance"] = result.workspace_allowance or 0
        if result.work:
            sizes |= {FLOPS: sum(result.work.flops.values()), TRANSFERS: result.work.transfer_bytes}
        if result.attribution:
            sizes["leak_per_step"] = sum(line.bytes for line in result.attribution.leaks)
    elif result.at_oom and result.at_oom.requested is not None:
        sizes["wanted_at_oom"] = (result.at_oom.allocated or 0) + result.at_oom.requested
    return sizes | {f"{phase}_peak": size for phase, size in phases.items()}


def _measurement(data: Any, path: Path, where: str) -> Measurement:
    result = _with_largest_input(convert(data, Measurement, SCHEMA, path, where))
    check_sizes(result.status, sizes_of(result), path, where)
    return result


def _with_largest_input(result: Measurement) -> Measurement:
    """A migration: files without `largest_input` have it as text only."""
    if (seen := result.observed) is None or seen.largest_input or not seen.inputs:
        return result
    shapes = tuple(
        TensorShape(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
        for dtype, sizes in re.findall(r"(\w+)\[(.*?)\]", seen.inputs[0])
    )
    return replace(result, observed=replace(seen, largest_input=shapes))
