"""Writes caveats.md, and records the suite's peaks if `make bench` has left any: `make docs`."""

import ast
import inspect
import itertools
import json
from pathlib import Path

from memkit.records.caveats import CaveatKind, Effect

ROOT = Path(__file__).absolute().parent.parent
CAVEATS, SUITE = ROOT / "docs" / "caveats.md", ROOT / "tests" / "data" / "suite-peaks.json"
FIGURES = ("peak_allocated", "steady_peak_allocated", "peak_pinned", "peak_managed")
INTRODUCTION = """\
<!-- `make docs` writes this page from memkit/records/caveats.py. -->
# Caveats

Whatever may make a figure differ from a GPU's is in the result's `caveats`, with your source line
where there is one. A report groups them, in the order of this page.
"""
HEADINGS = {
    Effect.DOES_NOT_FIT: "The verdict is `does-not-fit`",
    Effect.UNCERTAIN: "The verdict is `uncertain`",
    Effect.UNCERTAIN_ELSEWHERE: "The verdict is `uncertain`, although what ran has fitted",
    Effect.FITS_SO_FAR: "The verdict is `fits-so-far` at best",
    Effect.MAY_CHANGE_A_FIGURE: "A figure may differ",
    Effect.SELDOM_MATTERS: "A figure seldom differs",
    Effect.NONE: "No figure of memory differs",
}


def explanations() -> dict[str, str]:
    """The text beneath each member. Python keeps none, so it is read from the source."""
    (enum,) = ast.parse(inspect.getsource(CaveatKind)).body
    pairs = itertools.pairwise(enum.body)
    return {a.targets[0].id: b.value.value for a, b in pairs if isinstance(a, ast.Assign)}


def caveats_page() -> str:
    lines, texts = [INTRODUCTION], explanations()
    for effect in Effect:
        if kinds := [kind for kind in CaveatKind if kind.effect is effect]:
            lines += [
                f"## {HEADINGS[effect]}\n",
                "| Kind | What happened | What to do |",
                "|---|---|---|",
            ]
            for kind in kinds:
                happened, _, remedy = texts[kind.name].rpartition(". ")
                lines.append(f"| `{kind}` | {happened} | {remedy.removesuffix('.')} |")
            lines.append("")
    partial = ", ".join(f"`{kind}`" for kind in CaveatKind if kind.left_out)
    rule = f"[The gate](gating.md#what-fails) refuses two runs if only one had any of {partial}."
    return "\n".join([*lines, "## In the gate\n", rule, ""])


def record_suite(file: Path) -> None:
    rows = {
        row["name"]: row["extra_info"]["memkit"]
        for row in json.loads(file.read_text())["benchmarks"]
    }
    lines = (
        f"{json.dumps(name)}: {[row[figure] or 0 for figure in FIGURES]}"
        for name, row in rows.items()
        if row["environment"]["gpu"]
    )
    SUITE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    CAVEATS.write_text(caveats_page(), "utf-8")
    if (results := ROOT / "benchmark.json").exists():
        record_suite(results)
