"""Keeps Python's garbage collector out of memkit's own work."""

from __future__ import annotations  # any Python under a command imports this

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any


@contextmanager
def collector_paused() -> Iterator[None]:
    """For code that makes many objects and no garbage, each batch of which starts a collection."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def age_all_objects() -> None:
    """After a large import. Else each object is looked at once for each young generation."""
    if not gc.get_freeze_count():  # which would be the program's own doing
        gc.freeze()
        gc.unfreeze()


def instances_of(*bases: type) -> list[Any]:
    """By type, since `isinstance` would wake lazy objects. No Python runs for each object."""
    kinds, waiting = set(), list(bases)
    while waiting:
        if id(kind := waiting.pop()) not in kinds:
            kinds.add(id(kind))
            waiting += type.__subclasses__(kind)
    objects = gc.get_objects()
    return list(compress(objects, map(kinds.__contains__, map(id, map(type, objects)))))
