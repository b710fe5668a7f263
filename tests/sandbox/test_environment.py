"""A job that works without memkit works under it, and a failure is one true line."""

import os
import shlex
import subprocess
import sys
import sysconfig
import venv

import pytest

from memkit.sandbox.calls import why_no_listener
from tests.sandbox.projects import RUN, finish


def test_the_job_gets_the_shells_python_and_its_pinned_packages(null, project, tmp_path):
    venv.create(own := tmp_path / "own", symlinks=True)
    (site,) = own.glob("lib/*/site-packages")
    (site / "outer.pth").write_text(sysconfig.get_path("purelib"))
    (site / "peft.py").write_text("VERSION = 'pinned'")
    path = f"{own / 'bin'}:{os.environ['PATH']}"
    code = "import peft, sys; print(peft.VERSION, sys.prefix)"
    assert finish(project, *RUN, "python", "-c", code, PATH=path)[0] == f"pinned {own}\n"


def test_a_python_that_lacks_memkits_packages_gets_the_command_that_mends_it(
    null, project, tmp_path
):
    venv.create(own := tmp_path / "own", symlinks=True)
    (next(own.glob("lib/*/site-packages")) / "torch.py").touch()
    _, report = finish(project, *RUN, str(own / "bin/python"), "-c", "import torch")
    assert f"mend that with: {own}/bin/python -m pip install filelock numpy psutil" in report


ISOLATED = "python -I -c 'import torch; torch.ones(1, device=0)'"


@pytest.mark.parametrize("words", [shlex.split(ISOLATED), ["sh", "-c", ISOLATED]])
def test_a_python_that_cannot_be_joined_is_named(null, project, words):
    _, report = finish(project, *RUN, *words)
    assert "not join" in report and "-I" in report


def test_a_full_temporary_folder_is_one_line(overlay, project):
    fill = 'mount -t tmpfs -o size=1m none "$TMPDIR"; head -c 1030000 /dev/zero > "$TMPDIR/fill"'
    _, report = finish(project, "unshare", "-rm", "sh", "-c", f'{fill}; "$@"', "sh", *RUN, "true")
    assert "TMPDIR" in report and "Traceback" not in report


@pytest.mark.slow
def test_a_file_that_would_exhaust_memory_is_one_line(tmp_path):
    (tmp_path / "a.json").write_text('{"schema":1,"x":[' + "[]," * 8_000_000 + "[]]}")
    words = "sh", "-c", 'ulimit -v 500000; "$0" -m memkit compare a.json a.json', sys.executable
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "memory" in done.stderr


def test_a_kernel_before_5_5_is_refused_with_the_reason():
    assert "Linux 4.4.0" in why_no_listener("4.4.0") and why_no_listener("5.15.0-1-gcp") is None
