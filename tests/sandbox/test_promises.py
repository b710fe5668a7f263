"""What docs/scripts.md promises about a command's files, under each kind of protection."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from memkit.run.launch.command import describe_protection
from tests.conftest import ROOT

RESTRICTED = str(Path(__file__).with_name("restricted.py"))
RUN = [sys.executable, "-m", "memkit", "run", "--gpu=t4"]
# `make kills` raises it.
KILLS = int(os.environ.get("MEMKIT_TEST_KILLS", 6))


@pytest.fixture
def overlay(null):
    if "an overlay takes" not in describe_protection(null):
        pytest.skip("this kernel allows no overlay")


@pytest.fixture(params=[None, "namespaces", "seccomp"], ids=["usual", "guard", "overlay-only"])
def lacking(request, null):
    """The words that take something away from the kernel."""
    if request.param == "seccomp":
        request.getfixturevalue("overlay")
    return [sys.executable, RESTRICTED, request.param] if request.param else []


@pytest.fixture
def project(tmp_path):
    top = tmp_path / "my project"
    (top / "out/checkpoint-1").mkdir(parents=True)
    (top / "out/checkpoint-1/model.pt").write_bytes(b"\0real")
    (top / "out/best.pt").write_bytes(b"\0best")
    (top / "out/config.json").write_text("{}")
    (top / "out/last.pt").symlink_to("best.pt")
    (tmp_path / "temporary").mkdir()
    return top


def contents(folder):
    def read(path):
        status = path.lstat()
        if path.is_symlink() or path.is_dir():
            return status.st_mode, path.is_symlink() and os.readlink(path)
        return status.st_mode, status.st_mtime_ns, path.read_bytes()

    return {str(path.relative_to(folder)): read(path) for path in folder.rglob("*")}


def start(project, *words, **options):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(project.parent / "temporary")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(words, cwd=project, env=variables, **pipes | options)


def finish(project, *words):
    """Standard output, and standard error on one line."""
    output, errors = start(project, *words).communicate(timeout=300)
    return output, " ".join(errors.split())


HARM = """
echo new > out/best.pt; echo more >> out/config.json; echo new > out/last.pt
truncate -s 0 out/checkpoint-1/model.pt; chmod 0 out/best.pt; touch out/config.json
ln out/best.pt out/alias && echo new > out/alias; rm -f out/alias
mv out/checkpoint-1 out/old; rm -f out/last.pt; rm -rf out
"""


@pytest.mark.slow
def test_nothing_that_was_there_is_changed_by_any_program(lacking, project):
    before = contents(project)
    _, report = finish(project, *lacking, *RUN, "sh", "-c", HARM)
    assert contents(project) == before
    assert "changes to earlier files were" in report and "--allow-writes" in report
    assert os.listdir(project.parent / "temporary") == []


def test_without_an_overlay_the_refusal_names_the_path_and_the_fix(null, project):
    words = sys.executable, RESTRICTED, "namespaces", *RUN, "sh", "-c", "echo > out/best.pt"
    _, report = finish(project, *words)
    assert f"{project}/out/best.pt was there before" in report
    assert f"--allow-writes {project}/out" in report


def test_with_no_protection_at_all_nothing_runs(null, project):
    before = contents(project)
    _, report = finish(project, sys.executable, RESTRICTED, "both", *RUN, "sh", "-c", HARM)
    assert contents(project) == before and "cannot be protected" in report


def test_the_command_sees_its_own_writes(overlay, project):
    script = (
        "import os; open('out/best.pt', 'w').write('mine'); os.rename('out', 'old')\n"
        "print(open('old/last.pt').read(), os.path.exists('out'))"
    )
    assert finish(project, *RUN, "python", "-c", script)[0] == "mine False\n"
    assert (project / "out/best.pt").read_bytes() == b"\0best"


def test_allowed_writes_are_real_and_no_others(lacking, project):
    script = "echo new > out/checkpoint-1/model.pt; echo new > out/best.pt; mkdir a/checkpoint-5"
    allowed = "--allow-writes", "out/checkpoint-1", "--allow-writes=a"
    finish(project, *lacking, *RUN, *allowed, "sh", "-c", script)
    assert (project / "a/checkpoint-5").is_dir()
    assert (project / "out/checkpoint-1/model.pt").read_text() == "new\n"
    assert (project / "out/best.pt").read_bytes() == b"\0best"


@pytest.mark.slow
def test_a_run_may_replace_the_log_of_an_earlier_one_until_someone_touches_it(lacking, project):
    for text in "12":
        finish(project, *lacking, *RUN, "sh", "-c", f"echo {text} > log.txt")
    assert (project / "log.txt").read_text() == "2\n"
    (project / "log.txt").write_text("real")
    finish(project, *lacking, *RUN, "sh", "-c", "echo 3 > log.txt")
    assert (project / "log.txt").read_text() == "real"


SAVING = """
import json, os, pickle, numpy, torch
numpy.save("tokens.npy", numpy.arange(4))
model = torch.nn.Linear(8, 8).cuda()
os.makedirs("runs/a/weights"); os.makedirs("out/checkpoint-2")
print("loss", file=open("runs/a/train.log", "w"))
open("loss.png", "wb").write(b"\\x89PNG\\0\\0")
json.dump({"step": 2}, open("out/metrics.json", "w"))
json.dump({"step": 2}, open("out/checkpoint-2/state.json", "w"))
torch.save(model.state_dict(), "out/checkpoint-2/model.pt")
pickle.dump(model.state_dict(), open("runs/a/weights/any.name", "wb"))
numpy.savez("weights.npz", model.weight.detach().cpu().numpy())
os.symlink("checkpoint-2", "out/newest")
open("out/latest", "w").write("checkpoint-2")
"""


@pytest.mark.slow
def test_new_logs_plots_and_data_appear_and_new_weights_do_not(lacking, project):
    before = contents(project)
    _, report = finish(project, *lacking, *RUN, "python", "-c", SAVING)
    new = {"tokens.npy", "loss.png", "out/metrics.json", "runs", "runs/a", "runs/a/train.log"}
    assert contents(project).keys() - before.keys() == new
    assert json.loads((project / "out/metrics.json").read_text()) == {"step": 2}
    assert "out/checkpoint-2, out/latest, out/newest, runs/a/weights, weights.npz" in report


RERUN = """
import os, torch
os.mkdir("new")
print("once", file=open("new/log.txt", "a"), flush=True)
open("out/best.pt", "w")
torch.empty(2**40, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.slow
def test_a_rerun_finds_the_folder_as_the_first_run_did_and_adds_nothing(overlay, project):
    _, report = finish(project, *RUN, "python", "-c", RERUN)
    assert "would need 1.00 TiB" in report
    assert (project / "new/log.txt").read_text() == "once\n"
    assert (project / "out/best.pt").read_bytes() == b"\0best"


@pytest.mark.slow
def test_no_kill_changes_a_file_or_leaves_anything(lacking, project):
    before, chance = contents(project), random.Random(0)
    script = f"echo started; while :; do mkdir -p out; {HARM} done 2>/dev/null"
    for _ in range(KILLS):
        running = start(project, *lacking, *RUN, "sh", "-c", script, start_new_session=True)
        if chance.random() < 0.7:
            assert running.stdout.readline() == "started\n"
        time.sleep(chance.random() * 0.3)
        own = psutil.Process(running.pid).children(recursive=True)
        chance.choice([os.kill, os.killpg])(running.pid, signal.SIGKILL)
        running.communicate(timeout=60)
        psutil.wait_procs(own, timeout=0.5)
        assert before.items() <= contents(project).items()
    deadline = time.monotonic() + 60
    while (left := list(project.parent.glob("temporary/*/*"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert left == []
