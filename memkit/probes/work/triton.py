"""Adds Triton's kernels to the log. Of each, only the tensors that it is given are known."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from memkit.compat import dispatcher, patches
from memkit.compat.compiler import hide_from_compiler
from memkit.integrations import triton
from memkit.probes.work.operations import INDUCTOR, TRITON

# Inductor's kernels of other kinds only map and reduce, which counts no FLOPs in any case.
_TEMPLATE = "triton_tem_"


def log_triton_kernels(add_line: Callable[[bytes], None]) -> ExitStack:
    """Closing the result ends that."""

    def add(name: str, tensors: Iterable[Any]) -> None:
        with dispatcher.without_torch_function():
            size = sum(each.nbytes for each in tensors if isinstance(each, Tensor))
        stream = torch.cuda.current_stream().cuda_stream if torch.cuda.is_initialized() else 0
        add_line(json.dumps([name, "", [size], [], [], False, stream]).encode())

    def launch_compiled(run: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name, pairs = kernel.fn.__name__, zip(kernel.fn.arg_names, args, strict=False)
        read_and_written = [value for key, value in pairs if key.startswith("in_out_ptr")]
        is_generated = name.startswith("triton_") and not name.startswith(_TEMPLATE)
        add((INDUCTOR if is_generated else TRITON) + name, [*args, *read_and_written])
        return run(kernel, *args, **kwargs)

    undo = triton.watch_launches(
        lambda name, arguments: add(TRITON + name, arguments), hide_from_compiler
    )
    if patches.LAUNCH_COMPILED.is_imported:
        hide_from_compiler(launch_compiled)
        undo.push(patches.LAUNCH_COMPILED.apply(launch_compiled))
    return undo
