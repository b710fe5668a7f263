"""A comparison as text for a terminal, and as Markdown for a pull request."""

import os
import re
from collections.abc import Container, Sequence
from typing import get_args

from memkit.common.sizes import format_bytes
from memkit.common.words import printable
from memkit.gate.comparison import FAILING, Change, Comparison, Judgement, Ruling
from memkit.records.results_file import FLOPS
from memkit.records.work import format_flops
from memkit.report.terminal import listed, render_table, wrap

_ORDER = get_args(Ruling)
_OLD_ENTRIES = (
    "Some entries are from an earlier memkit, so their input size, paged memory, workspaces, leaks "
    "and need are not gated yet. --memkit-update records them."
)
_HEADER = ("verdict", "test", "figure", "old", "new", "change")
# GitHub takes 65,536 characters in a comment.
_MOST_ROWS, _MOST_DETAILED, _MOST_NAMES, _LONGEST_CODE = 60, 10, 10, 200


def signed(size: int) -> str:
    return f"+{format_bytes(size)}" if size > 0 else format_bytes(size)


def _amount(change: Change, count: int) -> str:
    return format_flops(count) if change.figure == FLOPS else format_bytes(count)


def change_text(change: Change) -> str:
    share = f" ({change.difference / change.old:+.1%})" if change.old and change.difference else ""
    return ("+" if change.difference > 0 else "") + _amount(change, change.difference) + share


def _grew(change: Change, name: str) -> str:
    old, new = _amount(change, change.old), _amount(change, change.new)
    return f"{name} grew from {old} to {new}: {change_text(change)}"


def headline(comparison: Comparison) -> str:
    counts = [f"{count} {ruling}" for ruling in _ORDER if (count := comparison.count(ruling))]
    if comparison.is_empty:
        counts.append("nothing was compared")
    return f"{', '.join(counts)} (tolerance {comparison.policy})"


def verdict_text(verdict: Judgement) -> str:
    """Why one test failed: old, new and difference, then what grew most."""
    lines = [verdict.reason] if verdict.reason else []
    lines += [
        f"{_grew(c, c.figure)}, or {c.difference:,} {'FLOPs' if c.figure == FLOPS else 'bytes'}; "
        f"{_amount(c, c.allowed)} is allowed"
        for c in verdict.changes
        if c.difference > c.allowed
    ]
    lines += [
        f"  {what:<7}{size:>12}  {name}  {code}".rstrip()
        for what, size, name, code in growth_rows(verdict)
    ]
    lines += [f"note: {note}" for note in _notes(verdict)]
    return wrap("\n".join(map(printable, lines)))


def _notes(verdict: Judgement) -> list[str]:
    """The versions of the packages whose lines grew come first."""
    blamed = [growth.versions for growth in verdict.growth if growth.versions]
    return list(dict.fromkeys(filter(None, [verdict.remark, *blamed, *verdict.versions])))


def growth_rows(verdict: Judgement) -> list[tuple[str, str, str, str]]:
    rows = [(g.what, signed(g.bytes), g.name, g.code) for g in verdict.growth]
    leaks = verdict.leaks[:3]
    return rows + [("leak", signed(x.bytes), f"{x.place}, each step", x.code) for x in leaks]


def ranked(comparison: Comparison) -> list[Judgement]:
    return sorted(comparison.verdicts, key=lambda verdict: _ORDER.index(verdict.ruling))


def old_text(verdict: Judgement) -> str:
    return verdict_row(verdict)[3]


def verdict_row(verdict: Judgement) -> list[str]:
    if not verdict.changes:
        return [verdict.ruling, verdict.name, "-", "-", "-", "-"]
    first = verdict.changes[0]
    sizes = [
        (">=" if is_lower_bound and "peak" in first.figure else "") + _amount(first, size)
        for size, is_lower_bound in zip((first.old, first.new), verdict.lower_bounds, strict=True)
    ]
    return [verdict.ruling, verdict.name, first.figure, *sizes, change_text(first)]


