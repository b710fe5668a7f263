"""What docs/sandbox.md promises about a command's files, under each kind of protection."""

import fcntl
import json
import os
import random
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from memkit.sandbox import holding_back
from memkit.sandbox.policy import Created, Policy
from tests.sandbox.projects import RUN, contents, finish, start, without

# `make kills` raises it.
KILLS = int(os.environ.get("MEMKIT_TEST_KILLS", 3))

HARM = """
echo new > out/best.pt; echo more >> out/config.json; echo new > out/last.pt
truncate -s 0 out/checkpoint-1/model.pt; chmod 0 out/best.pt; touch out/config.json
ln out/best.pt out/alias && echo new > out/alias; rm -f out/alias
mkdir -p runs/a; echo 1.0 > runs/a/loss.csv; touch DONE ../beside; ln -sf runs/a newest
mv out/checkpoint-1 out/old; rm -f out/last.pt; rm -rf out
"""


def test_nothing_is_changed_removed_or_added_by_any_program(kernel, project):
    before = contents(project.parent)
    _, report = finish(project, *kernel, *RUN, "sh", "-c", HARM)
    assert contents(project.parent) == before
    assert "what the command wrote was held back: DONE" in report and "--allow-writes" in report


OWN_WRITES = """
import os, sqlite3
open("out/best.pt", "w").write("mine"); open("out/config.json", "a").write("!")
os.makedirs("runs/a"); os.rename("out/checkpoint-1/model.pt", "runs/a/moved.pt")
print(open("out/last.pt").read(), open("out/config.json").read(), end=" ")
moved = open("runs/a/moved.pt").read(); open("runs/a/moved.pt", "a").write("?")
print(moved[1:], open("runs/a/moved.pt").read()[1:])
print("loss 1.0", file=open("runs/a/\\x1b[2Jtrain.log", "w"), flush=True)
rows = sqlite3.connect("results.db")
rows.executescript("delete from results; insert into results values ('made up')")
print(rows.execute("select * from results").fetchall(), flush=True)
os._exit(0)  # so that its write-ahead log is left
"""


def test_the_command_sees_its_own_writes_and_they_can_be_read_afterwards(kernel, project):
    with closing(sqlite3.connect(project / "results.db")) as rows:
        rows.executescript("pragma journal_mode=wal; create table results as select 'real'")
    before, result = contents(project), project.parent / "r.json"
    output, report = finish(project, *kernel, *RUN, f"--json={result}", "python", "-c", OWN_WRITES)
    assert output == "mine {}! real real?\n[('made up',)]\n", report
    assert contents(project) == before and "\x1b" not in report
    kept = Path(json.loads(result.read_text())["held_back"]["folder"], project.relative_to("/"))
    assert (kept / "runs/a/\x1b[2Jtrain.log").read_text() == "loss 1.0\n"


LEFT_OPEN = """
import gzip, sys, torch
def train(): torch.ones(1, device=0)
log, packed = open("train.log", "w"), gzip.open("ids.gz", "wt")
log.write("loss 1.0"), packed.write("7"), train()
sys.exit(int(sys.argv[1]))
"""


def test_files_that_are_left_open_are_whole_for_the_user_and_for_the_next_program(null, project):
    (project / "train.py").write_text(LEFT_OPEN)
    result = project.parent / "r.json"
    running = start(project, *RUN, f"--json={result}", "python", "train.py", "3")
    running.communicate(timeout=300)
    kept = Path(json.loads(result.read_text())["held_back"]["folder"], project.relative_to("/"))
    assert (running.returncode, (kept / "train.log").read_text()) == (3, "loss 1.0")
    assert finish(project, *RUN, "sh", "-c", "python train.py 0 && gzip -dc ids.gz")[0] == "7"


def test_allowed_writes_are_real_and_no_others(kernel, project):
    script = "echo new > out/checkpoint-1/model.pt; echo new > out/best.pt; mkdir a/checkpoint-5"
    allowed = "--allow-writes", "out/checkpoint-1", "--allow-writes=a"
    finish(project, *kernel, *RUN, *allowed, "sh", "-c", script)
    assert (project / "a/checkpoint-5").is_dir()
    assert (project / "out/checkpoint-1/model.pt").read_text() == "new\n"
    assert (project / "out/best.pt").read_bytes() == b"\0best"


def test_a_kernel_that_cannot_keep_the_promises_runs_nothing(null, project):
    before = contents(project)
    output, report = finish(project, *without("both"), *RUN, "sh", "-c", f"echo ran; {HARM}")
    assert (output, contents(project)) == ("", before)
    assert "--allow-writes / --allow-network all" in report


def test_without_seccomp_an_overlay_still_guards_the_files(overlay, project):
    before, words = contents(project), ("sh", "-c", f"echo ran; {HARM}")
    output, report = finish(project, *without("seccomp"), *RUN, *words)
    assert output == "" and "the network cannot be guarded" in report
    output, _ = finish(project, *without("seccomp"), *RUN, "--allow-network=all", *words)
    assert (output, contents(project)) == ("ran\n", before)


