"""What the peak alone does not show."""

import json
from dataclasses import replace

import pytest

from memkit import Case
from memkit.gate.baseline import (
    Contents,
    entries_of,
    entry_of,
    is_within,
    lowered,
    read_contents,
    update_baseline,
)
from memkit.gate.comparison import compare
from memkit.gate.policy import parse_policy
from memkit.records.attribution import AtOom, Line
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Observed, PhasePeaks, TensorShape
from memkit.report.comparison import verdict_row, verdict_text
from tests.samples import GIB, MIB, attributed, result

PLAIN = replace(attributed(), peak_managed=0)


@pytest.fixture
def judge(tmp_path):
    """The verdict against a baseline that has been through its file."""

    def call(old, new, edit=lambda entry: None):
        path = tmp_path / "vram.json"
        path.unlink(missing_ok=True)
        update_baseline(path, entries_of({"a": old}))
        data = json.loads(path.read_text())
        edit(data["entries"]["a"]["null t4"])
        path.write_text(json.dumps(data))
        now = Contents(entries_of({"a": new}))
        return compare(read_contents(path), now, parse_policy()).verdicts[0]

    return call


def leaking(size):
    leaks = (Line("net.py", 3, "step", "kept.append(y)", size),)
    return replace(PLAIN, attribution=replace(PLAIN.attribution, leaks=leaks))


def given(dtype, *sizes):
    return replace(PLAIN, observed=Observed(largest_input=(TensorShape(dtype, sizes),)))


def oom(need=None, requested=None):
    return result(status="oom", needed_allocated=need, at_oom=AtOom(requested=requested))