def version_changes(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(text for verdict in comparison.verdicts for text in verdict.versions))


def render_text(comparison: Comparison, explained: Container[str] = ()) -> str:
    """`explained` are the tests whose failure has been shown already.

    Results that did not change are listed only while they are few.
    """
    verdicts = ranked(comparison)
    shown = [
        v for i, v in enumerate(verdicts) if i < _MOST_ROWS or v.ruling not in ("same", "skipped")
    ]
    title = f"memkit gate: {headline(comparison)}"
    parts = [
        render_table(title, _HEADER, map(verdict_row, shown), left=(0, 1, 2)) if shown else title
    ]
    failed = [v for v in verdicts if v.ruling in FAILING and v.name not in explained]
    parts += [f"{printable(v.name)}\n{verdict_text(v)}" for v in failed]
    notes = [f"changed: {text}" for text in version_changes(comparison)]
    notes += [f"{v.name}: {v.reason}" for v in verdicts if v.ruling == "exempt"]
    notes += [f"{v.name}: {v.remark}" for v in verdicts if v.remark and v.ruling not in FAILING]
    if any(verdict.is_old_entry for verdict in verdicts):
        notes.append(_OLD_ENTRIES)
    if comparison.stale:
        notes.append(f"stale, in the baseline only: {listed(comparison.stale, _MOST_NAMES)}")
    if notes:
        parts.append(wrap("\n".join(map(printable, notes))))
    return "\n\n".join(parts)


def render_markdown(comparison: Comparison) -> str:
    verdicts = ranked(comparison)
    lines = [f"### memkit: {headline(comparison)}", ""]
    if verdicts:
        lines += [_row(_HEADER), "|---|---|---|--:|--:|--:|"]
    for ruling, name, *figures in map(verdict_row, verdicts[:_MOST_ROWS]):
        lines.append(
            _row([f"**{ruling}**" if ruling in FAILING else ruling, _cell(name), *figures])
        )
    if len(verdicts) > _MOST_ROWS:
        lines += ["", f"And {len(verdicts) - _MOST_ROWS:,} more."]
    detailed = [v for v in verdicts if v.ruling in (*FAILING, "exempt") or v.remark]
    for verdict in detailed[:_MOST_DETAILED]:
        lines += ["", f"#### {_code(verdict.name)}", "", *_details(verdict)]
    if changes := version_changes(comparison):
        lines += ["", f"Changed: {listed([*map(_code, changes)], _MOST_NAMES)}."]
    if comparison.stale:
        stale = listed([*map(_code, comparison.stale)], _MOST_NAMES)
        lines += ["", f"Stale, in the baseline only: {stale}."]
    return "\n".join(lines) + "\n"


def add_to_job_summary(comparison: Comparison) -> None:
    """Does nothing outside GitHub Actions."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as summary:
            summary.write(f"\n{render_markdown(comparison)}")


def _details(verdict: Judgement) -> list[str]:
    lines = [_code(verdict.reason), ""] if verdict.reason else []
    lines += [f"- {_grew(c, _code(c.figure))}" for c in verdict.changes if c.difference > c.allowed]
    if verdict.remark:
        lines += ["", f"Note: {verdict.remark}."]
    if rows := growth_rows(verdict):
        lines += ["", _row(("what", "grew by", "where", "code")), "|---|--:|---|---|"]
        lines += [_row((what, size, _cell(name), _cell(code))) for what, size, name, code in rows]
    if blamed := dict.fromkeys(growth.versions for growth in verdict.growth if growth.versions):
        lines += ["", f"Versions: {', '.join(map(_code, blamed))}."]
    return lines


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    """A code span, in which neither markup, mentions nor links take effect."""
    text = printable(text if len(text) <= _LONGEST_CODE else f"{text[:_LONGEST_CODE]}...")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")
