"""What the kernels of flash-attn allocate, in the order in which they do.

The sizes are those of csrc/flash_attn/flash_api.cpp (2.8) and hopper/flash_api.cpp (3.0) in
github.com/Dao-AILab/flash-attention. Tensors are [batch, tokens, heads, width], or for sequences
that are laid end to end, [tokens, heads, width] with the offsets at which each starts.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_WIDEST_HEAD = 256
_BLOCK = 128  # tokens, of version 2's backward


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    starts: Tensor | None
    longest: int  # of the queries' sequences
    is_causal: bool
    window: int  # how far back a query looks, or -1
    has_dropout: bool
    is_deterministic: bool

    @property
    def batch(self) -> int:
        return len(self.query) if self.starts is None else len(self.starts) - 1

    @property
    def heads(self) -> int:
        return self.query.shape[-2]

    @property
    def is_grouped(self) -> bool:
        return self.key.shape[-2] != self.heads

    @property
    def multiprocessors(self) -> int:
        return int(torch.cuda.get_device_properties(self.query.device).multi_processor_count)

    def floats(self, count: int) -> Tensor:
        return self.query.new_empty(count, dtype=torch.float32)

    def padded_tokens(self, tensor: Tensor, block: int) -> int:
        """Each sequence has room to end with a whole block."""
        if self.starts is None:
            return self.batch * _round_up(tensor.shape[1], block)
        return len(tensor) + self.batch * block


# Gives the tensors that a kernel has only while it runs.
Scratch = Callable[[Call], list[Tensor]]


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _width_2(call: Call) -> int:
    width = call.query.shape[-1]
    return _round_up(width, 32 if width <= 128 else 64)


def _parts_of_the_keys(call: Call) -> int:
    """With too few queries to fill the card, version 2 shares the keys out, and adds up after."""
    width, slots = call.query.shape[-1], 2 * call.multiprocessors
    tasks = call.batch * call.heads * math.ceil(call.query.shape[1] / 64)
    if call.has_dropout or call.starts is not None or not 0 < tasks < 0.8 * slots:
        return 1
    blocks = math.ceil(call.key.shape[1] / (256 if width <= 64 else 128 if width <= 128 else 64))
    # Of the counts that give each part as many blocks, only the lowest is considered.
    counts = {math.ceil(blocks / n): n for n in range(min(128, slots, blocks), 0, -1)}.values()
    filling = {n: tasks * n / _round_up(tasks * n, slots) for n in counts}
    return min((n for n in counts if filling[n] >= 0.85 * max(filling.values())), default=1)


def _forward_2(call: Call) -> list[Tensor]:
    if (parts := _parts_of_the_keys(call)) == 1:
        return []
    rows = parts * math.prod(call.query.shape[:-1])
    return [call.floats(rows), call.floats(rows * _width_2(call))]


def _backward_2(call: Call) -> list[Tensor]:
    rows = call.heads * call.padded_tokens(call.query, _BLOCK)
    copies = 1
    if call.is_deterministic:  # each multiprocessor then has a sum of its own
        copies = math.ceil(call.multiprocessors / (call.batch * call.heads))
    scratch = [call.floats(rows), call.floats(copies * rows * _width_2(call))]
    if call.is_grouped:  # the gradients of keys and values are first made for each query's head
        shape = *call.key.shape[:-2], *call.query.shape[-2:]
        scratch += [call.key.new_empty(shape), call.key.new_empty(shape)]
    return scratch


def _forward_3(call: Call) -> list[Tensor]:
    """Its scheduler's counters: one, and up to four for each of several sequences."""
    if call.starts is not None:
        return [call.floats(4 * _round_up(call.batch, 4) + 1)]
    return [call.floats(1)] if call.is_causal or call.window >= 0 else []


def _blocks_3(call: Call, width: int) -> tuple[int, int]:
    """The queries and the keys in a block of its backward."""
    capability = torch.cuda.get_device_capability(call.query.device)
    if capability >= (9, 0):
        sees_all = not call.is_causal and call.window < 0
        queries = {64: 128, 128: 80 if sees_all else 64}.get(width, 64)
        return queries, {192: 96, 256: 80}.get(width, 128)
    if capability in ((8, 6), (8, 9)):
        return 32 if width == 256 else 64, {64: 128, 96: 128, 128: 96}.get(width, 64)
    return 128 if width == 64 else 64, {192: 80, 256: 64}.get(width, 128)


