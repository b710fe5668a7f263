"""A lone rank's collectives take what NCCL's backend takes, and refuse what it refuses."""

import torch
import torch.distributed as dist
from torch import nn


def try_each(device):
    dist.init_process_group("nccl", rank=1, world_size=4, init_method="env://")

    def new(*shape, dtype=torch.long):
        return torch.ones(shape, dtype=dtype, device=device)

    def gathered():
        dist.all_gather_into_tensor(flat := new(8) * 0, new(1, 2) * 5)
        return flat.tolist()

    def finishes():
        (work := dist.broadcast(new(4), 0, async_op=True)).wait()
        return work.is_completed()

    def normalizes():
        nn.SyncBatchNorm(8).to(device)(new(4, 8, dtype=torch.float32)).sum().backward()

    def joins_a_capture():
        side = torch.cuda.Stream(priority=-1)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                return torch.cuda.is_current_stream_capturing(), side.priority

    gloo = dist.new_group(backend="gloo")
    calls = {
        "gather into flat": gathered,
        "scatter a stack": lambda: dist.reduce_scatter_tensor(new(4, 8), new(4, 4, 8)),
        "all-to-all into flat": lambda: dist.all_to_all_single(new(128), new(16, 8)),
        "uneven all-to-all": lambda: dist.all_to_all_single(new(9), new(4), [3, 1, 5, 0], [1] * 4),
        "uneven gather": lambda: dist.all_gather([new(4 + rank) for rank in range(4)], new(5)),
        "objects": lambda: dist.all_gather_object([None] * 4, "word"),
        "monitored barrier": lambda: dist.monitored_barrier(gloo),
        "the host with gloo": lambda: dist.all_reduce(torch.ones(1), group=gloo),
        "completed": finishes,
        "batch norm": normalizes,
        "capture": joins_a_capture,
        "too small": lambda: dist.all_gather_into_tensor(new(7), new(2)),
        "another dtype": lambda: dist.all_gather_into_tensor(new(8).int(), new(2)),
        "with gaps": lambda: dist.all_reduce(new(4, 4)[:, :2]),
        "int16": lambda: dist.all_reduce(new(4, dtype=torch.int16)),
        "bitwise": lambda: dist.all_reduce(new(4), dist.ReduceOp.BAND),
        "the host": lambda: dist.all_reduce(torch.ones(1)),
    }
    outcomes = {}
    for name, call in calls.items():
        try:
            outcomes[name] = call()
        except (RuntimeError, TypeError, ValueError) as error:
            outcomes[name] = type(error)
    return {name: outcome for name, outcome in outcomes.items() if outcome is not None}


def test_each_call_ends_as_on_a_card(on_null):
    assert on_null(try_each) == {
        "gather into flat": [5] * 8,
        "completed": True,
        "capture": (True, -1),
        **dict.fromkeys(["too small", "with gaps", "bitwise"], ValueError),
        **dict.fromkeys(["another dtype", "int16"], TypeError),
        "the host": RuntimeError,
    }
