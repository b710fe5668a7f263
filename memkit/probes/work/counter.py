"""Logs the operators of one step, and makes a trace of them."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from memkit.common.collector import collector_paused
from memkit.compat import patches
from memkit.compat.profiler import operators_observed
from memkit.probes.work.attention import attention_kernels
from memkit.probes.work.calls import read_log
from memkit.probes.work.operations import Reader
from memkit.probes.work.triton import log_triton_kernels
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.work import Kind, StepTrace

_MOST_NAMES = 3


class WorkCounter:
    """`log` is backends/csrc/operator_log.cpp."""

    def __init__(self, log: ctypes.CDLL, device: torch.device) -> None:
        log.memkit_log_stop.restype = ctypes.c_char_p
        self._log, self._device_type = log, device.type
        self._running: ExitStack | None = None
        self._text: bytes | None = None
        self._tf32: dict[Kind, bool] = {}
        self.attention: dict[str, None] = {}  # the kernels in all that has been read
        self.has_replayed = self._is_a_part = False
        # From the start, since a workload may keep the bound method.
        self._replays = patches.REPLAY_GRAPH.apply(self._replay)

    @property
    def is_counting_a_step(self) -> bool:
        return self._running is not None and not self._is_a_part

    def start(self, is_a_part: bool = False) -> None:
        """Forgets what it has logged since an earlier start."""
        if self._running is not None:
            self.drop()
        self._is_a_part = is_a_part
        self._log.memkit_log_start()
        if self._running is None:
            self._running = log_triton_kernels(self._log.memkit_log_add)
            self._running.enter_context(operators_observed())

    def stop(self) -> None:
        """At the end of a step. It does nothing unless it has been started."""
        if self.is_counting_a_step:
            self._text = self._end_log()
            self._tf32 = _kinds_in_tf32() if self._device_type == "cuda" else {}

    def drop(self) -> None:
        """What was started has not run whole, or is no step."""
        self.attention |= dict.fromkeys(attention_kernels(*read_log(self._end_log())))

    @collector_paused()
    def end_part(self) -> StepTrace:
        """Of a step that is not the counted one."""
        return self._read(self._end_log(), _kinds_in_tf32())[0]

    @collector_paused()
    def finish(self) -> tuple[StepTrace | None, tuple[Caveat, ...]]:
        """The log is read only now, so that its many objects bring on no collection in a step."""
        self.drop()  # a step that never ended
        self._replays.close()
        if self._text is None:
            return None, ()
        if self.has_replayed:
            message = (
                "the step replays a CUDA graph, so its work is not counted nor its time estimated"
            )
            return None, (Caveat(CaveatKind.OPAQUE_WORK, message),)
        return self._read(self._text, self._tf32)

    def _read(self, text: bytes, tf32: dict[Kind, bool]) -> tuple[StepTrace, tuple[Caveat, ...]]:
        calls, order = read_log(text)
        self.attention |= dict.fromkeys(attention_kernels(calls, order))
        reader = Reader(calls, self._device_type, tf32)
        trace = reader.trace(order)
        return trace, (_opaque_caveat(list(reader.opaque)),) if reader.opaque else ()

    def _end_log(self) -> bytes:
        if self._running is not None:
            self._running.close()
            self._running = None
        text: bytes = self._log.memkit_log_stop()
        return text

    def _replay(self, replay: Callable[..., Any], *args: Any) -> Any:
        self.has_replayed |= self._running is not None
        return replay(*args)


def _kinds_in_tf32() -> dict[Kind, bool]:
    if torch.cuda.get_device_capability() < (8, 0):
        return {}
    matmul = torch.backends.cuda.matmul.fp32_precision == "tf32"
    convolution = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return {Kind.MATMUL: matmul, Kind.UNALIGNED_MATMUL: matmul, Kind.CONVOLUTION: convolution}


def _opaque_caveat(names: list[str]) -> Caveat:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return Caveat(
        CaveatKind.OPAQUE_WORK,
        f"only the bytes, and no FLOPs, are counted for {', '.join(names[:_MOST_NAMES])}{more}; "
        "this affects no figure of memory",
    )
