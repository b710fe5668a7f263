"""How long each operation of a step takes by itself, and what bounds it."""

import os
import re
from dataclasses import dataclass

from memkit.catalog.gpus import GpuProfile
from memkit.records.work import Bound, Kind, Operation
from memkit.timing.curves import bytes_sent, curve_of, is_low_power

NODE_LINK_VARIABLE = "MEMKIT_NODE_GBITS"


@dataclass(frozen=True, kw_only=True)
class Efficiencies:
    """What the kernels' tables do not tell. The first are factors on a curve's speed."""

    tensor_cores: float  # under a whole step's load, where the tables have short bursts
    geforce_tensor_cores: float  # they are rated at half of their rate, so never short of power
    low_power_tensor_cores: float
    plain_cores: float  # products in fp32
    convolution: float  # against a large product
    attention: float  # of training's kernels, with their backward, against those of inference
    memory: float
    strided: float  # elements of unlike operands, for every 100 of the card's fp32 FLOPs
    seconds_per_call: float  # of the host, for each operator that the program calls,
    seconds_per_kernel: float  # and for each kernel that this launches


# To the published times of accuracy/step_times, by `make step-times`.
FITTED = Efficiencies(
    tensor_cores=0.88,
    geforce_tensor_cores=1.7,
    low_power_tensor_cores=0.74,
    plain_cores=1.3,
    convolution=0.86,
    attention=0.8,
    memory=0.94,
    strided=0.78,
    seconds_per_call=1.1e-5,
    seconds_per_kernel=2e-6,
)

# Assumed, and not fitted: too few published times depend on them.
_UNALIGNED = 0.4
_LINK = 0.8
_HOST_BANDWIDTH = 40e9  # bytes a second
_HOST_FLOPS = 500e9
_NODE_GBITS, _CARDS_IN_A_NODE = 1600, 8
_NODE_LATENCY = 5e-6  # seconds, for each node that a collective passes

# Kernels that are bound by memory, and have a curve of their own.
_BY_ROWS = {"softmax": re.compile("softmax"), "norm": re.compile(r"(layer|group|rms|batch)_norm")}
# The tables have the fastest kernels of Hopper and Blackwell. The others use Ampere's instructions.
_NEWEST_ATTENTION = re.compile("cudnn|flash_attn_3")
# Measured on an H100: tests/data/h100/kernels.json.
_OLDER_ATTENTION = 0.55
_EFFICIENT_ATTENTION = 0.5  # against flash attention
_UNALIGNED_ON_HOPPER = 0.11
_HOPPER_AND_BLACKWELL = ("9.0", "10.0")


def duration(op: Operation, gpu: GpuProfile, fitted: Efficiencies) -> tuple[float, Bound]:
    assert gpu.rates is not None
    if op.kind is Kind.HOST:
        return max(op.bytes / _HOST_BANDWIDTH, op.flops / _HOST_FLOPS), Bound.HOST
    if op.kind in (Kind.UPLOAD, Kind.DOWNLOAD):
        return op.bytes / (_LINK * gpu.rates.host_bandwidth), Bound.BUS
    if op.kind is Kind.COLLECTIVE:
        return _collective(op, gpu), Bound.NETWORK
    bandwidth = fitted.memory * gpu.rates.memory_bandwidth
    kind = next((kind for kind, name in _BY_ROWS.items() if name.search(op.name)), "elementwise")
    traffic = curve_of(kind, gpu).traffic(op.bytes, bandwidth)
    if not op.flops:
        indexing = 100 * op.strided_elements / (fitted.strided * gpu.rates.flops["fp32"])
        return max(traffic, indexing), Bound.MEMORY
    seconds = max(_arithmetic(op, gpu, fitted), traffic)
    bound = Bound.MEMORY if traffic > 0.8 * seconds else Bound.COMPUTE
    return seconds + op.hidden_bytes / bandwidth, bound


def _arithmetic(op: Operation, gpu: GpuProfile, fitted: Efficiencies) -> float:
    assert gpu.rates is not None
    peaks, flops = gpu.rates.flops, op.flops - op.skipped_flops
    peak = 2 * peaks["fp16"] if op.dtype == "int8" else peaks.get(op.dtype or "")
    is_plain = peak is None or op.dtype == "fp32"  # without hardware for a dtype, it is widened
    if peak is None or is_plain:
        rate = fitted.plain_cores * peaks["fp32"]
    else:
        rate = _tensor_cores(gpu, fitted) * peak
        if op.kind is Kind.UNALIGNED_MATMUL:
            rate *= _UNALIGNED_ON_HOPPER if gpu.capability in _HOPPER_AND_BLACKWELL else _UNALIGNED
    if op.kind is Kind.ATTENTION:
        rate *= fitted.attention
        if gpu.capability in _HOPPER_AND_BLACKWELL and not _NEWEST_ATTENTION.search(op.name):
            rate *= _OLDER_ATTENTION
        if "efficient" in op.name:
            rate *= _EFFICIENT_ATTENTION
        return float(curve_of("attention", gpu).attention(flops, max(op.depth, 1), rate))
    curve = curve_of("plain_product" if is_plain else "product", gpu)
    if op.kind is Kind.CONVOLUTION:
        return float(curve.traffic(flops, fitted.convolution * rate))
    return float(curve.product(flops, op.depth, op.bytes, rate, gpu.rates.memory_bandwidth))


def _tensor_cores(gpu: GpuProfile, fitted: Efficiencies) -> float:
    if is_low_power(gpu):
        return fitted.low_power_tensor_cores
    return fitted.geforce_tensor_cores if "GeForce" in gpu.name else fitted.tensor_cores


def _collective(op: Operation, gpu: GpuProfile) -> float:
    """Between nodes, a group has its cards' share of the node's link."""
    assert gpu.rates is not None and op.group is not None
    if op.group.size == 1:
        return 0.0
    is_pair = op.name in ("send", "receive")
    curve = curve_of("all_gather" if is_pair or op.name == "broadcast" else op.name, gpu)
    sent = bytes_sent(op.name, op.bytes, op.group.size)
    link = gpu.rates.peer_bandwidth or gpu.rates.host_bandwidth
    seconds = float(curve.collective(sent, 2 if is_pair else op.group.size, link))
    if op.group.in_node == op.group.size:
        return seconds
    # A ring leaves a node once, where each of its ranks sends its own messages.
    cards = 1 if is_pair or op.name == "all_to_all" else op.group.in_node
    between = _LINK * node_bandwidth() * min(cards / _CARDS_IN_A_NODE, 1)
    nodes = 1 if is_pair else op.group.size / op.group.in_node
    return max(seconds, sent / between + nodes * _NODE_LATENCY)


def node_bandwidth() -> float:
    """Bytes a second that a node of eight cards can send to others."""
    text = os.environ.get(NODE_LINK_VARIABLE) or str(_NODE_GBITS)
    if not re.fullmatch(r"\s*\d+(\.\d+)?\s*", text) or not float(text):
        raise ValueError(f"{NODE_LINK_VARIABLE} is {text!r}; give a number of Gbit/s, such as 400")
    return float(text) * 1e9 / 8
