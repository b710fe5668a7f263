import pytest

import memkit
from memkit import Case
from memkit.records.case import DTYPES
from tests.conftest import ok, reference

PEAKS = reference("peaks.json")


def measured(cases, steps=2):
    """The results of the cases whose optimizer is installed."""
    results = memkit.sweep(cases, gpu="a100-80gb", warmup=0, steps=steps, attribute=False)
    return [ok(r) for r in results if "pip install" not in (r.message or "")]


@pytest.mark.slow
def test_library_optimizers_match_the_reference_peaks(null):
    expected = PEAKS["transformer-500m"]["library_optimizers"]
    cases = [Case(optimizer=key, dtype=dtype) for key in expected for dtype in expected[key]]
    for result in measured(cases):
        reference = expected[result.case.optimizer][result.case.dtype]
        assert result.peak_allocated == pytest.approx(reference, rel=0.001), result.case


@pytest.mark.slow
def test_prodigy_peaks_no_lower_than_in_its_first_three_steps(null):
    pytest.importorskip("prodigyopt")
    expected = PEAKS["transformer-500m"]["prodigy_first_three_steps"]
    (result,) = measured([Case(optimizer="prodigy", dtype="bf16")], steps=13)
    assert 1 <= result.peak_allocated / expected["bf16"] < 1.001


def test_adamw_left_to_its_defaults_takes_cudas_foreach_path(null):
    keys = ["torch.optim:AdamW", "adamw-foreach", "adamw"]
    model = "transformer-500m:layers=8"
    default, foreach, single = (
        r.peak_allocated for r in measured([Case(model, key) for key in keys])
    )
    weights = 4 * 8 * 12 * 1024**2
    assert default == foreach
    assert 0.85 * weights < foreach - single < weights


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_checkpointing_lowers_an_activation_bound_peak_in_every_dtype(null, dtype):
    axes = {"model": "transformer-500m:layers=12", "dtype": dtype, "batch": 8, "seq": 2048}
    plain, checkpointed = measured([Case(**axes), Case(**axes, checkpointing=True)])
    assert checkpointed.peak_allocated < plain.peak_allocated / 2


def test_a_scaled_step_reaches_the_optimizer(null):
    scaled, plain = measured([Case("transformer-small", dtype=d) for d in ("amp-fp16", "amp-bf16")])
    assert scaled.phase_peaks.optimizer == pytest.approx(plain.phase_peaks.optimizer, rel=0.001)


def test_a_custom_optimizer_that_cannot_be_imported_is_an_error():
    result = memkit.measure(Case("transformer-small", "torch.optim:Nope"), backend="cpu")
    assert result.status == "error" and "Nope" in result.message


# Three steps reach the peak of all but the optimizers that vote, which first do at their eighth.
@pytest.mark.parametrize(
    ("key", "steps", "most"),
    [
        ("adafactor", 2, 1),
        ("automagic", 2, 0.97),
        ("automagic2", 2, 1),
        ("automagic3", 8, 0.97),
        ("automagic-experiment-fused", 8, 1),
    ],
)
@pytest.mark.slow
def test_our_optimizers_peak_no_higher_than_the_originals(null, key, steps, most):
    original = PEAKS["transformer-500m"]["ai_toolkit_optimizers"]
    case = Case(optimizer=key, dtype="bf16")
    result = ok(memkit.measure(case, gpu="a100-80gb", warmup=0, steps=steps, attribute=False))
    assert result.peak_allocated <= most * original[key]["bf16"]


def lora_on_a_large_base(rows):
    cases = [Case("transformer-1.2b", "adamw-foreach", "bf16", lora_rank=32, **r) for r in rows]
    return map(ok, memkit.sweep(cases, gpu="a100-80gb", warmup=1, steps=1, attribute=False))


@pytest.mark.slow
def test_offload_rows_are_no_higher_than_the_reference(null):
    pytest.importorskip("torchao")
    rows = PEAKS["transformer-1.2b"]["cases"]
    axes = [{axis: row[axis] for axis in ("weights", "offload", "checkpointing")} for row in rows]
    for row, result in zip(rows, lora_on_a_large_base(axes), strict=True):
        assert result.steady_peak_allocated <= 1.01 * row["steady_peak_allocated"], row
        assert result.peak_pinned == pytest.approx(row["peak_pinned"], abs=4096), row


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_float8_is_below_dense(null, checkpointing):
    pytest.importorskip("torchao")
    rows = [{"weights": w, "checkpointing": checkpointing} for w in ("float8", "dense")]
    float8, dense = lora_on_a_large_base(rows)
    assert dense.peak_allocated - float8.peak_allocated > 10**9


def test_an_offloaded_model_runs_on_a_card_that_is_smaller_than_it(null):
    case = Case("transformer-1.2b", dtype="bf16", lora_rank=4, offload=1, seq=64)
    assert ok(memkit.measure(case, gpu="t4:1GiB", warmup=0, steps=1)).peak_pinned > 2 * 2**30


def test_counter_layers_peak_below_dense_layers_with_adamw(null):
    cases = [Case("gpt-tiny", weights=w) for w in ("dense", "counter-rms", "counter-packed")]
    dense, rms, packed = map(ok, memkit.sweep(cases, backend="null", warmup=1, steps=1))
    assert packed.peak_allocated < rms.peak_allocated < dense.peak_allocated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "hint"),
    [
        ({"optimizer": "automagic2", "dtype": "amp-fp16"}, "GradScaler"),
        ({"weights": "nf4"}, "set lora_rank"),
        ({"weights": "counter", "checkpointing": True}, "twice"),
        ({"optimizer": "ao-adamwfp8"}, "compute capability 8.9"),
        ({"optimizer": "adamconvrot8-fused", "world_size": 2}, "averaged"),
        ({"world_size": 3, "parallelism": "tp"}, "over 3 ranks"),
    ],
)
def test_a_combination_that_cannot_work_gives_its_reason_and_no_figure(null, axes, hint):
    result = memkit.measure(Case("transformer-small", **axes), gpu="a100-80gb")
    assert (result.status, result.peak_allocated) == ("unsupported", None)
    assert hint in result.message


def test_ddp_adds_a_copy_of_the_gradients_and_sharding_divides_the_state(null):
    axes = [{}, *({"world_size": 4, "parallelism": p} for p in ("ddp", "fsdp2", "tp"))]
    cases = [Case("transformer-500m:layers=4", "adamw-foreach", **more) for more in axes]
    alone, ddp, fsdp, split = map(ok, memkit.sweep(cases, backend="null", warmup=1, steps=2))
    assert ddp.breakdown["gradients"] == 2 * alone.breakdown["gradients"]
    for result in (fsdp, split):
        quarter = alone.breakdown["optimizer_state"] / 4
        assert result.breakdown["optimizer_state"] == pytest.approx(quarter, rel=0.002)
        assert result.has_caveat("distributed")
