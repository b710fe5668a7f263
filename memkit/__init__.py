"""Know the GPU memory of a PyTorch training step, with or without a GPU.

Names are imported on first use, so `import memkit` does not import torch.

PYTEST_DONT_REWRITE: under `memkit run -m pytest`, this is imported before pytest could.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from memkit._version import __version__ as __version__

if TYPE_CHECKING:
    from memkit.common.errors import BackendUnavailableError as BackendUnavailableError
    from memkit.common.sizes import format_bytes as format_bytes
    from memkit.common.sizes import parse_bytes as parse_bytes
    from memkit.formula.api import predict as predict
    from memkit.plan.api import fit as fit
    from memkit.probes.allocator import AllocatorProbe as AllocatorProbe
    from memkit.probes.inventory import memory_report as memory_report
    from memkit.probes.rss import RssSampler as RssSampler
    from memkit.probes.saved import SavedTensorTracker as SavedTensorTracker
    from memkit.records.case import Case as Case
    from memkit.records.command import Command as Command
    from memkit.records.measurement import Measurement as Measurement
    from memkit.run.api import measure as measure
    from memkit.run.api import sweep as sweep

_HOMES = {
    "AllocatorProbe": "probes.allocator",
    "BackendUnavailableError": "common.errors",
    "Case": "records.case",
    "Command": "records.command",
    "Measurement": "records.measurement",
    "RssSampler": "probes.rss",
    "SavedTensorTracker": "probes.saved",
    "fit": "plan.api",
    "format_bytes": "common.sizes",
    "measure": "run.api",
    "memory_report": "probes.inventory",
    "parse_bytes": "common.sizes",
    "predict": "formula.api",
    "sweep": "run.api",
}

if not TYPE_CHECKING:
    __all__ = [*_HOMES]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'memkit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"memkit.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
