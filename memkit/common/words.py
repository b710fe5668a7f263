"""Names and counts as people type them."""

import difflib
import re
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

_COUNT = re.compile(r"(?P<number>\d+(?:\.\d+)?)\s*(?P<k>k)?", re.IGNORECASE | re.ASCII)
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")


class AssumedWarning(UserWarning):
    """A word fits several things, and the documented default was taken."""


def say_assumed(typed: str, chosen: str, others: Sequence[str]) -> None:
    message = f"taking {typed!r} for {chosen}; it could also mean {' or '.join(others)}"
    warnings.warn(message, AssumedWarning, stacklevel=1)


def plain(word: str) -> str:
    """Without letter case and separators, so that "AdamW_8bit" is "adamw8bit"."""
    return re.sub(r"[\s_.-]", "", word).lower()


def choose(
    what: str,
    typed: str,
    choices: Collection[str],
    other_names: Mapping[str, str],
    otherwise: str = "",
) -> str:
    """The choice that was meant. A refusal names those that hold the word, or else all."""
    names = {**other_names, **{choice: choice for choice in choices}}
    meanings, word = {plain(name): choice for name, choice in names.items()}, plain(typed)
    containing = [choice for choice in choices if word and word in plain(choice)]
    if word in meanings:
        chosen = meanings[word]
        if word != plain(chosen) and chosen in containing and len(containing) > 1:
            say_assumed(typed, chosen, [choice for choice in containing if choice != chosen])
        return chosen
    near = difflib.get_close_matches(word, meanings, n=1)
    guess = f" (did you mean {meanings[near[0]]}?)" if near and not containing else ""
    offered = ", ".join(containing or choices)
    raise ValueError(f"unknown {what} {typed!r}{guess}; choose from {offered}{otherwise}")


def parse_count(text: str) -> int:
    """Reads "4096", "4,096" and "4k". As in models' context lengths, k is 1024."""
    found = _COUNT.fullmatch(_THOUSANDS_SEPARATOR.sub("", text.strip()))
    count = Fraction(found["number"]) * (1024 if found["k"] else 1) if found else None
    if count is None or count.denominator != 1 or (found and "." in text and not found["k"]):
        raise ValueError(f"{text!r} is not a whole number, such as 512 or 4k")
    return int(count)


def printable(text: str) -> str:
    """Writes line breaks and terminal codes out, so that a name stays one line of text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """A line of progress. It is written whole, from any thread."""
    print(f"memkit: {text}\n", end="", file=sys.stderr, flush=True)
