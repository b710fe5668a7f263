import pkgutil
from dataclasses import replace
from inspect import signature

import pytest

from accuracy.step_times import fitting
from accuracy.step_times.__main__ import PUBLISHED, rebuild
from accuracy.step_times.fitting import Sample
from memkit.backends.extensions import find_cxx
from memkit.catalog.gpus import find_gpu
from memkit.records.work import Kind, Operation, StepTrace
from memkit.timing.durations import FITTED
from tests.conftest import ROOT

TRUTH = replace(FITTED, tensor_cores=0.5, memory=0.9)
KERNELS = Operation(Kind.MATMUL, 0, 10**14, "bf16", depth=4096), Operation(Kind.MEMORY, 10**12)


def samples_of(source, slower=1.0):
    for number, kernel in enumerate(KERNELS):
        trace = StepTrace(((kernel,),), (0,))
        sample = Sample(f"{source}{number}", source, 0, None, find_gpu("h100"), trace)
        yield replace(sample, seconds=slower * fitting.estimate(sample, TRUTH))


def test_a_fit_finds_the_efficiencies_that_made_the_times():
    fitted = fitting.fit([*samples_of("a"), *samples_of("b")])
    assert (fitted.tensor_cores, fitted.memory) == pytest.approx((0.5, 0.9), rel=0.02)


def test_a_source_that_is_left_out_has_no_say_in_its_own_estimates():
    alike, odd = (
        fitting.blind_estimates([*samples_of("a"), *samples_of("b", slower)]) for slower in (1, 3)
    )
    assert (odd["b0"], odd["b1"]) == (alike["b0"], alike["b1"])
    assert odd["a0"] == pytest.approx(3 * alike["a0"], rel=0.05)


def test_every_time_has_a_workload_and_its_source_a_row_in_the_docs():
    page = (ROOT / "docs" / "accuracy.md").read_text("utf-8")
    names = {row["name"] for row in PUBLISHED["times"]}
    for row in PUBLISHED["times"]:
        build = pkgutil.resolve_name(f"accuracy.step_times.{row['workload']}")
        signature(build).bind("cuda", **row["arguments"])
        assert row["baseline"] in {*names, None}
        assert f"| [{row['source']}]({PUBLISHED['sources'][row['source']]}) |" in page


@pytest.mark.skipif(find_cxx() is None, reason="needs a C++ compiler")
def test_recomputing_a_layer_costs_about_what_was_published(null):
    rows = [row for row in PUBLISHED["times"] if row["name"].startswith("liger-swiglu-4090")]
    samples = rebuild(rows, None)
    estimates = {sample.name: fitting.estimate(sample, FITTED) for sample in samples}
    ((published, estimated),) = fitting.pair_ratios(samples, estimates).values()
    assert estimated == pytest.approx(published, rel=0.1)
