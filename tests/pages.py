"""Reads the blocks of the README and the docs."""

import re

from tests.conftest import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each one's language and text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def lines_not_printed(shown, output):
    """Of what a page shows of an output: the lines that it lacks. A page may leave columns out."""
    printed = [" ".join(line.split()) for line in output.splitlines()]

    def is_printed(line):
        cells = ".* ".join(map(re.escape, re.split(r" {2,}", line.strip())))
        return any(re.search(rf"(^| ){cells}( |$)", each) for each in printed)

    return [line for line in shown.splitlines() if line.strip("-. ") and not is_printed(line)]
