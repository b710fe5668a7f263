import json
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from memkit.cli import main
from memkit.common import reading
from memkit.gate.baseline import entries_of, read_baseline, read_contents, update_baseline
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.results_file import parse_results
from memkit.records.work import Work
from tests.samples import GIB, MIB, attributed, result, write_results

DATA = Path(__file__).parent.parent / "data"


@pytest.fixture
def compare(tmp_path, capsys):
    """The exit status and the output, for a baseline and a result file."""

    def call(old, new, *options):
        old, new = (side if isinstance(side, dict) else {"t.py::a": side} for side in (old, new))
        (tmp_path / "old.json").unlink(missing_ok=True)
        update_baseline(tmp_path / "old.json", entries_of(old))
        files = str(tmp_path / "old.json"), write_results(tmp_path / "new.json", new)
        return main(["compare", *files, *options]), "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("old", "growth", "tolerance", "status"),
    [
        (1000 * MIB, 10 * MIB, None, 0),
        (1000 * MIB, 10 * MIB + 1, None, 1),
        (10 * MIB, 2 * MIB, None, 0),
        (10 * MIB, 2 * MIB + 1, None, 1),
        (10 * MIB, MIB, "1%", 1),
        (GIB, 10**9, "1GB", 0),
        (GIB, 10**9 + 1, "0.5 %, 1 GB", 1),
        (GIB, 1, "0", 1),
        (GIB, -MIB, "0", 0),
    ],
)
def test_growth_fails_just_past_the_tolerance(compare, old, growth, tolerance, status):
    options = ["--tolerance", tolerance] if tolerance else []
    assert compare(attributed(old), attributed(old + growth), *options)[0] == status


@pytest.mark.parametrize("text", ["1", "0.01", "-1%", "1,5%", "1%,2%", "2Gb", "nan%", ""])
def test_an_ambiguous_tolerance_is_refused(compare, text):
    status, output = compare(attributed(), attributed(), f"--tolerance={text}")
    assert status == 2 and len(output.splitlines()) == 1


def test_the_steady_peak_is_always_gated_and_others_on_request(compare):
    old = attributed()
    assert compare(replace(old, steady_peak_allocated=GIB // 2), old)[0] == 1
    for new, name in [
        (replace(old, peak_reserved=2 * GIB), "reserved"),
        (replace(old, phase_peaks=replace(old.phase_peaks, setup=GIB)), "phases"),
    ]:
        assert (compare(old, new)[0], compare(old, new, "--gate", name)[0]) == (0, 1)
    assert (
        compare(replace(old, peak_rss=GIB), replace(old, peak_rss=2 * GIB), "--gate=host")[0] == 1
    )


def working(flops=10**6, transfers=0, seconds=1.0):
    counts = {"device_bytes": GIB, "transfer_bytes": transfers, "kernel_launches": 9}
    work = Work(flops={"bf16": flops - 10, "fp32": 10}, **counts)
    return replace(attributed(), work=work, estimated_step_seconds=seconds)


def test_flops_and_transfers_are_gated_on_request(compare):
    costlier = working(flops=1_010_001, transfers=GIB)
    assert compare(working(), costlier)[0] == 0
    assert compare(working(), working(flops=1_010_000), "--gate=flops")[0] == 0
    status, output = compare(working(), costlier, "--gate=flops")
    assert status == 1 and "flops grew from 1.00 MFLOPs to 1.01 MFLOPs" in output
    status, output = compare(working(), costlier, "--gate=transfers")
    assert status == 1 and "transfer_bytes grew from 0 B to 1.00 GiB" in output


def test_the_estimate_is_never_gated(compare):
    assert compare(working(), working(seconds=9.0), "--gate=flops,transfers")[0] == 0
    status, output = compare(working(), working(), "--gate=estimated_step_seconds")
    assert status == 2 and "only a rough estimate; gate 'flops,transfers'" in output


def test_work_that_was_not_counted_does_not_pass_when_it_is_asked_for(compare):
    assert compare(attributed(), working())[0] == 0
    status, output = compare(attributed(), working(), "--gate=flops")
    assert status == 2 and "the baseline has no count of flops" in output
    status, output = compare(attributed(), attributed(), "--gate=transfers")
    assert status == 2 and "the result has no count of transfer_bytes" in output


@pytest.mark.parametrize("status", ["oom", "error", "timeout", "crashed", "unsupported"])
def test_no_longer_being_ok_is_a_regression(compare, status):
    code, output = compare(attributed(), result(status=status, message="why"))
    assert code == 1 and f"went from ok to {status}: why" in output


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"backend": "cuda"}, "backend was null and is cuda"),
        ({"gpu": "l4"}, "gpu was t4 and is l4"),
        ({"steps": 2}, "steps was 10 and is 2"),
        ({"allocator_settings": {"PYTORCH_ALLOC_CONF": "x"}}, "PYTORCH_ALLOC_CONF was not set"),
    ],
)
def test_unlike_runs_are_refused_by_name(compare, change, named):
    status, output = compare(attributed(), attributed(**change))
    assert status == 2 and named in output


