"""Byte counts as people write and read them."""

import re
from fractions import Fraction

KIB, MIB, GIB = 2**10, 2**20, 2**30

# The largest tensors that carry values on null: enough for ids, masks and positions, and for
# the floats that code branches on, but not for activations.
MOST_INTEGERS = 2**22
MOST_FLOATS = 2**18

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"(?P<number>\d+(?:\.\d*)?|\.\d+)\s*(?:(?P<prefix>[kmgtp])(?P<kind>ib|i|b)?|b|bytes?)?",
    re.IGNORECASE | re.ASCII,
)


def format_bytes(size: int) -> str:
    """`format_bytes(3 * 2**29)` is "1.50 GiB". Units are always powers of 1024."""
    if abs(size) < KIB:
        return f"{size} B"
    value = float(size)
    for prefix in _PREFIXES.upper():  # noqa: B007
        value /= 1024
        if abs(round(value, 2)) < 1024:
            break
    return f"{value:.2f} {prefix}iB"


def parse_bytes(size: str | int) -> int:
    """Reads "24GiB", "1.5 gib", "500MB" or a plain count. GB is 10^9; GiB and a bare G are 2^30."""
    if isinstance(size, bool) or not isinstance(size, str | int):
        raise TypeError(f"a size is a string such as '24GiB' or a whole number, not {size!r}")
    found = _SIZE.fullmatch(" ".join(str(size).split()))
    if not found:
        raise ValueError(
            f"{size!r} is not a size; write a number that is not negative, without commas, and a "
            "unit, such as '24GiB' or '1.5GB'"
        )
    number = Fraction(found["number"])
    if not found["prefix"]:
        if number.denominator != 1:
            raise ValueError(f"{size!r} is not a whole number of bytes; add a unit, such as GiB")
        return int(number)
    if found["prefix"].isupper() and found["kind"] == "b":
        raise ValueError(
            f"{size!r} could mean bits or bytes; write {found['prefix']}B or {found['prefix']}iB"
        )
    base = 1000 if (found["kind"] or "").lower() == "b" else 1024
    unit: int = base ** (1 + _PREFIXES.index(found["prefix"].lower()))
    return round(number * unit)
