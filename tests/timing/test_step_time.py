import pytest

from memkit.catalog.gpus import find_gpu
from memkit.records.work import Kind, Operation, StepTrace
from memkit.timing.step_time import Efficiencies, estimate_seconds

GPU = find_gpu("a100-80gb")
SHARES = ("tensor_cores", "geforce_tensor_cores", "low_power_tensor_cores", "plain_cores", "memory")
SECOND_OF_BYTES, SECOND_OF_FLOPS = GPU.rates.memory_bandwidth, GPU.rates.flops["bf16"]
KERNEL = Operation(Kind.MATMUL, 0, SECOND_OF_FLOPS, "bf16")


def seconds(*operations, per_call=0.0):
    """At the data sheet's rates, with a call for each operation."""
    trace = StepTrace(tuple((each,) for each in operations), tuple(range(len(operations))))
    ideal = Efficiencies(**dict.fromkeys(SHARES, 1.0), seconds_per_call=per_call)
    return pytest.approx(estimate_seconds(trace, GPU, ideal))


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_traffic():
    assert seconds(Operation(Kind.MATMUL, SECOND_OF_BYTES, 3 * SECOND_OF_FLOPS, "bf16")) == 3
    assert seconds(Operation(Kind.MATMUL, 2 * SECOND_OF_BYTES, SECOND_OF_FLOPS, "bf16")) == 2
    assert seconds(Operation(Kind.MATMUL, 0, SECOND_OF_FLOPS, "fp32")) == 312 / 19.5


def test_the_host_runs_ahead_of_the_card_unless_it_is_the_slower():
    assert seconds(*[KERNEL] * 4, per_call=0.5) == 0.5 + 4
    assert seconds(*[KERNEL] * 4, per_call=2) == 8 + 1


@pytest.mark.parametrize("kind", [Kind.UPLOAD, Kind.DOWNLOAD])
def test_only_a_copy_on_a_stream_of_its_own_overlaps_kernels(kind):
    size = GPU.rates.host_bandwidth // 4
    in_line, beside = Operation(kind, size), Operation(kind, size, stream=7)
    assert seconds(KERNEL, beside, KERNEL) == 2
    assert seconds(KERNEL, in_line, KERNEL) == 2 + seconds(in_line).expected != 2


def test_the_host_waits_for_gradients_before_it_works_on_them():
    download, update = Operation(Kind.DOWNLOAD, 10**9, stream=7), Operation(Kind.HOST, 10**9)
    parts = [seconds(each).expected for each in (KERNEL, download, update)]
    assert seconds(KERNEL, download, update) == sum(parts) and min(parts) > 0.01


def test_a_reduction_of_gradients_overlaps_kernels_and_one_of_activations_does_not():
    size = GPU.rates.peer_bandwidth // 4
    assert seconds(KERNEL, Operation(Kind.COLLECTIVE, size, blocks_stream=False), KERNEL) == 2
    assert seconds(KERNEL, Operation(Kind.COLLECTIVE, size), KERNEL).expected > 2.25
