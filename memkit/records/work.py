"""What one step makes the card do."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Work:
    """Counted operator by operator, for one steady step."""

    flops: Mapping[str, int]  # by dtype
    device_bytes: int  # read from the card's memory and written to it
    transfer_bytes: int  # over the host link, in both directions
    kernel_launches: int


def format_flops(count: int) -> str:
    """`format_flops(15 * 10**11)` is "1.50 TFLOPs". Prefixes are powers of 1000."""
    if abs(count) < 1000:
        return f"{count} FLOPs"
    value = float(count)
    for prefix in "kMGTPE":  # noqa: B007
        value /= 1000
        if abs(round(value, 2)) < 1000:
            break
    return f"{value:.2f} {prefix}FLOPs"


class Bound(StrEnum):
    """What takes most of a step's time."""

    COMPUTE = "compute"
    MEMORY = "memory"
    HOST = "the host"
    BUS = "the bus"
    NETWORK = "the network"
    BUBBLE = "the pipeline's bubble"


class Kind(Enum):
    """What decides how long an operation takes."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and a schedule asks often

    MATMUL = auto()
    UNALIGNED_MATMUL = auto()  # rows that are no multiple of 16 bytes rule out the fast kernels
    ATTENTION = auto()
    CONVOLUTION = auto()
    MEMORY = auto()  # any other kernel
    UPLOAD = auto()
    DOWNLOAD = auto()
    COLLECTIVE = auto()  # its bytes are those of the whole tensor
    HOST = auto()  # an operator on the CPU, beside a card
    # These take no time of their own.
    RECORD = auto()
    STREAM_WAITS = auto()
    HOST_WAITS_FOR_EVENT = auto()
    HOST_WAITS_FOR_STREAM = auto()
    HOST_WAITS = auto()  # for the whole card


KERNELS = frozenset(
    (Kind.MATMUL, Kind.UNALIGNED_MATMUL, Kind.ATTENTION, Kind.CONVOLUTION, Kind.MEMORY)
)


class Group(NamedTuple):
    """The ranks of a collective."""

    size: int
    in_node: int  # of them, those in this rank's node
    neighbours: int = 0  # the stages that this one has messages with, if they make a pipeline


@dataclass(frozen=True, slots=True)
class Operation:
    """One kernel, copy, collective or wait."""

    kind: Kind
    bytes: int
    flops: int = 0
    dtype: str | None = None  # of the FLOPs
    skipped_flops: int = 0  # of those, the ones that a causal mask spares
    hidden_bytes: int = 0  # moved besides, in a library's own workspace
    stream: int = 0
    blocks_host: bool = False  # the host waits until it has ended
    is_compiled: bool = False  # it is launched past torch's dispatcher
    name: str = ""  # of the operator
    depth: int = 0  # the length of a product's sums, or the keys that attention looks at
    strided_elements: int = 0  # those that it writes, if its operands' layouts or dtypes differ
    event: int = 0
    group: Group | None = None


@dataclass(frozen=True)
class StepTrace:
    """A step's operations, grouped by the calls of torch that the program made."""

    calls: tuple[tuple[Operation, ...], ...]  # the distinct ones
    order: tuple[int, ...]  # indices of `calls`

    def total(self) -> Work:
        flops: Counter[str] = Counter()
        device_bytes = transfer_bytes = launches = 0
        for index, times in Counter(self.order).items():
            for operation in self.calls[index]:
                if operation.kind in (Kind.UPLOAD, Kind.DOWNLOAD):
                    transfer_bytes += times * operation.bytes
                elif operation.kind in KERNELS:
                    device_bytes += times * operation.bytes
                    launches += times
                    if operation.dtype and operation.flops:
                        flops[operation.dtype] += times * operation.flops
        return Work(
            flops=dict(sorted(flops.items())),
            device_bytes=device_bytes,
            transfer_bytes=transfer_bytes,
            kernel_launches=launches,
        )
