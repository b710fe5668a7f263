"""Removes what a job has left. If its caller was killed, a shell that outlives it runs

python -m memkit.sandbox.clearing FOLDER
"""

import os
import pickle
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from memkit.sandbox.entering import outside_storage
from memkit.sandbox.settling import settle

VIEW_FILE = "view"  # the pickled View, for as long as it is not settled


def remove_job_folder(folder: Path) -> None:
    for place in (*outside_storage(folder), folder):
        _remove_tree(place)


def _remove_tree(top: Path) -> None:
    # An overlay's work folder has no permissions, and a command may have made others such.
    for folder, names, _ in os.walk(top):
        for path in (os.path.join(folder, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(top, ignore_errors=True)


if __name__ == "__main__":
    job_folder = Path(sys.argv[1])
    with suppress(OSError, EOFError):
        settle(pickle.loads((job_folder / VIEW_FILE).read_bytes()), keep_logs=False)
    remove_job_folder(job_folder)
