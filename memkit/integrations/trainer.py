"""The loop of transformers' Trainer: its length, and what it does in a step that is skipped."""

import operator
import weakref
from functools import partial
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import Process, Training

START_TRAINING = Patch(
    "learns how many steps Trainer will make",
    "transformers.trainer_callback.CallbackHandler.on_train_begin",
    is_required=False,
)
END_TRAINING = Patch(
    "notices that Trainer has stopped early",
    "transformers.trainer_callback.CallbackHandler.on_train_end",
)
STOP_EARLY = Patch(
    "keeps a made-up metric from ending the job",
    "transformers.trainer_callback.EarlyStoppingCallback.check_metric_value",
    is_required=False,
)
# Each of these walks through all modules, which takes longer than the rest of a skipped step.
COUNT_FLOPS = Patch(
    "counts no FLOPs for Trainer's log in a step that is skipped",
    "transformers.trainer.Trainer.floating_point_ops",
    is_required=False,
)
TRAINING_STEP = Patch(
    "does not set a model to train that is set so already",
    "transformers.trainer.Trainer.training_step",
    is_required=False,
)
_IS_TRAINING = operator.attrgetter("training")
PATCHES = START_TRAINING, END_TRAINING, STOP_EARLY, COUNT_FLOPS, TRAINING_STEP


def install(process: Process) -> None:
    if (training := process.training) is None:
        return
    START_TRAINING.apply_on_import(partial(_start, training))
    if process.null_command:
        END_TRAINING.apply_on_import(partial(_end, training))
        STOP_EARLY.apply_on_import(lambda *_: None)
        COUNT_FLOPS.apply_on_import(partial(_count_flops, training))
        TRAINING_STEP.apply_on_import(partial(_step, training, []))


def _start(training: Training, start: Call, handler: Any, *args: Any, **kwargs: Any) -> Any:
    state = args[1]
    training.note_plan(state.max_steps - state.global_step)
    return start(handler, *args, **kwargs)


def _end(training: Training, end: Call, handler: Any, *args: Any, **kwargs: Any) -> Any:
    _, state, control = args[:3]
    if control.should_training_stop and state.global_step < state.max_steps:
        training.note_early_stop()
    return end(handler, *args, **kwargs)


def _count_flops(training: Training, count: Call, *args: Any, **kwargs: Any) -> Any:
    return 0 if training.has_skipped_last_call else count(*args, **kwargs)


def _step(
    training: Training,
    modules: list[Any],
    step: Call,
    trainer: Any,
    model: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`modules` refer to the model's, as at the last step that ran."""
    if not training.has_skipped_last_call:
        modules[:] = map(weakref.ref, model.modules())
    alive = list(map(operator.call, modules))
    is_set = alive[:1] == [model] and None not in alive and all(map(_IS_TRAINING, alive))
    if not (training.has_skipped_last_call and is_set) or "train" in vars(model):
        return step(trainer, model, *args, **kwargs)

    def train_once(*_: Any) -> Any:
        del vars(model)["train"]
        return model

    vars(model)["train"] = train_once
    try:
        return step(trainer, model, *args, **kwargs)
    finally:
        vars(model).pop("train", None)
