"""Reads JSON files as people really have them."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from memkit.common.errors import BadFileError
from memkit.common.sizes import MIB, format_bytes

LARGEST_FILE = 512 * MIB
_SURELY_FITS = 4 * MIB
_BYTES_OF_A_VALUE = 64  # about, as a Python object
_CONFLICT = re.compile(r"^(<{7}|>{7})( |\r?$)", re.MULTILINE)


def read_json(path: Path, *, finite: bool = True, largest: int = LARGEST_FILE) -> Any:
    """UTF-8, UTF-16 and UTF-32 all do, with or without a byte order mark."""

    def refuse(problem: str) -> NoReturn:
        raise BadFileError(f"{path}: {problem}") from None

    def refuse_constant(name: str) -> NoReturn:
        refuse(f"it holds {name}, which is not a figure; write the file again")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            counts = Counter(key for key, _ in pairs)
            repeated = next(key for key, count in counts.items() if count > 1)
            refuse(f"the key {repeated!r} stands twice, as after a bad merge; keep one")
        return found

    try:
        if path.stat().st_size > largest:
            refuse(f"it is larger than the limit of {format_bytes(largest)}; is it the right file?")
        with path.open("rb") as file:
            content = file.read(largest) if not path.is_file() else file.read()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        refuse(f"cannot read it: {error.strerror}")
    except UnicodeError:
        refuse("it is not whole UTF-8 or UTF-16 text; is it the right file, and was it cut off?")
    too_many = "it has more values than fit in memory; is it the right file?"
    if len(text) > _SURELY_FITS and not _has_room_for(sum(map(text.count, ",[{"))):
        refuse(too_many)
    try:
        return json.loads(
            text,
            parse_constant=refuse_constant if finite else None,
            object_pairs_hook=without_repeats,
        )
    except json.JSONDecodeError as error:
        refuse(_explain(text, error))
    except MemoryError:  # under a limit of its own
        refuse(too_many)
    except BadFileError:
        raise
    except (RecursionError, ValueError):
        refuse("it is nested too deeply, or has too long a number; is it the right file?")


def _has_room_for(values: int) -> bool:
    import psutil  # only now, since it would slow the quick commands

    return bool(values * _BYTES_OF_A_VALUE < psutil.virtual_memory().available)


def _explain(text: str, error: json.JSONDecodeError) -> str:
    if marker := _CONFLICT.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        return f"line {line} has a merge-conflict marker; resolve the conflict"
    if not text.strip():
        return "it is empty; write it again"
    if text.lstrip().startswith("{") and text.count("{") > text.count("}"):
        return f"it is cut off at line {error.lineno}; write it again"
    return f"it is not JSON ({error.msg}: line {error.lineno}, column {error.colno})"
