import json
import shutil
from dataclasses import replace

import pytest

from memkit.cli import main
from memkit.records.attribution import AtOom, Finding
from tests.samples import GIB, MIB, attributed, result, traded, write_results

MARKUP = "t.py::a[</script><img src=x onerror=\"document.title='broken'\">]"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.mark.slow
def test_the_page_sorts_filters_and_keeps_markup_as_text_with_no_network(browser, tmp_path):
    new = {
        MARKUP: attributed(2 * GIB, [(4, MARKUP, GIB)], MARKUP),
        "t.py::failed": result(status="oom", message=MARKUP),
        "t.py::small": attributed(900 * MIB),
    }
    old = write_results(tmp_path / "old.json", dict.fromkeys(new, attributed(900 * MIB)))
    page_file = tmp_path / "report.html"
    assert (
        main(
            [
                "report",
                write_results(tmp_path / "new.json", new),
                "-o",
                str(page_file),
                "--baseline",
                old,
            ]
        )
        == 0
    )

    page, events = browser.new_page(offline=True), []
    for event in ("request", "pageerror", "console"):
        page.on(event, events.append)
    page.goto(page_file.as_uri())
    names = page.locator("#cases tbody tr:visible a")
    for expected in (["t.py::small", MARKUP], [MARKUP, "t.py::small"]):
        page.get_by_role("button", name="peak allocated").click()
        assert names.all_inner_texts() == [*expected, "t.py::failed"]
    page.get_by_label("Filter").fill("IMG regressed")
    assert names.all_inner_texts() == page.locator("h2:visible").all_inner_texts() == [MARKUP]
    assert page.locator("svg:visible polygon").count() == 2
    assert "net.py:4" in page.locator("section:visible").inner_text()
    assert "2 regressed, 1 same" in page.inner_text("#comparison")
    assert (page.locator("img").count(), page.title(), len(events)) == (0, "memkit: new.json", 1)


@pytest.mark.slow
def test_regressions_come_first_and_ooms_findings_and_paged_memory_show(browser, tmp_path):
    oom = result(
        status="oom",
        needed_allocated=20 * GIB,
        smallest_gpu="l4",
        at_oom=AtOom(requested=GIB, source="net.py:9", code="y = head(x)"),
        attribution=attributed(20 * GIB).attribution,
        findings=(Finding("logits", 3 * GIB, "net.py:9", MARKUP),),
    )
    paged = replace(attributed(), peak_managed=64 * MIB)
    new = {"same": paged, "oom": oom, "worse": attributed(2 * GIB), "worst": attributed(3 * GIB)}
    old = new | dict.fromkeys(["skipped", "worse", "worst"], attributed())
    file, page_file = tmp_path / "new.json", tmp_path / "report.html"
    write_results(file, new)
    skipped = {"memkit_unmeasured": {"skipped": "its test was skipped: slow"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | skipped))
    baseline = write_results(tmp_path / "old.json", old)
    assert main(["report", str(file), "-o", str(page_file), "--baseline", baseline]) == 0

    page = browser.new_page(offline=True)
    page.goto(page_file.as_uri())
    header, *rows = (
        [" ".join(text.split()) for text in row.locator("th, td").all_inner_texts()]
        for row in page.locator("#cases tr").all()
    )
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    order = ["worst", "worse", "skipped", "oom", "same"]
    assert list(table) == page.locator("h2").all_inner_texts() == order
    assert (table["same"]["paged"], table["skipped"]["verdict"]) == ("64.00 MiB", "unchecked")
    assert table["oom"]["peak allocated"] == "OOM needs 20.00 GiB"
    assert page.locator(".finding").all_inner_texts() == [f"3.00 GiB at net.py:9: {MARKUP}"]
    section = page.locator("#case-4")
    assert section.locator("polygon").count() == 2 and "y = head(x)" in section.inner_text()


@pytest.mark.slow
def test_a_matrix_opens_with_a_picture_and_has_its_axes_as_columns(browser, tmp_path):
    file, page_file = (
        write_results(tmp_path / "m.json", traded(f"hf:{MARKUP}")),
        tmp_path / "m.html",
    )
    assert main(["report", file, "-o", str(page_file)]) == 0
    page = browser.new_page(offline=True)
    page.goto(page_file.as_uri())
    picture = page.locator("svg.tradeoff")
    assert picture.bounding_box()["y"] < page.locator("#cases").bounding_box()["y"]
    assert MARKUP in picture.text_content() and page.locator("img").count() == 0
    filled = picture.locator('circle[fill-opacity="1"]').all_text_contents()
    assert filled == ["bf16: 4.00 GiB, ~210 ms", "fp32, offload1: 1.00 GiB, ~4.1 s"]

    def column(axis):
        return page.locator(f'td[data-axis="{axis}"]:visible').all_inner_texts()

    page.get_by_role("button", name="dtype").click()
    assert column("dtype") == ["bf16", "bf16", "fp32", "fp32"]
    page.locator('select[data-axis="dtype"]').select_option("fp32")
    assert column("offload") == ["0", "1"]
    assert picture.locator("a.filtered-out").count() == 2


def test_the_page_never_replaces_its_own_input(tmp_path, capsys):
    file = write_results(tmp_path / "new.json", {"a": attributed()})
    assert main(["report", file, "-o", file]) == 2 and "would be lost" in capsys.readouterr().err
