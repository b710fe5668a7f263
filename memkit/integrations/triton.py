"""Triton."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    Library,
)

LAUNCH = Patch("counts the bytes of a Triton kernel", "triton.runtime.jit.JITFunction.run")
ASSEMBLE = Patch(
    "spares its own cases machine code that would never run",
    "triton.backends.nvidia.compiler.CUDABackend.make_cubin",
    is_required=False,
)
LIBRARY = Library(
    name="triton", tested="3.8", patches=(LAUNCH, ASSEMBLE), preloads=(f"{__name__}:prepare",)
)


def watch_launches(note: Callable[[str, list[Any]], None], hide_from_compiler: Call) -> ExitStack:
    """`note` gets each kernel's name and arguments, if Triton has been imported."""

    def launch(run: Call, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("warmup"):  # which only compiles
            note(kernel.fn.__name__, [*args, *kwargs.values()])
        return run(kernel, *args, **kwargs)

    hide_from_compiler(launch)
    return LAUNCH.apply(launch) if LAUNCH.is_imported else ExitStack()


def prepare() -> None:
    """Does what Triton does once in a process: it hashes its own files, and imports its dialects.

    No kernel runs, so optimising and assembling one is wasted too: most of a cold compile. What a
    launch allocates is decided in the stages before. These kernels are kept in the null device's
    own cache. Only memkit's own workloads get here, as a user's could choose another.
    """
    os.environ["DISABLE_LLVM_OPT"] = os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    ASSEMBLE.apply(lambda *_: b"memkit's null device runs no machine code")
    import triton.experimental.gluon.nvidia
    import triton.runtime.cache

    triton.runtime.cache.triton_key()
