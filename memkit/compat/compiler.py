"""torch.compile: keeping it out of memkit's hooks, and noticing that it ran."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch._C._dynamo import eval_frame


def import_compiler() -> None:
    """Every optimizer imports it on first use, which takes as long as importing torch."""
    import torch._dynamo  # noqa: F401


def hide_from_compiler(function: Any) -> None:
    """Like torch.compiler.disable for a function that is never traced into, at no cost per call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def pass_through_compiler(function: Any) -> None:
    """It is not compiled by itself, but what it calls still is."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def is_under_compiler() -> bool:
    """True within a compiled function, also between its graphs."""
    return eval_frame.get_eval_frame_callback() is not None  # type: ignore[attr-defined]


def is_compiled(module: object) -> bool:
    """As what `torch.compile(model)` returns."""
    return "_orig_mod" in vars(module).get("_modules", ())


def compilations() -> int:
    """How many frames the compiler has taken up so far."""
    import torch._dynamo

    return int(torch._dynamo.utils.counters["frames"]["total"])


def compiled_anything() -> bool:
    return "torch._dynamo" in sys.modules and compilations() > 0


def watch_fallbacks(note: Callable[[str], None]) -> ExitStack:
    """`note` gets the reason whenever a compiled function runs as it is. torch only logs that."""

    def read(record: logging.LogRecord) -> bool:
        text, values = str(record.msg), record.args if isinstance(record.args, tuple) else ()
        if "hit config." in text and len(values) > 2:
            setting, limit, function = values[:3]
            name = str(function).partition(" (")[0]
            note(f"{name} has reached torch._dynamo.config.{setting} ({limit})")
        elif "WON'T CONVERT" in text:
            note("compiling failed, and torch._dynamo.config.suppress_errors hid that")
        return True

    logger, undo = logging.getLogger("torch._dynamo.convert_frame"), ExitStack()
    logger.addFilter(read)
    undo.callback(logger.removeFilter, read)
    return undo


def compiled_with_cold_cache() -> bool:
    """True if Inductor compiled a graph or timed kernels in this process."""
    if "torch._dynamo" not in sys.modules:
        return False
    import torch._dynamo

    counts = torch._dynamo.utils.counters["inductor"]
    signs = ("fxgraph_cache_miss", "benchmarking.")
    return any(count and name.startswith(signs) for name, count in counts.items())


def generated_sources() -> list[str]:
    """The Python that Inductor has generated or loaded in this process."""
    if "torch._inductor.codecache" not in sys.modules:
        return []
    import torch._inductor.codecache

    files = {module.__file__ for module in torch._inductor.codecache.PyCodeCache.modules}
    return [Path(file).read_text("utf-8") for file in files if file and os.path.exists(file)]


def import_inductor() -> None:
    """What the first call of torch.compile imports, even if nothing is compiled. No CUDA call."""
    import torch._dynamo.repro.after_dynamo
    import torch._inductor.compile_fx  # noqa: F401
