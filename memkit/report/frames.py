"""Records as pandas tables."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING

from memkit.records.case import Case
from memkit.records.measurement import Measurement

if TYPE_CHECKING:
    import pandas

_SIZES = (
    *("peak_allocated", "peak_reserved", "steady_peak_allocated", "peak_rss", "peak_pinned"),
    *("peak_managed", "workspace_allowance", "headroom", "peak_host_tensors"),
)
_WORK = ("device_bytes", "transfer_bytes", "kernel_launches")


def measurements_frame(results: Iterable[Measurement]) -> pandas.DataFrame:
    """One row a measurement: its case's axes, backend and GPU, status and peaks."""
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_pandas needs pandas: `pip install pandas`") from error
    axes = [axis.name for axis in fields(Case)]
    others = ["status", "message", *_SIZES, "step_seconds", "caveats", "estimated_step_seconds"]
    rows = [
        [getattr(result.case, axis, None) for axis in axes]
        + [result.environment.backend, result.environment.gpu]
        + [getattr(result, name) for name in others]
        + [getattr(result.work, name, None) for name in _WORK]
        + [sum(result.work.flops.values()) if result.work else None]
        for result in results
    ]
    table = pandas.DataFrame(rows, columns=[*axes, "backend", "gpu", *others, *_WORK, "flops"])
    return table.astype(dict.fromkeys([*_SIZES, *_WORK, "flops"], "Int64"))
