"""Estimates how long a traced step would take on a card. docs/cost.md has the method.

The host, the card, each direction of the link between them, and the link to other cards each have a
clock. An operation starts when its own clock and whatever it waits for allow.
"""

from dataclasses import dataclass

from memkit.catalog.gpus import GpuProfile
from memkit.records.work import Kind, Operation, StepTrace


@dataclass(frozen=True, kw_only=True)
class Efficiencies:
    """Shares of the data sheet's rates, and the host's costs. `make step-times` fits them."""

    tensor_cores: float  # of all other cards
    geforce_tensor_cores: float  # they boost above the clock that they are rated at
    low_power_tensor_cores: float  # 70 W cards lower their clocks under load
    plain_cores: float  # products in fp32
    memory: float
    seconds_per_call: float  # of the host, for each operator that the program calls


# To the 71 published times of accuracy/step_times.
FITTED = Efficiencies(
    tensor_cores=0.61,
    geforce_tensor_cores=1.1,
    low_power_tensor_cores=0.33,
    plain_cores=0.85,
    memory=0.65,
    seconds_per_call=1.2e-5,
)

# Assumed, and not fitted: too few published times depend on them.
_OF_A_MATMUL = {Kind.MATMUL: 1.0, Kind.CONVOLUTION: 0.75, Kind.ATTENTION: 0.6}
_UNALIGNED = 0.4
_SHORTEST_KERNEL = 3e-6  # seconds
_LINK = 0.8
_HOST_BANDWIDTH = 40e9  # bytes a second
_HOST_FLOPS = 500e9

_LOW_POWER = ("Tesla T4", "NVIDIA L4")
_OFF_THE_CARD = (Kind.HOST, Kind.UPLOAD, Kind.DOWNLOAD, Kind.COLLECTIVE)
_SCALARS = 4096  # bytes; such work, as counting an optimizer's steps, waits for no download


def estimate_seconds(
    trace: StepTrace, gpu: GpuProfile, efficiencies: Efficiencies = FITTED
) -> float | None:
    """From an idle card until the card is idle again. None for a card without rates."""
    if gpu.rates is None:
        return None
    timed = [[(op, _duration(op, gpu, efficiencies)) for op in call] for call in trace.calls]
    main_streams = {op.stream for call in trace.calls for op in call if op.flops} or {0}
    host = card = uploads = downloads = peers = 0.0
    for index in trace.order:
        host += efficiencies.seconds_per_call
        for operation, seconds in timed[index]:
            kind = operation.kind
            if kind not in _OFF_THE_CARD:
                card = max(host, card) + seconds
                continue
            # On a stream of its own, what brings data can run ahead of the kernels.
            is_in_line = operation.stream in main_streams
            if kind is Kind.HOST:
                host = (max(host, downloads) if operation.bytes > _SCALARS else host) + seconds
            elif kind is Kind.UPLOAD:
                uploads = max(host, uploads, card if is_in_line else 0) + seconds
                card = max(card, uploads)
                host = uploads if operation.blocks_host else host
            elif kind is Kind.DOWNLOAD:
                downloads = max(host, downloads, card) + seconds
                card = downloads if is_in_line else card
                host = downloads if operation.blocks_host else host
            else:
                runs_ahead = operation.blocks_stream and not is_in_line
                peers = max(host, peers, 0 if runs_ahead else card) + seconds
                card = max(card, peers) if operation.blocks_stream else card
    return max(host, card, uploads, downloads, peers)


def _duration(operation: Operation, gpu: GpuProfile, efficiencies: Efficiencies) -> float:
    rates, kind = gpu.rates, operation.kind
    assert rates is not None
    if kind is Kind.HOST:
        return max(operation.bytes / _HOST_BANDWIDTH, operation.flops / _HOST_FLOPS)
    if kind in (Kind.UPLOAD, Kind.DOWNLOAD):
        return operation.bytes / (_LINK * rates.host_bandwidth)
    if kind is Kind.COLLECTIVE:
        return operation.bytes / (_LINK * (rates.peer_bandwidth or rates.host_bandwidth))
    bandwidth = efficiencies.memory * rates.memory_bandwidth
    seconds = operation.bytes / bandwidth
    if operation.flops:
        rate = _flops_a_second(operation, gpu, efficiencies)
        seconds = max(seconds, (operation.flops - operation.skipped_flops) / rate)
    return max(seconds + operation.hidden_bytes / bandwidth, _SHORTEST_KERNEL)


def _flops_a_second(operation: Operation, gpu: GpuProfile, efficiencies: Efficiencies) -> float:
    assert gpu.rates is not None
    peaks, share = gpu.rates.flops, _OF_A_MATMUL.get(operation.kind, 1.0)
    peak = 2 * peaks["fp16"] if operation.dtype == "int8" else peaks.get(operation.dtype or "")
    plain = share * efficiencies.plain_cores * peaks["fp32"]
    if peak is None or operation.dtype == "fp32":  # without hardware for a dtype, it is widened
        return plain
    if operation.kind is Kind.UNALIGNED_MATMUL:
        share = _UNALIGNED
    if gpu.name in _LOW_POWER:
        return share * efficiencies.low_power_tensor_cores * peak
    if "GeForce" in gpu.name:
        return share * efficiencies.geforce_tensor_cores * peak
    return share * efficiencies.tensor_cores * peak
