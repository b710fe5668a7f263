from memkit import Case
from memkit.records.caveats import Caveat, CaveatKind
from memkit.report.summary import render_matrix, render_summary
from tests.samples import GIB, result, traded


def lines(results):
    return [" ".join(line.split()) for line in render_summary(results).splitlines()]


def test_each_dtype_has_a_table_sorted_by_peak_with_failures_last():
    def case(optimizer, dtype="fp32"):
        return Case(optimizer=optimizer, dtype=dtype, batch=1, seq=128)

    shown = lines(
        {
            "a": result(case("prodigy"), "oom", message="out of memory"),
            "b": result(case("adamw"), peak_allocated=4 * GIB, peak_reserved=5 * GIB),
            "c": result(case("paged-adamw8bit"), peak_allocated=GIB, peak_managed=2 * GIB),
            "d": result(case("sgd", "bf16"), peak_allocated=GIB, step_seconds=(0.1, 0.2, 0.9)),
        }
    )
    assert shown[:2] + shown[3:7] == [
        "transformer-500m, fp32, 1x128 tokens (null backend, t4)",
        "case peak VRAM vs base reserved unified",
        "paged-adamw8bit 1.00 GiB 0.25x - 2.00 GiB",
        "adamw 4.00 GiB 1.00x 5.00 GiB -",
        "prodigy OOM - - -",
        "base: adamw",
    ]
    assert shown[8] == "transformer-500m, bf16, 1x128 tokens (null backend, t4)"
    assert (shown[9], shown[11]) == ("case peak VRAM step", "sgd 1.00 GiB 200.0 ms")
    assert "oom: a: out of memory" in shown


def test_a_table_has_one_baseline_and_each_test_a_row_with_its_own_name():
    def lora(dtype, peak, batch=1):
        return result(Case(dtype=dtype, lora_rank=8, batch=batch, seq=8), peak_allocated=peak * GIB)

    shown = lines(
        {"a": lora("fp32", 4), "b": lora("bf16", 2), "c": lora("bf16", 2), "d": lora("bf16", 8, 2)}
    )
    assert shown[3:7] == [
        "adamw, bf16 (b) 2.00 GiB 0.50x",
        "adamw, bf16 (c) 2.00 GiB 0.50x",
        "adamw, fp32 4.00 GiB 1.00x",
        "base: adamw, fp32",
    ]
    assert "2x8 tokens" in shown[8] and shown[11] == "adamw, bf16 8.00 GiB"


def test_names_stay_text_and_a_lower_bound_is_marked():
    name = "test[[bold]x[/bold]:smile:" + "y" * 200 + "]"
    caveats = (Caveat(CaveatKind.WORKSPACE, "a lower bound", "net.py:3"),)
    shown = lines({name: result(peak_allocated=GIB, caveats=caveats, workspace_allowance=GIB // 2)})
    assert shown[3] == f"{name} >=1.00 GiB (allow +512.00 MiB)"
    assert shown[-3:] == ["caveat: a lower bound", f"in {name}", "at net.py:3"]


def test_a_matrix_shows_costs_as_estimates_and_marks_what_nothing_beats_on_both():
    shown = [" ".join(line.split()) for line in render_matrix(list(traded().values())).splitlines()]
    assert shown[1] == "case peak VRAM vs base host bus est. step vs base"
    assert shown[3:8] == [
        "adamw, fp32 +offload1 * 1.00 GiB 0.12x 8.00 GiB 8.00 GiB ~4.1 s ~10.0x",
        "adamw, bf16 * 4.00 GiB 0.50x 0 B 0 B ~210 ms ~0.50x",
        "adamw, bf16 +ckpt 4.00 GiB 0.50x 0 B 0 B ~260 ms ~0.62x",
        "adamw, fp32 8.00 GiB 1.00x 0 B 0 B ~410 ms ~1.0x",
        "base: adamw, fp32",
    ]
    assert any(line.startswith("~: an estimate") for line in shown)


def test_a_real_time_stands_in_the_place_of_the_estimate_and_paged_state_is_not_free():
    def timed(optimizer, peak, seconds, **more):
        case = Case(optimizer=optimizer, batch=1, seq=8)
        return result(case, peak_allocated=peak * GIB, step_seconds=(seconds,), **more)

    shown = render_matrix(
        [
            timed("adamw", 4, 0.2, estimated_step_seconds=9.0),
            timed("adamw8bit", 2, 0.25),
            timed("paged-adamw8bit", 1, 0.3, peak_managed=GIB),
        ]
    )
    assert [line.split(",")[0] for line in shown.splitlines() if " * " in line] == [
        "adamw8bit",
        "adamw",
    ]
    assert "250.0 ms" in shown and "1.25x" in shown and "~" not in shown
