from dataclasses import replace

import pytest

from memkit.catalog.gpus import find_gpu
from memkit.records.work import Bound, Group, Kind, Operation, StepTrace
from memkit.timing.durations import FITTED, NODE_LINK_VARIABLE, duration
from memkit.timing.step_time import borrowed_from, estimate

GPU, SIDE = find_gpu("a100-80gb"), 7
KERNEL = Operation(Kind.MATMUL, 10**8, 10**13, "bf16", depth=4096)
UPLOAD = Operation(Kind.UPLOAD, 10**8, stream=SIDE)
REDUCE = Operation(Kind.COLLECTIVE, 10**9, stream=SIDE, name="all_reduce", group=Group(8, 8))


def step(*operations, per_call=0.0):
    trace = StepTrace(tuple((each,) for each in operations), tuple(range(len(operations))))
    return estimate(trace, GPU, replace(FITTED, seconds_per_call=per_call, seconds_per_kernel=0))


def alone(*operations, gpu=GPU):
    return pytest.approx(sum(duration(each, gpu, FITTED)[0] for each in operations))


def waits(stream, other):
    record = Operation(Kind.RECORD, 0, stream=other, event=1)
    return record, Operation(Kind.STREAM_WAITS, 0, stream=stream, event=1)


def test_a_product_with_short_sums_reaches_less_of_the_peak():
    assert alone(replace(KERNEL, depth=64)).expected > 2 * alone(KERNEL).expected
    assert 0.6 < 10**13 / alone(KERNEL).expected / GPU.rates.flops["bf16"] < 0.85


def test_the_host_runs_ahead_of_the_card_unless_it_is_the_slower():
    assert step(*[KERNEL] * 4, per_call=0.01).seconds - 0.01 == alone(*[KERNEL] * 4)
    slow = step(*[KERNEL] * 4, per_call=2)
    assert (slow.seconds - 8, slow.bound) == (alone(KERNEL), Bound.HOST)


@pytest.mark.parametrize("other", [UPLOAD, REDUCE])
def test_another_stream_overlaps_kernels_unless_they_wait_for_each_other(other):
    assert step(KERNEL, other, KERNEL).seconds == alone(KERNEL, KERNEL)
    assert step(KERNEL, other, *waits(0, SIDE), KERNEL).seconds == alone(KERNEL, KERNEL)
    chained = KERNEL, *waits(SIDE, 0), other, *waits(0, SIDE), KERNEL
    assert step(*chained).seconds == alone(KERNEL, other, KERNEL)


def test_the_host_waits_for_gradients_before_it_works_on_them():
    download, update = Operation(Kind.DOWNLOAD, 10**9), Operation(Kind.HOST, 10**9)
    assert step(KERNEL, download, update).seconds == alone(KERNEL, download, update)


@pytest.mark.parametrize(
    ("operation", "bound"),
    [
        (KERNEL, Bound.COMPUTE),
        (Operation(Kind.MEMORY, 10**9), Bound.MEMORY),
        (UPLOAD, Bound.BUS),
        (REDUCE, Bound.NETWORK),
    ],
)
def test_it_says_what_bounds_the_step(operation, bound):
    assert step(Operation(Kind.MEMORY, 10), operation).bound is bound


def test_a_group_across_nodes_has_the_link_that_is_set(monkeypatch):
    across = replace(REDUCE, group=Group(16, 8))
    usual, within = alone(across).expected, alone(REDUCE).expected
    monkeypatch.setenv(NODE_LINK_VARIABLE, "100")
    assert alone(across).expected == pytest.approx(16 * usual, rel=0.01)
    assert alone(REDUCE) == within < usual
    monkeypatch.setenv(NODE_LINK_VARIABLE, "fast")
    with pytest.raises(ValueError, match="number of Gbit/s"):
        alone(across)


def test_a_stage_of_a_pipeline_is_idle_for_a_micro_batch_of_each_other_stage():
    send = Operation(Kind.COLLECTIVE, 0, stream=SIDE, name="send", group=Group(4, 4, neighbours=1))
    receive = replace(send, name="receive")
    stage = step(*[receive, KERNEL, send] * 6)
    assert stage.seconds == pytest.approx((6 + 3) * alone(KERNEL).expected, rel=0.01)


def test_a_card_without_a_table_borrows_from_a_relative():
    found = {key: borrowed_from(find_gpu(key)) for key in ("h100", "rtx4090", "rtx5090")}
    assert found == {"h100": None, "rtx4090": "l40s", "rtx5090": "l40s"}
