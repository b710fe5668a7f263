"""Runs a case under torch's MemTracker and fake tensors.

    python -m accuracy.memtracker GPU WORKLOAD [ARGUMENT ...]

The workload's calls of torch.cuda's memory functions are answered by the tracker. Fake CUDA tensors
still ask the card for its properties, so the null device plays it, without its value layer.
"""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memkit.backends.null.runtime import PROFILE_VARIABLE, describe_card
from memkit.backends.selection import select_backend
from memkit.run.launch.environment import preload_environment


def _convert(model: Any, change: Any, recurse: bool = True) -> Any:
    """Behind `module.cuda()`. torch's own swaps tensors in place, which tracked ones refuse."""
    import torch

    from memkit.compat.modules import own_buffers, own_parameters

    converted = {}
    for module in model.modules() if recurse else [model]:
        for table in (own_parameters(module), own_buffers(module)):
            for name, old in table.items():
                if old is not None and old not in converted:
                    new, is_parameter = change(old.detach()), isinstance(old, torch.nn.Parameter)
                    converted[old] = (
                        torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                    )
                table[name] = converted.get(old)
    return model


@contextmanager
def tracking() -> Iterator[Any]:
    import torch

    from accuracy.compat import mem_tracker
    from memkit.compat.modules import override_conversion

    tracker = mem_tracker.new_tracker()

    def total(moment: str) -> int:
        devices = tracker.get_tracker_snapshot(moment).items()
        return sum(kinds["Total"] for device, kinds in devices if device.type == "cuda")

    def forget_last_step(module: torch.nn.Module, _: object) -> None:
        """The tracker refuses a second call of the outermost module, unless it is reset."""
        if mem_tracker.is_in_outermost_forward(tracker) and module in tracker.memory_tracking:
            tracker.reset_mod_stats()

    cuda: Any = torch.cuda
    cuda.memory_allocated = lambda *_: total("current")
    cuda.max_memory_allocated = lambda *_: max(total("peak"), total("current"))
    cuda.reset_peak_memory_stats = lambda *_: mem_tracker.reset_peak(tracker)
    override_conversion(torch.nn.Module, _convert)
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(forget_last_step),
        mem_tracker.fake_tensors(),
        tracker,
    ):
        yield tracker


def main(gpu: str, workload: str, *arguments: str) -> None:
    if PROFILE_VARIABLE not in os.environ:
        null = select_backend("null", gpu)
        assert null.library and null.profile
        variables = preload_environment(null.library, os.environ)
        variables[PROFILE_VARIABLE] = describe_card(null.profile, null.profile.sm)
        os.execve(sys.executable, sys.orig_argv, variables)
    sys.argv = [workload, *arguments]
    with tracking():
        runpy.run_path(workload, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
