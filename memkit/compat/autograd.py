"""The state of autograd's engine, and of an optimizer's `step`."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import __file__ as _OPTIMIZER_FILE

SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def running_node_traceback() -> Sequence[str] | None:
    """What anomaly mode stored when forward made the node that backward is now running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node_traceback(node)


def node_traceback(node: Any) -> Sequence[str] | None:
    return node.metadata.get("traceback_")


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def node_outputs(node: Any) -> list[tuple[torch.dtype, tuple[int, ...]] | None]:
    """The dtype and shape of each tensor that its forward made."""
    try:
        return [
            None if each.is_nested_tensor else (each.dtype, tuple(each.shape))
            for each in node._input_metadata
        ]
    except (AttributeError, RuntimeError):  # an output that is undefined
        return []


def innermost_saved_tensor_hooks() -> SavedTensorHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def call_after_backward(callback: Callable[[], None]) -> None:
    """Only from inside a backward."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_place_changes(tensor: Tensor) -> int:
    """The count by which autograd notices that a saved tensor was changed."""
    return tensor._version


def nested_optimizer_steps() -> int:
    """How many calls of an optimizer's `step` this thread is inside.

    torch puts each `step` inside a function named `wrapper`, which runs the step hooks.
    """
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_filename == _OPTIMIZER_FILE and code.co_name == "wrapper" for code in codes)


def keeps_graph() -> bool:
    """Inside a backward: its `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())  # type: ignore[attr-defined]


def has_gradient_hooks(parameter: Any) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def is_run_by_a_transform() -> bool:
    """Under vmap, a dispatch mode or hooks for saved tensors, each of which must see all."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or innermost_saved_tensor_hooks()
    )


@contextmanager
def without_anomaly_mode() -> Iterator[None]:
    """Past any patch of ours. That mode stores a traceback in each node."""
    set_mode = inspect.unwrap(torch.set_anomaly_enabled)
    before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    set_mode(False, before[1])
    try:
        yield
    finally:
        set_mode(*before)
