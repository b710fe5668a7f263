"""The loop of transformers' Trainer: its length, and what it does in a step that is skipped."""

import operator
import weakref
from contextlib import nullcontext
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
    "spares a skipped step the model's `train` and `zero_grad`",
    "transformers.trainer.Trainer.training_step",
    is_required=False,
)
_SPARED = {"train", "zero_grad"}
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
        TRAINING_STEP.apply_on_import(_Steps(training).step)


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


class _Steps:
    """Spares a skipped step what would walk through all of the model's modules."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._modules: list[Any] = []  # weakly, as at the last step that ran

    def step(self, step: Call, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        training = self._training
        if not training.has_skipped_last_call:
            self._modules = list(map(weakref.ref, model.modules()))
        alive = list(map(operator.call, self._modules))
        is_set = alive[:1] == [model] and None not in alive and all(map(_IS_TRAINING, alive))
        if not (training.has_skipped_last_call and is_set) or vars(model).keys() & _SPARED:
            return step(trainer, model, *args, **kwargs)
        is_plain = _is_plain(trainer)
        _spare_once(model, "train")
        try:
            with training.plain_step() if is_plain else nullcontext():
                loss = step(trainer, model, *args, **kwargs)
        finally:
            vars(model).pop("train", None)
        if is_plain and training.has_left_no_gradients:
            _spare_once(model, "zero_grad")
        return loss


def _is_plain(trainer: Any) -> bool:
    """Only transformers' own code runs, and each backward is followed by an update on one card."""
    settings, kinds = trainer.args, map(type, (trainer, *trainer.callback_handler.callbacks))
    is_own = all(kind.__module__.startswith("transformers.") for kind in kinds)
    is_alone = trainer.accelerator.distributed_type == "NO" and trainer.accelerator.scaler is None
    is_at_once = settings.gradient_accumulation_steps == 1
    return bool(is_own and is_alone and is_at_once and trainer.compute_loss_func is None)


def _spare_once(model: Any, method: str) -> None:
    reference = weakref.ref(model)

    def do_nothing(*_: Any, **__: Any) -> Any:
        del vars(reference())[method]
        return reference()

    vars(model)[method] = do_nothing
