"""The allocator's history, which has private names only."""

from collections.abc import Callable

import torch


def sizes_asked_for(call: Callable[[], object]) -> list[int]:
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    call()
    (events, *_) = torch.cuda.memory._snapshot()["device_traces"]
    torch.cuda.memory._record_memory_history(None)
    return [event["size"] for event in events if event["action"] == "alloc"]