def test_a_trial_on_the_cpu_is_held_back_and_a_whole_run_there_is_real(null, project):
    words = *RUN[:-1], "--backend=cpu"
    _, report = finish(project, *words, "--steps=2", "touch", "DONE")
    assert not (project / "DONE").exists() and "real job" not in report
    _, report = finish(project, *words, "touch", "DONE")
    assert (project / "DONE").exists() and "this is your real job" in report


RERUN = """
import os, numpy, torch
os.mkdir("new")
print(numpy.memmap("data.bin", dtype="uint8")[-1])
torch.empty(2**40, dtype=torch.uint8, device="cuda")
"""


def test_a_rerun_finds_the_folder_as_it_was_and_a_mapped_file_is_not_copied(null, project):
    (project / "data.bin").write_bytes(b"\1\2")
    before, result = contents(project), project.parent / "r.json"
    words = *without("namespaces"), *RUN, f"--json={result}", "python", "-c", RERUN
    output, report = finish(project, *words)
    assert output == "2\n" and "it needs 1.00 TiB" in report
    assert (
        contents(project) == before and json.loads(result.read_text())["held_back"]["files"] == []
    )


def test_no_kill_changes_or_adds_a_file(kernel, project):
    before, chance = contents(project), random.Random(0)
    script = f"echo started; while :; do mkdir -p out; {HARM} done 2>/dev/null"
    for _ in range(KILLS):
        running = start(project, *kernel, *RUN, "sh", "-c", script, start_new_session=True)
        if chance.random() < 0.7:
            assert running.stdout.readline() == "started\n"
        time.sleep(chance.random() * 0.3)
        own = psutil.Process(running.pid).children(recursive=True)
        chance.choice([os.kill, os.killpg])(running.pid, signal.SIGKILL)
        running.communicate(timeout=60)
        wait_until(lambda: not any(map(is_alive, own)))  # noqa: B023
        wait_until(lambda: contents(project) == before)
    assert not (project.parent / "beside").exists()
    wait_until(lambda: not list(project.parent.glob("temporary/*/*")))


def test_the_next_command_clears_what_a_kill_of_every_process_has_left(null, project, tmp_path):
    before, cache = contents(project), {"MEMKIT_CACHE_DIR": str(tmp_path / "cache"), "CXX": ""}
    script = f"{HARM} echo written; exec sleep 60"
    words = *RUN[:-1], "--backend=cpu", "--steps=1", "sh", "-c", script
    running = start(project, *without("namespaces"), *words, variables=cache)
    assert running.stdout.readline() == "written\n"
    for process in freeze(psutil.Process(running.pid)):  # as a power cut would
        with suppress(psutil.NoSuchProcess):
            process.kill()
    running.communicate(timeout=60)
    assert (project / "DONE").exists() and before.items() <= contents(project).items()
    _, said = finish(project, *RUN[:3], "gpus", **cache)
    assert contents(project) == before and "a run that was killed had left" in said


def test_the_space_of_what_is_held_back_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(holding_back, "MOST_KEPT_BYTES", 12)
    for number in range(holding_back.RUNS_KEPT + 2):
        journal, _ = holding_back.new_journal()
        (policy := Policy(tmp_path / "job", journal)).note(policy)
        for size in (20, 4, 8):
            (file := tmp_path / f"{number}-{size}").write_bytes(b"x" * size)
            policy.note(Created(file))
        held = holding_back.hold_back(journal, keeps_files=True)
    kept = [path for path in Path(held.folder).rglob("*") if path.is_file()]
    assert held.file_count == 3 and sorted(path.stat().st_size for path in kept) == [4, 8]
    assert len(list(Path(held.folder).parent.iterdir())) == holding_back.RUNS_KEPT


def freeze(process):
    """Stop a process and all below it, each before its children are listed, so that none starts
    another unseen. Returns them."""
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        # One that waits for a frozen supervisor's answer, or for its child, sleeps on.
        wait_until(lambda: process.status() != psutil.STATUS_RUNNING)
        return [process, *(each for child in process.children() for each in freeze(child))]
    return []


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_no_other_run_clears_the_files_of_a_command_that_is_still_supervised(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMKIT_CACHE_DIR", str(tmp_path))
    journal, lock = holding_back.new_journal()
    (policy := Policy(tmp_path / "job", journal)).note(policy)
    lock.release()  # as when the caller is killed
    with journal.open("rb") as supervisors:
        fcntl.flock(supervisors, fcntl.LOCK_SH)
        holding_back.clear_killed_runs()
        assert journal.exists()
    holding_back.clear_killed_runs()
    assert not journal.exists()


def test_writes_are_reported_also_in_the_tree_that_holds_memkits_cache(project, monkeypatch):
    monkeypatch.setenv("MEMKIT_CACHE_DIR", str(project.parent / "cache"))
    monkeypatch.setenv("CXX", "")
    _, report = finish(project, *RUN, "sh", "-c", "echo made up > log.txt")
    assert "what the command wrote was held back: log.txt" in report
