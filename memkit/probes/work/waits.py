"""Reads the lines about streams and collectives that backends/null/csrc/streams.c has logged."""

import re

from memkit.probes.work.calls import Call, bytes_in
from memkit.records.work import Group, Kind, Operation

OWN = "null::"  # how their names start
_WAITS = {
    "record": Kind.RECORD,
    "stream_waits": Kind.STREAM_WAITS,
    "host_waits_for_event": Kind.HOST_WAITS_FOR_EVENT,
    "host_waits_for_stream": Kind.HOST_WAITS_FOR_STREAM,
    "host_waits": Kind.HOST_WAITS,
}
_NEIGHBOURS = {"end_of_pipeline": 1, "pipeline": 2}
# By the operator: its plain name, and the argument that has the whole tensor.
_COLLECTIVES = {
    r"allreduce\w*": ("all_reduce", 0),
    r"_?reduce_scatter\w*": ("reduce_scatter", 1),
    r"_?allgather\w*|gather_": ("all_gather", 0),
    r"alltoall\w*": ("all_to_all", 0),
    r"broadcast_|reduce_|scatter_": ("broadcast", 0),
    r"send": ("send", 0),
    r"recv_\w*": ("receive", 0),
}


def wait_of(line: Call) -> Operation:
    kind = _WAITS[line.name.removeprefix(OWN)]
    return Operation(kind, 0, stream=line.stream, event=line.inputs[0])


def operations_of_collective(call: Call, calls: list[Call]) -> list[Operation]:
    """The kernels that fill its result on null are not NCCL's work."""
    lines = [calls[number] for number in call.inner if calls[number].name.startswith(OWN)]
    found = (
        wait_of(line) if line.name.removeprefix(OWN) in _WAITS else _collective_of(call, line)
        for line in lines
    )
    return [operation for operation in found if operation is not None]


def _collective_of(call: Call, line: Call) -> Operation | None:
    """None for one that moves no tensor, as a barrier."""
    for pattern, (name, index) in _COLLECTIVES.items():
        if re.fullmatch(pattern, call.name.removeprefix("c10d::")):
            whole = call.inputs[index]
            size = bytes_in(whole if type(whole) is list else [whole])
            ranks, in_node = line.inputs
            group = Group(ranks, in_node, _NEIGHBOURS.get(line.name.removeprefix(OWN), 0))
            return Operation(Kind.COLLECTIVE, size, stream=line.stream, name=name, group=group)
    return None
