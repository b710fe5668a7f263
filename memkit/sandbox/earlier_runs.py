"""Remembers the files that runs on the null device have made, so that the next may replace them."""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from memkit.common.cache import cache_root


def remember(paths: Iterable[Path]) -> None:
    with suppress(sqlite3.Error, OSError), closing(_open()) as database, database:
        rows = [(os.fsencode(path), _stamp(path)) for path in paths]
        database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?)", rows)


def was_left_by_a_null_run(path: Path) -> bool:
    """False once anything has touched it, and whenever that cannot be known."""
    with suppress(sqlite3.Error, OSError), closing(_open()) as database:
        query = "SELECT 1 FROM files WHERE path = ? AND stamp = ?"
        return database.execute(query, (os.fsencode(path), _stamp(path))).fetchone() is not None
    return False


def _stamp(path: Path) -> str:
    status = path.lstat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _open() -> sqlite3.Connection:
    database = sqlite3.connect(cache_root() / "written-files.sqlite")
    database.execute("CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT)")
    return database