# By what the verdict says. The first baselines hold nothing of these.
WORSE = {
    "peak_managed grew": (PLAIN, replace(PLAIN, peak_managed=64 * MIB)),
    "workspace_allowance grew": (PLAIN, replace(PLAIN, workspace_allowance=64 * MIB)),
    "net.py:3, each step": (PLAIN, leaking(MIB // 16)),
    "leak_per_step grew from 1.00 MiB to 2.00 MiB": (leaking(MIB), leaking(2 * MIB)),
    "needed_allocated grew": (oom(30 * GIB), oom(31 * GIB)),
    "wanted_at_oom grew": (oom(requested=30 * GIB), oom(requested=31 * GIB)),
    "only one of the two has a needed_allocated": (oom(30 * GIB), oom()),
    "only one of the two has a leak_per_step": (PLAIN, replace(PLAIN, attribution=None)),
    "batch was 64 and is 16": [attributed(case=Case("gpt-tiny", batch=n)) for n in (64, 16)],
    "input was [8, 512] and is [8, 64]": (given("int64", 8, 512), given("int64", 8, 64)),
    "this run had a caught": (PLAIN, replace(PLAIN, caveats=(Caveat(CaveatKind.OOM_CAUGHT, ""),))),
    "had a caught out": (
        oom(30 * GIB),
        replace(PLAIN, caveats=(Caveat(CaveatKind.OOM_CAUGHT, ""),)),
    ),
    "left off the card": (PLAIN, replace(PLAIN, caveats=(Caveat(CaveatKind.SPILLED, ""),))),
}


@pytest.mark.parametrize("said", WORSE)
def test_it_fails_with_the_reason_though_the_peak_did_not_grow(judge, said):
    old, new = WORSE[said]
    verdict = judge(old, new)
    assert verdict.ruling in ("regressed", "refused") and said in verdict_text(verdict)
    assert judge(new, new).ruling == "same"


@pytest.mark.parametrize("said", WORSE)
def test_one_of_the_first_baselines_is_not_failed_for_what_it_lacks(judge, said):
    def as_first_written(entry):
        del entry["workload"]
        kept = ("peak_allocated", "steady_peak_allocated", "setup_peak", "forward_peak")
        entry["sizes"] = {k: size for k, size in entry.get("sizes", {}).items() if k in kept}
        entry.get("at_peak", {}).pop("library_lines", None)

    verdict = judge(*WORSE[said], edit=as_first_written)
    assert verdict.ruling in ("same", "improved") and verdict.is_old_entry


def test_doing_less_work_is_no_improvement_but_another_dtype_is_compared(judge):
    idle = replace(attributed(MIB), phase_peaks=PhasePeaks(MIB))
    assert "no longer has the forward phase" in judge(attributed(), idle).reason
    assert "no longer allocates anything" in judge(attributed(), attributed(0)).reason
    assert judge(given("float32", 8, 4), given("bfloat16", 8, 4)).ruling == "same"


def test_a_kept_improvement_raises_no_figure():
    better = replace(attributed(MIB), peak_reserved=9 * GIB, peak_managed=MIB)
    sizes = lowered(entry_of(PLAIN), entry_of(better)).sizes
    kept = [sizes[name] for name in ("peak_allocated", "peak_reserved", "peak_managed")]
    assert kept == [MIB, GIB + 2 * MIB, 0]


def through(file, code, size, **libraries):
    made = attributed(size, [(5, "y = activate(x)", size)], libraries=libraries)
    peak = replace(made.attribution.peak, library_lines=(Line(file, 2, "activate", code, size),))
    return replace(made, attribution=replace(made.attribution, peak=peak))


def test_growth_in_a_package_names_its_line_first_and_both_versions(judge):
    old = through("somelib/ops.py", "y = x.clone()", GIB, somelib="1.0")
    new = through("somelib/ops.py", "y = x.double()", 2 * GIB, somelib="2.0")
    assert [" ".join(line.split()) for line in verdict_text(judge(old, new)).splitlines()[-3:]] == [
        "line +1.00 GiB somelib/ops.py:2 y = x.double()",
        "line +1.00 GiB net.py:5 y = activate(x)",
        "note: somelib was 1.0 and is 2.0",
    ]


def test_a_scope_ends_where_a_part_of_the_id_does():
    scopes = ["a", "a/", "a/t.py", "a/t.py::test_it", "a/t.py::test_i", "a/t", "b"]
    assert [is_within("a/t.py::test_it[1]", s) for s in scopes] == [True] * 4 + [False] * 3


def at_lines(*lines, **fields):
    peak = sum(line.bytes for line in lines)
    alive = replace(PLAIN.attribution.peak, lines=lines, calls=(), library_lines=())
    sizes = {"peak_allocated": peak, "steady_peak_allocated": peak, **fields}
    return replace(PLAIN, attribution=replace(PLAIN.attribution, peak=alive), **sizes)


NORM = Line("net.py", 3, "norm", "return normalize(x, dim = -1) * 2", GIB)
NEW = Line("net.py", 9, "step", "y = y.sin()", GIB)


@pytest.mark.parametrize(
    "moved",
    [
        replace(NORM, file="norms.py", code="return normalize(x, dim=-1) * 2"),
        replace(NORM, function="scaled", code="return normalize(x, dim=-1)*2"),
        replace(NORM, file="norms.py", code="return normalize("),
    ],
)
def test_a_line_that_was_moved_or_reformatted_is_not_blamed(judge, moved):
    growth = judge(at_lines(NORM), at_lines(moved, NEW)).growth
    assert [each.code for each in growth if each.what == "line"] == [NEW.code]


def test_a_new_oom_has_the_old_peak_the_need_and_the_line_that_grew(judge):
    card = replace(PLAIN.environment, gpu_memory=2 * GIB + 300 * MIB, context_allowance=256 * MIB)
    failed = {"status": "oom", "peak_allocated": None, "steady_peak_allocated": None}
    old = replace(at_lines(NORM), environment=card)
    new = replace(at_lines(NORM, NEW, needed_allocated=2 * GIB, **failed), environment=card)
    verdict = judge(old, new)
    assert verdict_row(verdict)[3:5] == ["1.00 GiB", "2.00 GiB"]
    assert [each.code for each in verdict.growth if each.what == "line"] == [NEW.code]
    assert "context takes 256.00 MiB; the other 44.00 MiB were lost" in verdict.reason
