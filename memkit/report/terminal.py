"""Renders text and tables so that they fit the terminal. A file or a pipe has no width."""

import itertools
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rich.cells import cell_len, chop_cells

from memkit.common.words import printable

ABSENT = "-"
_NO_LIMIT = 10_000
_GAP = "  "
_LONGEST_WHOLE_HEADING = 10
_NARROWEST_TEXT = 16  # rather than fold a name further, the table goes on below
_BEFORE_A_REMARK = re.compile(r" (?=\()")  # as in "+1.00 GiB (+20.0%)"
_BETWEEN_WORDS = re.compile(r"(?<=[ /_\[(-])|(?<=::)|(?=\.[a-zA-Z]{3})")  # also in ids and code


def terminal_width() -> int:
    """COLUMNS, or else the width of the terminal that standard output goes to."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal():
        return int(columns) or _NO_LIMIT
    if _is_a_terminal():
        with suppress(ValueError, OSError):
            return os.get_terminal_size(sys.stdout.fileno()).columns or _NO_LIMIT
    return _NO_LIMIT


def _is_a_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def listed(names: Sequence[str], most: int) -> str:
    """As in "a, b and 3 more"."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def wrap(text: str) -> str:
    """Folds long lines of prose at their spaces, where a terminal would fold them within a word."""
    text = _printable_lines(text)
    if not _is_a_terminal():
        return text
    width, lines = terminal_width(), []
    for line in text.split("\n"):
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        lines += _fold_at_spaces(line, width, indent)
    return "\n".join(lines)


def render_fields(fields: Sequence[tuple[str, str]], indent: str = "  ") -> str:
    """A name and its text on each line. A long word, such as a path or an address, stays whole."""
    widest, lines = max(len(name) for name, _ in fields), []
    for name, text in fields:
        lead = f"{indent}{name:<{widest}}{_GAP}"
        first, *rest = _printable_lines(text).split("\n")
        folded = _fold_at_spaces(first, max(_NARROWEST_TEXT, terminal_width() - len(lead)))
        lines += [lead + folded[0], *(" " * len(lead) + line for line in folded[1:]), *rest]
    return "\n".join(lines)


def render_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)
) -> str:
    """`left` are the columns of text, the others those of figures. Empty columns are left out.

    If it is too wide, text is folded. If that is not enough, the last columns go to a second table
    below, beside the rows' names again, which are the columns of text that the table starts with.
    A figure is never folded or cut.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = [
        _Column([name, *(row[index] for row in cells)], is_text=index in left)
        for index, name in enumerate(header)
        if index == 0 or not cells or any(row[index] not in ("", ABSENT) for row in cells)
    ]
    width = terminal_width()
    parts = ["\n".join(_lines(part, width)) for part in _split(columns, width)]
    return wrap(title) + "\n" + "\n\n".join(parts)


class _Column:
    """`cells` starts with the heading."""

    def __init__(self, cells: list[str], is_text: bool) -> None:
        self.cells, self.is_text = cells, is_text
        self.full_width = max(map(cell_len, cells))
        if is_text:
            self.least_width = min(self.full_width, _NARROWEST_TEXT)
        else:
            heading = cells[0].split() if len(cells[0]) > _LONGEST_WHOLE_HEADING else cells[:1]
            figures = [part for cell in cells[1:] for part in _BEFORE_A_REMARK.split(cell)]
            self.least_width = max(map(cell_len, [*heading, *figures]))

    def fold(self, number: int, width: int) -> list[str]:
        """The lines of one cell."""
        cell = self.cells[number]
        if cell_len(cell) <= width:
            return [cell]
        if self.is_text:
            return _fold_text(cell, width)
        return _fold_at_spaces(cell, width) if number == 0 else _BEFORE_A_REMARK.split(cell)


def _split(columns: list[_Column], width: int) -> list[list[_Column]]:
    names = [columns[0], *itertools.takewhile(lambda column: column.is_text, columns[1:])]
    parts = [list(names)]
    for column in columns[len(names) :]:
        needed = _total([each.least_width for each in (*parts[-1], column)])
        if needed > width and len(parts[-1]) > len(names):
            parts.append(list(names))
        parts[-1].append(column)
    return parts


def _widths(columns: list[_Column], width: int) -> list[int]:
    """Takes room from the headings and remarks of figures first, and then from the widest text."""
    widths = [column.full_width for column in columns]
    figures = [index for index, column in enumerate(columns) if not column.is_text]
    while figures and _total(widths) > width:
        slackest = max(figures, key=lambda index: widths[index] - columns[index].least_width)
        if widths[slackest] == columns[slackest].least_width:
            break
        widths[slackest] -= 1
    texts = [index for index, column in enumerate(columns) if column.is_text]
    while texts and _total(widths) > width:
        widest = max(texts, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_TEXT // 2:  # a terminal too narrow for any table
            break
        widths[widest] -= 1
    return widths


def _lines(columns: list[_Column], width: int) -> list[str]:
    widths, lines = _widths(columns, width), []
    for number in range(len(columns[0].cells)):
        folded = [column.fold(number, room) for column, room in zip(columns, widths, strict=True)]
        for pieces in itertools.zip_longest(*folded, fillvalue=""):
            padded = [
                _pad(piece, room, column.is_text)
                for piece, room, column in zip(pieces, widths, columns, strict=True)
            ]
            lines.append(_GAP.join(padded).rstrip())
        if number == 0:
            lines.append("-" * _total(widths))  # ASCII survives every log and pipe
    return lines


def _total(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _pad(text: str, width: int, is_text: bool) -> str:
    spaces = " " * (width - cell_len(text))
    return text + spaces if is_text else spaces + text


def _fold_text(text: str, width: int) -> list[str]:
    """What goes on is indented, so that it does not look like a row of its own."""
    lines = [""]
    for word in _BETWEEN_WORDS.split(text):
        for piece in chop_cells(word, width - len(_GAP)):
            if cell_len((lines[-1] + piece).rstrip()) > width:
                lines.append(_GAP)
            lines[-1] += piece
    return [line.rstrip() for line in lines if line.strip()] or [""]


def _fold_at_spaces(text: str, width: int, indent: str = "") -> list[str]:
    if len(text) <= width:
        return [text]
    lines = textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return lines or [""]
