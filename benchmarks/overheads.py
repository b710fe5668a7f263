"""What measuring costs: `make overheads`. Each ratio compares two things from the same run.

`make overheads ARGS="fit compare"` runs only the named rows.
"""

import contextlib
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

import memkit
from memkit import cli
from memkit.backends.null.runtime import PROFILE_VARIABLE, describe_card
from memkit.backends.selection import select_backend
from memkit.gate.baseline import entries_of, update_baseline
from memkit.report.terminal import render_table
from memkit.run.known_cases import with_known_traits
from memkit.run.launch.environment import preload_environment
from memkit.run.pickling import pickle_workload
from memkit.run.runs import STEPS, WARMUP, run_job
from memkit.timing.step_time import estimate_seconds
from memkit.worker.protocol import Job, Loop

ADAMW = memkit.Case("transformer-500m", "adamw", "bf16")
# Wide layers have the most bytes; narrow ones have the most tensors small enough to carry values.
RSS_MODELS = {
    "0.5B": "transformer-500m",
    "64B": "transformer-500m:d=8192,heads=64,layers=80,ff=32768",
    "1,000 narrow layers": "transformer-500m:d=256,heads=4,layers=1000,ff=1024",
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMAS = {
    name: {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
    | dict(zip(_SIZES, sizes, strict=True))
    for name, sizes in {
        "small": (1024, 2816, 2, 16),
        "8B": (4096, 14336, 32, 32),
        "70B": (8192, 28672, 80, 64),
    }.items()
}
PLAIN_LOOP = """
import json, sys, time, torch
from memkit import Case
from memkit.workloads.cases import build_step
step = build_step(Case(**json.loads(sys.argv[1])), torch.device(sys.argv[2]))
wait = torch.cuda.synchronize if sys.argv[2] == "cuda" else lambda: None
def timed():
    wait(); start = time.perf_counter(); step(); wait()
    return time.perf_counter() - start
for request in sys.stdin:
    print(min([timed() for _ in range(13)][3:]), flush=True)
"""


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def alternate(first, second, rounds):
    """Medians of two timings taken in turn, so that a busy machine slows both."""
    pairs = [(first(), second()) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


def on_null(workload, steps, gpu=None, **settings):
    """The worker's Result. `measure` would give no times on null, where they are the host's."""
    loop = Loop(pickle_workload(workload), warmup=0, steps=steps)
    job = Job(loop, select_backend("null", gpu), import_path=tuple(sys.path), **settings)
    result = run_job(job)
    assert result.status == "ok", result.message
    return result


unprobed = partial(on_null, count_memory=False, time_steps=True)


def start_up():
    def empty_case():
        assert memkit.measure(lambda device: lambda: None, backend="null").status == "ok"

    empty_case()
    interpreter = partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True)
    fresh, case = alternate(partial(seconds, interpreter), partial(seconds, empty_case), 7)
    return ["import torch / start a case", f"{fresh:.2f} s / {case:.3f} s", f"{fresh / case:.1f}x"]


def without_value_layer(case, device):
    from memkit.worker.session import process_device
    from memkit.workloads.cases import build_step

    process_device("null").value_layer.remove()
    return build_step(case, device)


def value_layer():
    def thirteen_steps(workload):
        return sum(unprobed(workload, 13).step_seconds)

    workloads = ADAMW, partial(without_value_layer, ADAMW)
    on, off = alternate(*(partial(thirteen_steps, workload) for workload in workloads), 7)
    return ["13 null steps: value layer / none", f"{on:.2f} s / {off:.2f} s", f"{on / off:.2f}x"]


def processor_seconds():
    """Of this process, and of all beneath it that run or have ended."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(member.cpu_times()[:4]) for member in family)


def counting_work(label, case, rounds):
    """Whole runs, as `measure` makes them. A preset's ends after three steps: the worst case."""
    loop = with_known_traits(Loop(pickle_workload(case), WARMUP, STEPS), case, False)
    backend = select_backend("null", "h200")
    options = {"attribute": True, "skip_unused_work": True, "import_path": tuple(sys.path)}
    peaks = set()

    def run(count_work):
        start = processor_seconds()
        result = run_job(Job(loop, backend, count_work=count_work, **options))
        if count_work:
            estimate_seconds(result.trace, backend.profile)
            result.trace.total()
        peaks.add((result.memory.peak_allocated, result.memory.peak_reserved))
        return processor_seconds() - start

    run(True)  # starts the server
    low, median, high = statistics.quantiles([run(True) / run(False) for _ in range(rounds)], n=4)
    assert len(peaks) == 1, "counting has changed a peak"
    spread = f"quartiles {low:.2f} to {high:.2f}"
    return [f"CPU time, {label}: counting work / not", spread, f"{median:.2f}x"]


def counting_rows(folder):
    yield counting_work("a preset", ADAMW, rounds=41)
    yield counting_work("Llama 8B", memkit.Case(llama(folder, "8B"), dtype="bf16"), rounds=11)


def null_rss(label):
    case = memkit.Case(RSS_MODELS[label], "adamw-foreach", "fp32")
    peak = unprobed(case, 13, gpu="a100-80gb:2TiB").peak_rss
    return [f"null worker's peak RSS, {label}", memkit.format_bytes(peak), "-"]


def timed_steps(label, case, backend):
    """Compares each run's fastest step: noise only adds time, and overhead is in every step."""
    command = [sys.executable, "-c", PLAIN_LOOP, json.dumps(vars(case)), backend]
    ratios = []
    for _ in range(4):  # a process's memory layout moves its speed, so use several
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as plain:
            for _ in range(10):
                inside = min(memkit.measure(case, backend=backend).step_seconds)
                os.write(plain.stdin.fileno(), b"\n")
                ratios.append(inside / float(plain.stdout.readline()))
    low, median, high = statistics.quantiles(ratios, n=4)
    spread = f"quartiles {low:.3f} to {high:.3f}"
    return [f"step: memkit / plain loop, {label}", spread, f"{median:.3f}x"]


def timed_cuda_steps():
    if select_backend().cards:
        return timed_steps("cuda", ADAMW, "cuda")
    # The cuda backend with the null device for a driver. A step is then host time alone, with no
    # kernels for the probes to hide behind.
    null = select_backend("null")
    os.environ.update(preload_environment(null.library, os.environ))
    os.environ[PROFILE_VARIABLE] = describe_card(null.profile, null.profile.sm)
    return timed_steps("cuda, no kernels", ADAMW, "cuda")


def against_memtracker():
    """Three steps, after set-up. The tracker's process has the C library, for the card's facts."""

    def tracked(device):
        from accuracy.memtracker import tracking

        with contextlib.ExitStack() as stack:
            stack.enter_context(tracking())
            step = without_value_layer(ADAMW, device)
            step.tracking = stack.pop_all()  # it lasts until the process ends
        return step

    def ours(device):
        """A fourth step only reads the clock, so that the probes' work on the third counts."""
        from memkit.workloads.cases import build_step

        train, starts = build_step(ADAMW, device), []

        def step():
            starts.append(time.perf_counter())
            return train() if len(starts) <= 3 else {"seconds": starts[-1] - starts[0]}

        return step

    theirs = sum(unprobed(tracked, 3).step_seconds)
    for label, attribute in (("null", False), ("null with attribution", True)):
        runs = [on_null(ours, 4, attribute=attribute) for _ in range(3)]
        mine = statistics.median(run.metrics["seconds"] for run in runs)
        yield [
            f"3 steps: MemTracker / {label}",
            f"{theirs:.1f} s / {mine:.2f} s",
            f"{theirs / mine:.1f}x",
        ]


def command(*arguments):
    return seconds(
        partial(
            subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True
        )
    )


def predictor(folder):
    ask = partial(command, "-m", "memkit", "predict", llama(folder, "8B"), "--seq-len=2048")
    importing, answering = alternate(partial(command, "-c", "import torch"), ask, 7)
    figures = f"{importing:.2f} s / {answering:.2f} s"
    return ["import torch / memkit predict", figures, f"{importing / answering:.1f}x"]


def comparing(folder):
    """Every case regresses, which is the most work. Start-up would flatter, and is left out."""
    old, new = (memkit.measure(memkit.Case("transformer-small", batch=b, seq=1024)) for b in (4, 8))

    for name, result in (("old", old), ("new", new)):
        update_baseline(folder / "one.json", entries_of({name: result}))
        content = json.loads((folder / "one.json").read_text())
        for count in (1_000, 10_000):
            many = {f"test_it.py::test[{i}]": content["entries"][name] for i in range(count)}
            (folder / f"{name}{count}.json").write_text(json.dumps(content | {"entries": many}))

    def timed(count):
        arguments = ["compare", *(str(folder / f"{name}{count}.json") for name in ("old", "new"))]
        with contextlib.redirect_stdout(io.StringIO()):
            return seconds(partial(cli.main, arguments))

    many, few = alternate(partial(timed, 10_000), partial(timed, 1_000), 3)
    return ["compare 10,000 / 1,000 cases", f"{many:.1f} s / {few:.2f} s", f"{many / few:.1f}x"]


def llama(folder, size):
    (path := folder / f"llama-{size}.json").write_text(json.dumps(LLAMAS[size]))
    return f"hf:{path}"


def watched(words, folder):
    """What a fresh process printed, its seconds, and samples of its RSS with its children's."""
    start, samples = time.perf_counter(), []
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(words, cwd=folder, stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                samples.append(sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        output.seek(0)
        assert process.returncode == 0, output.read()
        return output.read(), time.perf_counter() - start, samples


def one_rank_of_70b(folder):
    ranks = "world_size=64, parallelism='fsdp2'"
    case = f"Case({llama(folder, '70B')!r}, dtype='bf16', seq=2048, checkpointing=True, {ranks})"
    code = f"from memkit import Case, measure; r = measure({case}, gpu='h100', warmup=1, steps=2)"
    return f"{code}; assert r.status == 'ok', r.message; print(r.peak_allocated)"


def plan_for_8b(folder):
    case = f"Case({llama(folder, '8B')!r}, seq=2048)"
    return f"from memkit import Case, fit; print([a.runs for a in fit({case}, 'rtx4090')])"


def sharded_70b(folder):
    """Start-up included."""
    code = one_rank_of_70b(folder)
    output, taken, rss = watched([sys.executable, "-c", code], folder)
    peak = memkit.format_bytes(int(output.split()[-1]))
    figures = f"{taken:.0f} s, {memkit.format_bytes(max(rss))} of RAM"
    return [f"Llama 70B, FSDP2 on 64 ranks (peak {peak})", figures, "-"]


def trainer_job(folder, size, steps, *options):
    script, config = Path(__file__).with_name("trainer_job.py"), llama(folder, size)[len("hf:") :]
    words = "-m", "memkit", "run", "--gpu=h200", *options, script.absolute(), config, str(steps)
    return watched([sys.executable, *words], folder)


def sandbox(folder):
    def timed(*options):
        return trainer_job(folder, "small", 30, *options)[1]

    timed()
    on, off = alternate(timed, partial(timed, "--allow-writes=/", "--allow-network=all"), 5)
    return [
        "30 steps of a Trainer: sandbox / none",
        f"{on:.1f} s / {off:.1f} s",
        f"{on / off:.3f}x",
    ]


def whole_job(folder):
    """Running every step is extrapolated from the training of 50, and has one start-up."""
    output, taken, _ = trainer_job(folder, "8B", 50, "--every-step")
    training = float(re.search(r"trained for (\S+) s", output)[1])
    every_step = taken + training * (10_000 / 50 - 1)
    output, fast, rss = trainer_job(folder, "8B", 10_000)
    assert "it fits on" in output, output
    third = len(rss) // 3
    ram = [memkit.format_bytes(max(part)) for part in (rss[: 2 * third], rss[2 * third :])]
    what = "8B LoRA, 10,000 steps"
    yield [
        f"{what}: fast-forwarded / every step",
        f"{fast:.0f} s / {every_step:.0f} s",
        f"1/{every_step / fast:.0f}",
    ]
    yield [f"{what}: RAM in the first two thirds / in the last", " / ".join(ram), "-"]


def planning(folder):
    output, taken, _ = watched([sys.executable, "-c", plan_for_8b(folder)], folder)
    figures = f"{taken:.0f} s, runs: {output.splitlines()[-1]}"
    return ["fit: Llama 8B on rtx4090, 2048 tokens", figures, "-"]


def writing_a_script(folder):
    """It downloads that model's config."""

    def write():
        (script := folder / "go.py").unlink(missing_ok=True)
        model = "--model=distilbert/distilgpt2"
        return command("-m", "memkit", "fit", model, "--gpu=4090", "--script", script)

    writing, importing = alternate(write, partial(command, "-c", "import torch"), 3)
    figures = f"{writing:.1f} s / {importing:.2f} s"
    return ["fit --script for distilgpt2 / import torch", figures, f"{writing / importing:.1f}x"]


def first_run(folder):
    """The first script of docs/scripts.md."""
    page = Path(__file__).parents[1].joinpath("docs/scripts.md").read_text("utf-8")
    (script := folder / "train.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    warm = partial(command, "-m", "memkit", "run", "--gpu=rtx4090", "--steps=3", script)

    def cold():
        with mock.patch.dict(os.environ, MEMKIT_CACHE_DIR=tempfile.mkdtemp(dir=folder)):
            return warm()

    first, later = alternate(cold, warm, 3)
    return ["a first run / a later one", f"{first:.1f} s / {later:.1f} s", f"{first / later:.1f}x"]


def main(names, folder):
    small = memkit.Case("transformer-small", batch=2, seq=64)
    benchmarks = {
        "start": lambda: [start_up()],
        "layer": lambda: [value_layer()],
        "work": lambda: counting_rows(folder),
        "rss": lambda: map(null_rss, RSS_MODELS),
        "memtracker": against_memtracker,
        "fsdp": lambda: [sharded_70b(folder)],
        "sandbox": lambda: [sandbox(folder)],
        "whole-job": lambda: whole_job(folder),
        "compare": lambda: [comparing(folder)],
        "predict": lambda: [predictor(folder)],
        "fit": lambda: [planning(folder)],
        "script": lambda: [writing_a_script(folder)],
        "first": lambda: [first_run(folder)],
        # Last, since without a GPU it turns this process's environment into a null device's.
        "steps": lambda: [timed_steps("cpu", small, "cpu"), timed_cuda_steps()],
    }
    if unknown := set(names) - set(benchmarks):
        sys.exit(f"there is no row {min(unknown)!r}; choose from {', '.join(benchmarks)}")
    rows = []
    for name in benchmarks:
        if name in names or not names:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            rows += benchmarks[name]()
    title = f"memkit's overheads on {psutil.cpu_count()} cores"
    print(render_table(title, ["what", "measured", "ratio"], rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
