"""Sorts the calls of each model by all that could change their memory, other than their sizes."""

import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from memkit.compat.autograd import (
    is_run_by_a_transform,
)
from memkit.probes.events import ModelCalled
from memkit.worker.skipping import arguments, outputs
from memkit.worker.skipping.arguments import Parts
from memkit.worker.skipping.dimensions import Dimensions
from memkit.worker.skipping.history import Categories, History
from memkit.worker.skipping.model_state import ModelState, Summary

_MOST_SITUATIONS = 64  # of one model
_MOST_MISSES = 16  # calls in a row that showed nothing; then only each such many is looked at


@dataclass
class Situation:
    history: History
    template: outputs.Template | None = None
    dimensions: Dimensions = field(default_factory=Dimensions)
    trained: tuple[bool, ...] = ()  # which of the trainable tensors its backward reaches
    skipped: tuple[int, int] | None = None  # the first and the last call that was


@dataclass
class Model:
    state: ModelState = field(default_factory=ModelState)
    situations: OrderedDict[Hashable, Situation] = field(default_factory=OrderedDict)
    categories: dict[object, Categories] = field(default_factory=dict)  # by the kind of arguments
    summary: Summary | None = None  # the last one, without its tensors
    misses: list[int] = field(default_factory=lambda: [0, 0])  # without and with gradients


class Look(NamedTuple):
    """What a call was found to be."""

    model: Model
    situation: Situation
    parts: Parts
    summary: Summary


class Situations:
    def __init__(self, new_history: Callable[[Categories], History]) -> None:
        self._new_history = new_history
        self._models: dict[int, Model] = {}

    def look_at(self, call: ModelCalled, place: Hashable, is_unchanged: bool) -> Look | None:
        """None for one that must run unseen. `place` is its place in an accumulation.

        Of a model that `is_unchanged` since its last call, the summary has no tensors.
        """
        if id(call.module) not in self._models:
            self._models[id(call.module)] = Model()
            weakref.finalize(call.module, self._models.pop, id(call.module)).atexit = False
        model = self._models[id(call.module)]
        misses = model.misses[call.with_gradients] = model.misses[call.with_gradients] + 1
        if (misses > _MOST_MISSES and misses % _MOST_MISSES) or not _is_ordinary():
            return None
        parts = arguments.take_apart((call.args, call.kwargs))
        if parts is None or not all(map(arguments.is_plain, parts.tensors)):
            return None
        summary = (is_unchanged and model.summary) or model.state.summarize(call.module)
        model.summary, kind = summary._replace(trainable=[]), arguments.kind_of(parts)
        key = summary.attributes, summary.weights, kind, _settings(), call.with_gradients and place
        if key not in model.situations:
            if len(model.categories) > _MOST_SITUATIONS:
                model.categories.clear()
            categories = model.categories.setdefault(kind, defaultdict(set))
            model.situations[key] = Situation(self._new_history(categories))
            if len(model.situations) > _MOST_SITUATIONS:
                model.situations.popitem(last=False)
        model.situations.move_to_end(key)
        return Look(model, model.situations[key], parts, summary)

    def forget_records(self) -> None:
        for model in list(self._models.values()):
            for situation in model.situations.values():
                situation.history.forget_records()


def _is_ordinary() -> bool:
    is_on_main_thread = threading.current_thread() is threading.main_thread()
    is_recorded = torch.cuda.is_current_stream_capturing() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_on_main_thread and not is_recorded and not is_run_by_a_transform()


def _settings() -> Hashable:
    """Those of torch that choose kernels."""
    cuda = torch.backends.cuda
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),  # type: ignore[no-untyped-call]
        (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
    )
