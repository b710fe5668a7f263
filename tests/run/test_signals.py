import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.conftest import ROOT

HANDLING = """
import signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "300"], start_new_session=True)
heard = []
signal.signal(int(sys.argv[1]), lambda *_: heard.append(1))
print(child.pid, flush=True)
while not heard:
    time.sleep(0.01)
time.sleep(0.6)
print(len(heard))
sys.exit(9)
"""


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to-memkit", "to-the-group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_handler_once_and_nothing_is_left(null, tmp_path, number, send):
    (temporary := tmp_path / "temporary").mkdir()
    words = ["-m", "memkit", "run", "--gpu=t4", "--json=r.json", "python", "-c", HANDLING]
    with subprocess.Popen(
        [sys.executable, *words, str(number.value)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as running:
        child = int(running.stdout.readline())
        running.stderr.close()  # the reader of the report has gone
        send(running.pid, number)
        assert (running.wait(60), running.stdout.read()) == (9, b"1\n")
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "error"
    assert not psutil.pid_exists(child) and os.listdir(temporary) == []