def _backward_3(call: Call) -> list[Tensor]:
    widest = max(call.query.shape[-1], call.value.shape[-1])
    width = next(each for each in (64, 96, 128, 192, 256) if each >= widest)
    queries, keys = _blocks_3(call, width)
    rows = call.heads * _round_up(call.padded_tokens(call.query, queries), queries)
    scratch = [call.floats(rows), call.floats(rows), call.floats(rows * width)]
    if call.is_grouped:
        key_rows = call.key.shape[-2] * _round_up(call.padded_tokens(call.key, keys), keys)
        scratch += [call.floats(key_rows * width), call.floats(key_rows * width)]
    return [*scratch, call.floats(math.ceil(call.longest / queries) * call.batch * call.heads)]


def why_it_cannot_run(query: Tensor) -> str | None:
    """As on a card, where the real package raises for each of these."""
    if torch.cuda.get_device_capability(query.device) < (8, 0):
        return "flash-attn needs a card of the Ampere generation or a later one"
    if query.dtype not in (torch.float16, torch.bfloat16):
        return f"flash-attn takes float16 and bfloat16, not {query.dtype}"
    if query.shape[-1] > _WIDEST_HEAD:
        return f"flash-attn takes heads of at most {_WIDEST_HEAD}, not {query.shape[-1]}"
    return None


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? cum_seq_q, SymInt max_q, bool is_causal, "
    "SymInt window_size_left, bool has_dropout, bool is_deterministic"
)  # a Call, under the names of torch's own operator, so that one rule counts the FLOPs of both


class Kernels:
    """A forward and a backward operator, which the compiler and the counter of work see whole."""

    def __init__(self, name: str, version: int) -> None:
        self.version = version
        self._forward_scratch: Scratch = _forward_2 if version == 2 else _forward_3
        self._backward_scratch: Scratch = _backward_2 if version == 2 else _backward_3
        self.forward = torch.library.custom_op(
            f"memkit::{name}",
            self._run_forward,
            mutates_args=(),
            device_types="cuda",
            schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
        )
        self.forward.register_fake(self._trace_forward)
        self.backward = torch.library.custom_op(
            f"memkit::{name}_bwd",
            self._run_backward,
            mutates_args=("dq", "dk", "dv"),
            device_types="cuda",
            schema=f"(Tensor grad_out, Tensor out, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, "
            f"{_ARGUMENTS}) -> ()",
        )

    def _results(self, call: Call) -> tuple[Tensor, Tensor]:
        query, rows = call.query, call.query.shape[:-2]
        if self.version == 2:
            output = torch.empty_like(query)
        else:
            output = query.new_empty(*query.shape[:-1], call.value.shape[-1])
        return output, query.new_empty(*rows[:-1], call.heads, rows[-1], dtype=torch.float32)

    def _seed(self, call: Call) -> Tensor:
        """Version 2 keeps one for dropout, also where there is none."""
        return call.query.new_empty(2 if self.version == 2 else 0, dtype=torch.int64)

    def _trace_forward(self, *arguments: object) -> tuple[Tensor, Tensor, Tensor]:
        call = Call._make(arguments)
        return *self._results(call), self._seed(call)

    def _run_forward(self, *arguments: object) -> tuple[Tensor, Tensor, Tensor]:
        call = _with_whole_rows(Call._make(arguments))
        if problem := why_it_cannot_run(call.query):
            raise RuntimeError(problem)
        output, log_sums = self._results(call)
        scratch = self._forward_scratch(call)
        seed = self._seed(call)
        del scratch
        return output, log_sums, seed

    def _run_backward(self, gradient: Tensor, *arguments: object) -> None:
        gradient = _whole_rows(gradient)
        self._backward_scratch(_with_whole_rows(Call._make(arguments[4:])))


def _whole_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _with_whole_rows(call: Call) -> Call:
    return Call._make([*map(_whole_rows, call[:3]), *call[3:]])