def test_versions_improvements_and_stale_entries_are_shown(compare):
    status, output = compare(
        {"a": attributed(), "gone": attributed()}, {"a": attributed(MIB, torch="2")}
    )
    assert status == 0
    assert all(text in output for text in ("torch was 1 and is 2", "1 improved", "only: gone"))


def test_nothing_passes_for_want_of_an_entry(compare):
    status, output = compare({"a": attributed()}, {"a": attributed(), "b": attributed()})
    assert status == 1 and "--memkit-update" in output
    assert compare({"a": attributed()}, {"b": attributed()})[0] == 2


def test_moved_and_edited_lines_are_set_against_what_they_were(compare):
    old = attributed(GIB, [(5, "h = body(x)", 600 * MIB), (6, "y = head(h)", 400 * MIB)])
    new = attributed(
        GIB + 100 * MIB, [(6, "h = body(x)", 600 * MIB), (9, "y = head(h).float()", 500 * MIB)]
    )
    rows = [
        line.split(None, 3)
        for line in compare(old, new)[1].splitlines()
        if line.startswith("  line")
    ]
    assert rows == [["line", "+100.00", "MiB", "net.py:9  y = head(h).float()"]]


def test_markdown_keeps_names_as_text_and_reaches_the_job_summary(compare, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    name = "t[<img src=x>|**b**|`c`|[d](e)|@f\n# g]"
    old, new = ({name: attributed(size, module=name)} for size in (GIB, 2 * GIB))
    status, output = compare(old, new, "--format=markdown")
    assert status == 1 and output.strip() == (tmp_path / "summary.md").read_text().strip()
    html = MarkdownIt("commonmark").enable("table").render(output)
    assert html.count("<code>t[&lt;img src=x&gt;|**b**|`c`|[d](e)|@f\\n# g]</code>") == 3


def test_an_update_keeps_other_tests_and_devices_and_is_stable(tmp_path):
    path = tmp_path / "baseline.json"
    update_baseline(path, entries_of({"b": attributed(), "a": attributed(lines=[(1, "x", GIB)])}))
    before = path.read_bytes()
    update_baseline(path, entries_of({"a": attributed(lines=[(70, "x", GIB)])}))
    assert path.read_bytes() == before and before.index(b'"a"') < before.index(b'"b"')
    update_baseline(path, entries_of({"a": attributed(gpu="l4")}))
    assert {name: list(e) for name, e in read_baseline(path).items()} == {
        "a": ["null l4", "null t4"],
        "b": ["null t4"],
    }


def test_a_write_that_fails_leaves_the_old_baseline(tmp_path, monkeypatch):
    path = tmp_path / "baseline.json"
    update_baseline(path, entries_of({"a": attributed()}))
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", lambda file: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        update_baseline(path, entries_of({"b": attributed()}))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


SAMPLES = [f"{name}-schema-1.json" for name in ("baseline", "benchmark", "measurement", "script")]
SAMPLES += ["baseline-59e58fd.json", "script-59e58fd.json"]


def test_a_result_that_has_its_input_as_text_only_is_given_its_shape_and_a_verdict():
    file = DATA / "script-59e58fd.json"
    (result,) = parse_results(reading.read_json(file), file).values()
    assert [str(each) for each in result.observed.largest_input] == ["float32[8, 1024]"]
    assert result.verdict == "fits-so-far"


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_each_format_reads_the_same_however_it_was_saved(tmp_path, sample, encoding):
    data = json.loads(
        (DATA / sample).read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1])
    )
    (tmp_path / "saved.json").write_text(json.dumps(data, indent=4), encoding, newline="\r\n")
    assert (
        read_contents(tmp_path / "saved.json").entries == read_contents(DATA / sample).entries != {}
    )


