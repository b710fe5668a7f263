"""Works out which kinds, modules and lines grew between two peaks."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from memkit.gate.baseline import Causes, Entry
from memkit.records.attribution import kind_name, package_of

_MOST_SHOWN = 3
_LEAST_LIKENESS = 0.6


@dataclass(frozen=True)
class Growth:
    """`what` is "kind", "module" or "line". A package's line has that package's `versions`."""

    what: str
    name: str
    bytes: int
    code: str = ""
    versions: str = ""


def explain(figure: str, old: Entry, new: Entry) -> tuple[Growth, ...]:
    """What grew most, largest first within kinds, then modules, then lines."""
    before, after = _causes(old, figure), _causes(new, figure)
    if before is None or after is None:
        return ()
    lines = _own_lines(before, after, new.places)
    upgraded, unchanged = [], []
    for key, size in _library_lines(before, after):
        package = package_of(key.partition(": ")[0])
        was, now = old.versions.get(package), new.versions.get(package)
        growth = Growth(
            "line", _place(key, new.places), size, _code(key), _versions(package, was, now)
        )
        # With no line of the user's above it, a library's line is in both lists.
        lines = [line for line in lines if line.name != growth.name]
        if was and now and was != now:  # then it is the likelier cause, and comes first
            upgraded.append(growth)
        else:
            unchanged.append(growth)
    return (*_kinds_and_modules(before, after), *upgraded, *lines, *unchanged)


def _causes(entry: Entry, figure: str) -> Causes | None:
    """The need and the allocated peaks are attributed, and a phase's peak if it is one of them."""
    if figure in ("peak_allocated", "needed_allocated"):
        return entry.at_peak
    if figure != "steady_peak_allocated" and not figure.endswith("_peak"):
        return None
    size = entry.sizes[figure]
    if size == entry.sizes["peak_allocated"]:
        return entry.at_peak
    return entry.at_steady_peak if size == entry.sizes.get("steady_peak_allocated") else None


def _kinds_and_modules(old: Causes, new: Causes) -> list[Growth]:
    kinds = {kind_name(kind): size - old.kinds.get(kind, 0) for kind, size in new.kinds.items()}
    modules = {name: size - old.modules.get(name, 0) for name, size in new.modules.items()}
    return [
        *(Growth("kind", name, size) for name, size in _largest(kinds)),
        *(Growth("module", name, size) for name, size in _largest(modules)),
    ]


def _own_lines(old: Causes, new: Causes, places: Mapping[str, str]) -> list[Growth]:
    lines = _line_growth(old.lines, new.lines)
    # A call that was there before is just the sum of the lines beneath it. A new one is the cause.
    for key, size in _line_growth(old.calls, new.calls).items():
        if key not in old.calls and _code(key) not in map(_code, old.calls):
            lines[key] = lines.get(key, 0) + size
    return [Growth("line", _place(key, places), size, _code(key)) for key, size in _largest(lines)]


def _library_lines(old: Causes, new: Causes) -> list[tuple[str, int]]:
    if old.library_lines is None or new.library_lines is None:
        return []
    return _largest(_line_growth(old.library_lines, new.library_lines))


def _versions(package: str, was: str | None, now: str | None) -> str:
    if was and now:
        return f"{package} is {now} in both" if was == now else f"{package} was {was} and is {now}"
    return f"{package} is {now}; the baseline has no version of it" if now else ""


def _place(key: str, places: Mapping[str, str]) -> str:
    return places.get(key) or key.partition(": ")[0]


def _largest(growth: Mapping[str, int]) -> list[tuple[str, int]]:
    """Without what is small beside the largest."""
    ranked = sorted(growth.items(), key=lambda item: (-item[1], item[0]))[:_MOST_SHOWN]
    return [(name, size) for name, size in ranked if size > max(0, ranked[0][1] // 100)]


def _line_growth(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, int]:
    """A line that was edited, reformatted or moved is set against what it was."""
    gone = {key: size for key, size in old.items() if key not in new}
    growth = {key: size - old[key] for key, size in new.items() if key in old}
    likeness = [
        (_likeness(before, key), key, before) for key in new.keys() - old for before in gone
    ]
    for score, key, before in sorted(likeness, reverse=True):
        if score >= _LEAST_LIKENESS and key not in growth and before in gone:
            growth[key] = new[key] - gone.pop(before)
    return {key: growth.get(key, size) for key, size in new.items()}


def _likeness(before: str, after: str) -> float:
    """Of a statement over several lines, a key has only one, which starts as the statement does."""
    old, new = (re.sub(r"""[\s'",]""", "", _code(key)) for key in (before, after))
    if old == new:
        return 1.0
    if before.split(": ")[1:2] != after.split(": ")[1:2]:  # their functions, in whichever file
        return 0.0
    is_rewrapped = old in new or new in old
    return max(is_rewrapped * _LEAST_LIKENESS, difflib.SequenceMatcher(None, old, new).ratio())


def _code(key: str) -> str:
    return key.split(": ", 2)[-1]
