"""The collectives of a lone rank. They take what NCCL's backend takes, and send nothing.

The other ranks are taken to hold what this one holds. torch's fake group does that too, but it
copies by shape, where NCCL only counts elements.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from memkit.common.sizes import MOST_INTEGERS
from memkit.compat import dispatcher
from memkit.compat.distributed import reduction_of
from memkit.distributed.communication import Communication

_NO_NCCL_TYPE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_BITWISE = {getattr(dist.ReduceOp, name).value: name for name in ("BAND", "BOR", "BXOR")}
_MOST_SIZES = 2**16
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class Collectives:
    """In force for as long as this object is kept. Its methods have their operators' arguments,
    and return the collective's results and the temporaries that NCCL's backend makes for it.
    """

    def __init__(
        self,
        mark_as_made_up: Callable[[Tensor], None],
        communication: Communication,
        pass_on: Callable[[Tensor, Any, int], None] | None = None,
    ) -> None:
        """`pass_on` gets what is broadcast, its group and its root, if that may be a size."""
        self._pass_on, self._communication = pass_on, communication
        self._mark_as_made_up = mark_as_made_up
        self.backends: dict[str, str] = {}  # that were asked for, by the group's name
        self.has_received = False  # from one other rank, as a pipeline's stage does
        kernels: dict[str, Callable[..., Any]] = {
            "allreduce_": self._all_reduce,
            "allreduce_coalesced_": self._all_reduce,
            "reduce_": self._all_reduce,
            "broadcast_": self._broadcast,
            "allgather_": self._all_gather,
            "_allgather_base_": self._gather_into_one,
            "allgather_into_tensor_coalesced_": _for_each_pair(self._gather_into_one),
            "gather_": self._gather,
            "scatter_": self._scatter,
            "reduce_scatter_": self._reduce_scatter,
            "_reduce_scatter_base_": self._reduce_scatter_one,
            "reduce_scatter_tensor_coalesced_": _for_each_pair(self._reduce_scatter_one),
            "alltoall_": self._all_to_all,
            "alltoall_base_": self._all_to_all_one,
            "send": self._send,
            "recv_": self._receive,
            "recv_any_source_": self._receive_from_any,
            "barrier": self._barrier,
        }
        self._library = torch.library.Library("c10d", "IMPL")
        for name, kernel in kernels.items():
            for key in ("CPU", "CUDA"):
                self._library.impl(name, self._as_operator(name, kernel), key, allow_override=True)
        self._library.impl("monitored_barrier_", self._monitored, "CPU", allow_override=True)

    def _as_operator(self, name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        schema = dispatcher.find_schema(f"c10d::{name}", "")
        names = [argument.name for argument in schema.arguments]

        def run(*args: Any) -> Any:
            # NCCL writes to memory, of which autograd knows nothing.
            with dispatcher.without_torch_function(), dispatcher.below_autograd():
                results, temporaries = kernel(*args)
            given = dict(zip(names, args, strict=False))  # without the defaults at their end
            held = _tensors_in([*args, *temporaries])
            group = given["process_group"]
            work = self._communication.start(
                dist.ProcessGroup.unbox(group),
                results,
                [] if self._backend(group) == "gloo" else held,
                is_async=given.get("async_op", True),
                is_pair="tag" in given,
            )
            return (args[0], work) if len(schema.returns) == 2 else work

        return run

    def _barrier(self, tensor: Tensor, group: Any, *_: Any) -> Any:
        if self._backend(group) != "gloo" and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return [], []

    def _all_reduce(self, tensors: list[Tensor], group: Any, op: Any, *_: Any) -> Any:
        size = self._check(group, tensors, op=op).size()
        for tensor in tensors if size > 1 else ():
            if reduction_of(op) == dist.ReduceOp.SUM.value and tensor.dtype != torch.bool:
                tensor.mul_(size)
            self._mark_as_made_up(tensor)
        return tensors, []

    def _broadcast(self, tensors: list[Tensor], group: Any, root: int, *_: Any) -> Any:
        members = self._check(group, tensors)
        may_be_sizes = not tensors[0].is_floating_point() and tensors[0].numel() <= _MOST_SIZES
        if self._pass_on and may_be_sizes and not _carries_objects():
            self._pass_on(tensors[0], members, root)
        return tensors, []

    def _all_gather(self, lists: list[list[Tensor]], own: list[Tensor], group: Any, *_: Any) -> Any:
        """The ranks' tensors may differ in size."""
        members, (outputs,) = self._check(group, own, _joined(lists)), lists
        _check_one_for_each_rank(outputs, members)
        _check_size(own[0], outputs[members.rank()], 1)
        for output in outputs:
            self._fill(output, own[0])
        return outputs, _flat_copy_of(outputs)

    def _gather_into_one(self, output: Tensor, own: Tensor, group: Any, *_: Any) -> Any:
        size = self._check(group, [output, own]).size()
        _check_size(own, output, size)
        source = _flat(own)  # often a part of the output itself
        is_on_null = self._communication.is_played and own.is_cuda
        if not is_on_null or len(source) <= MOST_INTEGERS:  # it keeps no values of a larger one
            for part in _flat(output).view(size, own.numel()):
                part.copy_(source)
        self._mark_as_made_up(output)
        return [output], []

    def _gather(self, lists: list[list[Tensor]], own: list[Tensor], group: Any, *_: Any) -> Any:
        members, outputs = self._check(group, own, _joined(lists)), _joined(lists)
        _check_parts_of_the_root(outputs, own[0], members)
        for output in outputs:
            self._fill(output, own[0])
        return outputs, []

    def _scatter(self, own: list[Tensor], lists: list[list[Tensor]], group: Any, *_: Any) -> Any:
        members, parts = self._check(group, own, _joined(lists)), _joined(lists)
        _check_parts_of_the_root(parts, own[0], members)
        if parts:
            own[0].copy_(parts[members.rank()])
        return own, []

    def _reduce_scatter(
        self, own: list[Tensor], lists: list[list[Tensor]], group: Any, op: Any, *_: Any
    ) -> Any:
        members, (parts,) = self._check(group, own, _joined(lists), op), lists
        _check_one_for_each_rank(parts, members)
        _check_size(own[0], parts[members.rank()], 1)
        self._fill(own[0], parts[members.rank()])
        return own, _flat_copy_of(parts)

    def _reduce_scatter_one(self, own: Tensor, whole: Tensor, group: Any, op: Any, *_: Any) -> Any:
        members = self._check(group, [], [own, whole], op)
        _check_size(own, whole, members.size())
        self._fill(own, _flat(whole)[members.rank() * own.numel() :][: own.numel()])
        return [own], []

    def _all_to_all(self, outputs: list[Tensor], parts: list[Tensor], group: Any, *_: Any) -> Any:
        members = self._check(group, [*outputs, *parts])
        for each in (outputs, parts):
            _check_one_for_each_rank(each, members)
        for output, part in zip(outputs, parts, strict=True):
            self._fill(output, part)
        return outputs, []

    def _all_to_all_one(self, output: Tensor, whole: Tensor, group: Any, *rest: Any) -> Any:
        size, splits = self._check(group, [output, whole]).size(), rest[:2]
        if any(splits):
            for tensor, rows in zip((output, whole), splits, strict=True):
                if (len(rows), sum(rows)) != (size, len(tensor)) if rows else len(tensor) % size:
                    raise RuntimeError(
                        f"split sizes {rows} do not divide {len(tensor)} rows among {size} ranks"
                    )
        else:
            _check_size(whole, output, 1)
        self._fill(output, whole)
        return [output], []

    def _send(self, tensors: list[Tensor], group: Any, *_: Any) -> Any:
        self._check(group, [], tensors)
        return [], []

    def _receive(self, tensors: list[Tensor], group: Any, *_: Any) -> Any:
        self._check(group, [], tensors)
        self.has_received = True
        for tensor in tensors:
            self._mark_as_made_up(tensor)
        return tensors, []

    def _receive_from_any(self, tensors: list[Tensor], group: Any, *_: Any) -> Any:
        if tensors[0].is_cuda and self._backend(group) != "gloo":
            raise NotImplementedError("NCCL cannot receive from any rank; name `src`")
        return self._receive(tensors, group)

    def _monitored(self, _: Tensor, group: Any, *__: Any) -> None:
        if self._backend(group) == "nccl":
            raise ValueError("monitored_barrier requires a group with a CPU backend, such as gloo")

    def _fill(self, output: Tensor, source: Tensor) -> None:
        """With as much of the source as it has room for, and then with that again."""
        if output.numel() == source.numel():
            output.copy_(source if output.shape == source.shape else _flat(source).view_as(output))
        elif count := min(output.numel(), source.numel()):
            for part in _flat(output).split(count):  # type: ignore[no-untyped-call]
                part.copy_(_flat(source)[: len(part)])
        self._mark_as_made_up(output)

    def _backend(self, group: Any) -> str | None:
        return self.backends.get(dist.ProcessGroup.unbox(group).group_name)

    def _check(
        self, group: Any, contiguous: list[Tensor], others: Sequence[Tensor] = (), op: Any = None
    ) -> Any:
        """Raises for what NCCL's backend would refuse, and gives the group itself."""
        backend, tensors = self._backend(group), [*contiguous, *others]
        if backend == "nccl" and any(t.is_cpu for t in tensors) and not _carries_objects():
            raise RuntimeError("No backend type associated with device type cpu")
        if backend != "gloo" and tensors and tensors[0].is_cuda:
            _check_as_nccl(contiguous, tensors, op)
        return dist.ProcessGroup.unbox(group)


