"""Where a collective runs and how long it holds its tensors, as in torch's ProcessGroupNCCL."""

import sys
import traceback
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from memkit.backends.null.runtime import Runtime
from memkit.compat.distributed import finished_work
from memkit.distributed import ranks

_holding: dict["_Running", list[Tensor]] = {}  # the works that nothing has waited for
# C++ may wait again for a work that Python has dropped, and needs its methods then.
_dropped: deque["_Running"] = deque(maxlen=8192)


class _Running(dist.Work):
    """A collective on its group's own stream. It keeps its results for as long as it is kept."""

    def __init__(self, stream: torch.cuda.Stream, results: list[Tensor], held: list[Tensor]):
        super().__init__()
        self._stream, self._results = stream, results
        _holding[self] = held
        self.end = stream.record_event()  # type: ignore[no-untyped-call]

    def wait(self, timeout: Any = None) -> bool:
        """The current stream waits, and the host does not."""
        torch.cuda.current_stream(self._stream.device).wait_event(self.end)
        _holding.pop(self, None)
        return True

    def get_future(self) -> Any:
        """Whoever waits for it, or chains on to it, waits for the stream."""
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)
        return future

    def is_completed(self) -> bool:
        return bool(self.end.query())

    def result(self) -> list[Tensor]:
        return self._results

    def __del__(self) -> None:
        self._results = []
        _dropped.append(self)


class Communication:
    """`runtime` is None where no card is played, and then every collective is over at once."""

    def __init__(self, runtime: Runtime | None) -> None:
        self._runtime, self.is_played = runtime, runtime is not None
        self._streams: dict[str, torch.cuda.Stream] = {}

    def start(
        self, group: Any, results: list[Tensor], held: list[Tensor], is_async: bool, is_pair: bool
    ) -> Any:
        """The collective's work. `is_pair` is for a message between two of the group's ranks."""
        if self._runtime is None or not (held and held[0].is_cuda):
            return finished_work(results)
        self._let_ended_ones_go(self._runtime)
        stream = current = torch.cuda.current_stream(held[0].device)
        if is_async:
            if group.group_name not in self._streams:
                self._streams[group.group_name] = torch.cuda.Stream(held[0].device)  # type: ignore[no-untyped-call]
            stream = self._streams[group.group_name]
            stream.wait_stream(current)
        name = "collective"
        if is_pair and _is_in_a_pipeline():
            name = "end_of_pipeline" if group.rank() in (0, group.size() - 1) else "pipeline"
        size, in_node = group.size(), ranks.in_this_node(dist.get_process_group_ranks(group))
        self._runtime.log_line(name.encode(), stream.cuda_stream, size, in_node)
        if not is_async:
            return finished_work(results)
        return _Running(stream, results, held).boxed()

    def _let_ended_ones_go(self, runtime: Runtime) -> None:
        """torch's watchdog sets their tensors aside, and the next collective frees them."""
        for work in list(_holding):
            if runtime.has_ended(work.end.cuda_event):
                del _holding[work]


def _is_in_a_pipeline() -> bool:
    """torch, DeepSpeed and Megatron all have that word in the names of those modules."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(".pipe" in frame.f_globals.get("__name__", "") for frame in frames)