DAMAGE = {
    "cut off": lambda text: text[: len(text) // 2],
    "merge-conflict": lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1),
    "upgrade memkit": lambda text: text.replace('"schema": 1', '"schema": 2'),
    "Expected `int": lambda text: text.replace(
        '"peak_allocated": ', '"peak_allocated": "1", "x": '
    ),
    "NaN": lambda text: text.replace('"peak_allocated": ', '"peak_allocated": NaN, "x": '),
    "possible size": lambda text: text.replace('"peak_allocated": ', '"peak_allocated": -'),
    "no peak_allocated": lambda text: text.replace('"peak_allocated"', '"x"'),
    "twice": lambda text: text.replace('"schema": 1', '"schema": 1, "schema": 1'),
    "empty": lambda text: "",
    "too deeply": lambda text: "[" * 100_000,
    "not a result": lambda text: "[]",
}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("hint", DAMAGE)
def test_a_damaged_file_gets_one_line_and_status_2(tmp_path, capsys, sample, hint):
    (tmp_path / "bad.json").write_text(DAMAGE[hint]((DATA / sample).read_text()))
    assert main(["compare", str(tmp_path / "bad.json"), str(DATA / sample)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert hint in line.partition("bad.json: ")[2]


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(reading.LARGEST_FILE + 1)
    with pytest.raises(ValueError, match=r"limit of 512\.00 MiB"):
        read_contents(tmp_path / "huge.json")


def test_compare_report_and_predict_import_no_torch(python):
    old, new = (str(DATA / name) for name in SAMPLES[:2])
    sizes = ["hidden-size", "num-attention-heads", "num-layers", "vocab-size", "intermediate-size"]
    predict = ["predict", "--seq=4", *(f"--{name}=8" for name in sizes)]
    statuses = f"[*map(main, {[['compare', old, new], ['report', new], predict]})]"
    code = f"import sys; from memkit.cli import main; print({statuses}, 'torch' in sys.modules)"
    assert python("-c", code).stdout.splitlines()[-1] == "[0, 0, 0] False"


def test_a_repeated_key_is_found_at_the_end_of_a_large_file(tmp_path):
    keys = [*range(200_000), 199_999]
    (tmp_path / "a.json").write_text("{" + ",".join(f'"{key}":0' for key in keys) + "}")
    with pytest.raises(ValueError, match="'199999' stands twice"):
        read_contents(tmp_path / "a.json")


def with_workspace(peak):
    return replace(attributed(peak, cudnn="9.24.0"), largest_workspace=256 * MIB)


def test_an_old_lower_bound_fails_with_its_cause_and_the_way_to_renew_it(compare):
    old = replace(attributed(), caveats=(Caveat(CaveatKind.WORKSPACE, "a lower bound"),))
    for options in ([], ["--format=markdown"]):
        code, output = compare(old, with_workspace(GIB + 64 * MIB), *options)
        assert code == 1 and ">=1.00 GiB" in output and "--memkit-update" in output
        assert "counted no library workspaces; this run has one of 256.00 MiB" in " ".join(
            output.split()
        )


def test_any_other_baseline_is_not_said_to_lack_workspaces(compare):
    bound = replace(with_workspace(GIB), caveats=(Caveat(CaveatKind.WORKSPACE, "of batch norm"),))
    for old in (attributed(), bound):
        code, output = compare(old, with_workspace(GIB + 64 * MIB))
        assert code == 1 and "earlier memkit" not in " ".join(output.split())


def test_another_cudnn_is_shown(compare):
    _, output = compare(attributed(cudnn="9.10.2"), attributed(cudnn="9.24.0"))
    assert "cudnn was 9.10.2 and is 9.24.0" in output


def test_an_engine_fallback_is_compared_but_its_lower_peak_is_no_improvement(compare):
    def smaller(kind):
        return replace(attributed(GIB // 2), caveats=(Caveat(CaveatKind(kind), "it went on"),))

    code, output = compare(attributed(), smaller("engine-fallback"))
    assert code == 0 and "1 same" in output and "workspace no longer fits" in output
    assert compare(attributed(), smaller("oom-caught"))[0] == 2
