"""A user's folder, and `memkit run` in it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.conftest import ROOT

RUN = [sys.executable, "-m", "memkit", "run", "--gpu=t4"]


def without(what):
    """The words that take "namespaces", "seccomp" or "both" away from the kernel."""
    return [sys.executable, str(Path(__file__).with_name("restricted.py")), what]


def contents(folder):
    def read(path):
        status = path.lstat()
        if path.is_symlink() or path.is_dir():
            return status.st_mode, path.is_symlink() and os.readlink(path)
        return status.st_mode, status.st_mtime_ns, path.read_bytes()

    return {str(path.relative_to(folder)): read(path) for path in folder.rglob("*")}


def start(project, *words, variables=(), **options):
    own = {"PYTHONPATH": str(ROOT), "TMPDIR": str(project.parent / "temporary"), **dict(variables)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(words, cwd=project, env=os.environ | own, **pipes | options)


def finish(project, *words, **variables):
    """Standard output, and standard error on one line."""
    output, errors = start(project, *words, variables=variables).communicate(timeout=300)
    return output, " ".join(errors.split())
