"""Lightning, under each of its four names."""

import inspect
import math
import re
from functools import partial
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    Library,
    Process,
    Training,
)

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
PARSE_DEVICES = Patch(
    "gives Lightning as many cards as it is asked for",
    *(f"{package}.accelerators.cuda.CUDAAccelerator.parse_devices" for package in _PACKAGES),
    is_required=False,
)
_TRAINERS = "lightning.pytorch", "pytorch_lightning"
START_TRAINING = Patch(
    "learns how many steps Lightning will make",
    *(f"{package}.loops.fit_loop._FitLoop.on_run_start" for package in _TRAINERS),
    is_required=False,
)
END_TRAINING = Patch(
    "notices that Lightning has stopped early",
    *(f"{package}.loops.fit_loop._FitLoop.on_run_end" for package in _TRAINERS),
)
STOP_EARLY = Patch(
    "keeps a made-up metric from ending the job",
    *(f"{p}.callbacks.early_stopping.EarlyStopping._run_early_stopping_check" for p in _TRAINERS),
    is_required=False,
)
TUNE = Patch(
    "keeps the Tuner's trials out of the job's steps",
    *(f"{package}.tuner.batch_size_scaling._scale_batch_size" for package in _TRAINERS),
    *(f"{package}.tuner.lr_finder._lr_find" for package in _TRAINERS),
    is_required=False,
)


def cards_named(devices: Any) -> int:
    """It takes a count, a list of cards, or either as text. -1 is all that there are."""
    highest = max(map(int, re.findall(r"-?\d+", str(devices))), default=0)
    is_list = isinstance(devices, list | tuple) or "," in str(devices)
    return highest + 1 if is_list else highest


def autocast_edit() -> str | None:
    """How to turn on bf16 autocast, if Lightning is what runs now."""
    is_running = any(frame.function == "training_step" for frame in inspect.stack(0))
    return 'Trainer(precision="bf16-mixed")' if is_running else None


def _install(process: Process) -> None:
    if command := process.null_command:

        def parse_devices(parse: Call, devices: Any) -> Any:
            command.provide_cards(cards_named(devices))
            return parse(devices)

        PARSE_DEVICES.apply_on_import(parse_devices)
        STOP_EARLY.apply_on_import(_stop_only_an_endless_job)
    if training := process.training:
        START_TRAINING.apply_on_import(partial(_start, training))
        TUNE.apply_on_import(partial(_tune, training))
        if command:
            END_TRAINING.apply_on_import(partial(_end, training))


def _start(training: Training, start: Call, loop: Any) -> None:
    trainer = loop.trainer
    if 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
        training.note_plan(int(steps) - trainer.global_step)
    start(loop)


def _end(training: Training, end: Call, loop: Any) -> None:
    if loop.trainer.should_stop:
        training.note_early_stop()
    end(loop)


def _tune(training: Training, tune: Call, *args: Any, **kwargs: Any) -> Any:
    with training.probing():
        return tune(*args, **kwargs)


def _stop_only_an_endless_job(check: Call, callback: Any, trainer: Any) -> None:
    if not 0 < trainer.estimated_stepping_batches < math.inf:
        check(callback, trainer)


LIBRARY = Library(
    name="lightning",
    tested="2.6",
    patches=(PARSE_DEVICES, START_TRAINING, END_TRAINING, STOP_EARLY, TUNE),
    install=_install,
    wrappers=("LightningModule",),
)
