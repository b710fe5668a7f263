"""Ultralytics."""

from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Library, Process

AUTO_BATCH = Patch(
    "tells the search for a batch size from training",
    "ultralytics.engine.trainer.BaseTrainer.auto_batch",
    is_required=False,
)


def _install(process: Process) -> None:
    if training := process.training:

        def search(run: Call, *args: Any, **kwargs: Any) -> Any:
            with training.probing():
                return run(*args, **kwargs)

        AUTO_BATCH.apply_on_import(search)


LIBRARY = Library(name="ultralytics", tested="8.4", patches=(AUTO_BATCH,), install=_install)
