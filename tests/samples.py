"""Records made up for tests that need no worker."""

import json
from dataclasses import replace

from memkit import Case, Measurement
from memkit.records.attribution import Alive, Attribution, Line, Moment
from memkit.records.caveats import Caveat, CaveatKind
from memkit.records.measurement import Environment, OtherMemory, PhasePeaks
from memkit.records.work import Work
from memkit.worker.protocol import MemoryFigures, Result

MIB, GIB = 2**20, 2**30
ENVIRONMENT = Environment(
    **dict.fromkeys(["memkit", "python", "torch", "cuda", "start_method"], "1"),
    backend="null",
    backend_reason="asked for",
    gpu="t4",
    gpu_memory=16 * GIB,
    context_allowance=GIB // 4,
    libraries={},
    allocator_settings={},
    warmup=3,
    steps=10,
)


def result(case=None, status="ok", environment=ENVIRONMENT, **fields):
    return Measurement(
        status=status, case=case, environment=environment, worker_seconds=7.0, **fields
    )


def attributed(peak=GIB, lines=(), module="Net", case=None, **environment):
    """Half parameters, half activations. `lines` are (number, code, bytes)."""
    kinds = {"parameters": peak // 2, "activations": peak - peak // 2}
    alive = Alive(
        1,
        "forward",
        kinds,
        {module: peak},
        tuple(Line("net.py", n, "step", c, b) for n, c, b in lines),
    )
    moments = Moment(0, "setup", {"parameters": peak // 2}), Moment(1, "forward", kinds)
    return result(
        case,
        environment=replace(ENVIRONMENT, **environment),
        peak_allocated=peak,
        steady_peak_allocated=peak,
        peak_reserved=peak + 2 * MIB,
        phase_peaks=PhasePeaks(peak // 2, peak),
        breakdown=kinds,
        attribution=Attribution(alive, timeline=moments),
    )


def traded(model="transformer-500m"):
    """A benchmark in which bf16 is the quickest, and offload the smallest."""

    def row(peak, seconds, moved=0, **axes):
        return result(
            Case(model, batch=1, seq=8, **axes),
            peak_allocated=peak * GIB,
            peak_host_tensors=moved * GIB,
            estimated_step_seconds=seconds,
            work=Work(flops={}, device_bytes=0, transfer_bytes=moved * GIB, kernel_launches=0),
        )

    return {
        "t.py::test_a[fp32]": row(8, 0.412),
        "t.py::test_a[bf16]": row(4, 0.206, dtype="bf16"),
        "t.py::test_a[ckpt]": row(4, 0.257, dtype="bf16", checkpointing=True),
        "t.py::test_a[offload]": row(1, 4.12, moved=8, offload=1),
    }


def write_results(path, results):
    """As pytest-benchmark does."""
    rows = [
        {"fullname": name, "extra_info": {"memkit": r.to_dict()}} for name, r in results.items()
    ]
    path.write_text(json.dumps({"benchmarks": rows}, indent=1))
    return str(path)


def ran(peak=GIB, *kinds, reserved=None, allowance=None, **fields):
    """What a process leaves that has used its device, with caveats of these kinds."""
    other = OtherMemory(workspace_allowance=allowance)
    memory = MemoryFigures(peak, reserved or peak, peak, PhasePeaks(0, peak), other, None, (), None)
    caveats = tuple(Caveat(CaveatKind(kind), f"({kind})") for kind in kinds)
    return Result("ok", caveats=caveats, memory=memory, used_device=True, **fields)
