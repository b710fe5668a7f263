"""Runs the examples of the docs.

A `python` block is executed, and a `bash` block's commands are run, in the page's order. A block
that starts with a comment with a file name is written to that file. A `text` block after a `bash`
block shows a part of its output. test_readme.py runs the README's `sh` blocks; others are too slow.
"""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from docs import generate
from tests.conftest import ROOT
from tests.pages import PAGES, blocks, lines_not_printed

RUNNABLE = [page for page in PAGES if {"python", "bash"} & dict(blocks(page)).keys()]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_shows(null, python, page, tmp_path, monkeypatch):
    for package in ("matplotlib", "pandas", "torchao"):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    names, printed = {"__name__": "__main__"}, None
    for language, text in blocks(page):
        earlier, printed = printed, None
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", text):
            (tmp_path / file[1]).write_text(text if language == "python" else text[file.end() :])
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "bash":
            printed = ""
            for command in text.splitlines():
                done = python("-m", *shlex.split(command, comments=True), check=False)
                printed += done.stdout + done.stderr
                assert bool(done.returncode) == command.endswith("# fails"), printed
        elif language == "text" and earlier is not None:
            assert lines_not_printed(text, earlier) == [], earlier


def test_a_figure_that_is_not_printed_is_found():
    assert lines_not_printed("peak  1.00 GiB\n---\nrest 2 B", "peak 11.00 GiB\nrest  2 B") == [
        "peak  1.00 GiB"
    ]


@pytest.mark.parametrize("name", ["optimizers.md", "techniques.md", "suite.md"])
def test_a_table_from_the_suite_has_the_suites_figures(name):
    """`make docs` records them. In brackets are other projects' figures."""
    suite = json.loads(generate.SUITE.read_text())
    text = (ROOT / "docs" / name).read_text("utf-8")
    table = re.search(r"from `make bench` on\s+the\s+null.*?\n(\|.*?)(\n\n|\Z)", text, re.S)[1]
    checked = 0
    for row in table.splitlines()[2:]:
        label = row.split("|")[1].strip(" `")
        tests = [test for test in suite if label in test] or suite
        figures = {f"{size / 2**30:.2f}" for test in tests for size in suite[test]}
        shown = re.findall(r"(?<![(\d])\d+\.\d\d\b", row)
        assert figures.issuperset(shown), row
        checked += len(shown)
    assert checked >= 10


def test_the_page_of_caveats_is_that_of_the_enum():
    assert generate.CAVEATS.read_text("utf-8") == generate.caveats_page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflow_passes_actionlint():
    done = subprocess.run(
        ["actionlint", ROOT / "examples" / "vram.yml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