def _check_as_nccl(contiguous: list[Tensor], tensors: list[Tensor], op: Any) -> None:
    if not all(any(t.is_contiguous(memory_format=m) for m in _LAYOUTS) for t in contiguous):
        raise ValueError("Tensors must be contiguous")
    if (dtype := tensors[0].dtype) in _NO_NCCL_TYPE:
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {dtype}")
    if any(tensor.dtype != dtype for tensor in tensors):
        raise TypeError("the tensors of a collective must have the same type")
    reduction = None if op is None else reduction_of(op)
    if reduction in _BITWISE:
        raise ValueError(f"Cannot use ReduceOp.{_BITWISE[reduction]} with NCCL")
    if reduction == dist.ReduceOp.AVG.value and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")


def _check_size(part: Tensor, whole: Tensor, parts: int) -> None:
    if part.numel() * parts != whole.numel():
        raise ValueError(
            f"this collective needs a tensor of {parts} x {part.numel()} elements, and got one "
            f"of {whole.numel()}"
        )


def _check_one_for_each_rank(tensors: list[Tensor], group: Any) -> None:
    if len(tensors) != group.size():
        raise ValueError(f"a list of {len(tensors)} tensors was given for {group.size()} ranks")


def _check_parts_of_the_root(parts: list[Tensor], own: Tensor, group: Any) -> None:
    if parts:
        _check_one_for_each_rank(parts, group)
    if any(part.shape != own.shape for part in parts):
        raise ValueError(f"each tensor of the list must have the shape {list(own.shape)}")


def _carries_objects() -> bool:
    """torch puts pickled objects on the card for NCCL, but on the host for a fake group."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any("object" in c.co_name and c.co_filename.endswith("_c10d.py") for c in codes)


def _flat(tensor: Tensor) -> Tensor:
    """Its memory, as NCCL sees it. A copy only for one that has gaps."""
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).reshape(-1)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list):
        return [tensor for member in value for tensor in _tensors_in(member)]
    return [value] if isinstance(value, Tensor) else []


def _joined(lists: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _for_each_pair(collective: Callable[..., Any]) -> Callable[..., Any]:
    def coalesced(outputs: list[Tensor], inputs: list[Tensor], *rest: Any) -> Any:
        for output, given in zip(outputs, inputs, strict=True):
            collective(output, given, *rest)
        return outputs, []

    return coalesced


def _flat_copy_of(parts: list[Tensor]) -> list[Tensor]:
    """NCCL needs one buffer. Parts of unequal sizes are sent one by one instead."""
    if not parts[0].is_cuda or any(part.shape != parts[0].shape for part in parts):
        return []
    return [parts[0].new_empty(len(parts), *parts[0].shape)]
