"""What a Measurement is in pytest-benchmark's JSON, and that file where no pytest runs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import pytest_benchmark
from pytest_benchmark.plugin import pytest_benchmark_generate_machine_info
from pytest_benchmark.stats import Stats
from pytest_benchmark.utils import get_commit_info

from memkit.records.measurement import Measurement

HOST_TIME_GROUP = "worker wall time on the host (not a step time)"


def extra_info_of(result: Measurement) -> dict[str, Any]:
    return {"memkit": result.to_dict(), "timing": "device" if result.step_seconds else "host"}


def group_of(result: Measurement) -> str:
    if not result.step_seconds:
        return HOST_TIME_GROUP
    dtype = f", {result.case.dtype}" if result.case else ""
    return f"step time ({result.environment.label}{dtype})"


def seconds_of(result: Measurement) -> Sequence[float]:
    """The row's statistics, without which pytest-benchmark drops it. An estimate is never one."""
    return result.step_seconds or (result.worker_seconds,)


def benchmark_file(results: Mapping[str, Measurement]) -> bytes:
    """`results` are by id, as in "memkit::bench[...]"."""
    contents = {
        "machine_info": pytest_benchmark_generate_machine_info(),
        "commit_info": get_commit_info(),
        "benchmarks": [_row(name, result) for name, result in results.items()],
        "datetime": datetime.now(UTC).isoformat(),
        "version": pytest_benchmark.__version__,
    }
    return json.dumps(contents, indent=1).encode()


def _row(fullname: str, result: Measurement) -> dict[str, Any]:
    name, statistics = fullname.partition("::")[2], Stats()
    for seconds in seconds_of(result):
        statistics.update(seconds)
    return {
        "group": group_of(result),
        "name": name,
        "fullname": fullname,
        "params": {"case": asdict(result.case)} if result.case else None,
        "param": name.partition("[")[2].removesuffix("]"),
        "extra_info": extra_info_of(result),
        "options": {},
        "stats": {**statistics.as_dict(), "data": statistics.data, "iterations": 1},
    }
