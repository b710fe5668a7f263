"""Drives a Session for a Case or a function, by calling its steps."""

import gc
import math
import pickle
import random
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy
import torch

from memkit.backends.devices import Device
from memkit.backends.null.host_optimizers import skip_arithmetic_of_host_optimizers
from memkit.catalog.models import is_a_function
from memkit.catalog.optimizers import find_recipe
from memkit.compat.compiler import compiled_anything
from memkit.probes.observer import Observer
from memkit.records.case import Case
from memkit.worker.protocol import Loop
from memkit.worker.session import Session
from memkit.workloads.cases import build_step, family_of

Step = Callable[[], object]
Metrics = dict[str, float | None]

_OBSERVED_STEPS = 2  # of a function, since looking at every call of a module takes time


def run_loop(session: Session, loop: Loop) -> None:
    """Memory and time each get a pass of their own, so that no probe takes time or host memory."""
    if session.job.count_memory:
        _count_memory(session, loop)
    if session.job.time_steps:
        gc.collect()  # the first pass's model, which its hooks may hold in a cycle
        _time_steps(session, loop)


def _count_memory(session: Session, loop: Loop) -> None:
    device, total = session.device, loop.warmup + loop.steps
    session.start_counting()
    workload = pickle.loads(loop.workload)
    step = _set_up(workload, session)
    session.end_set_up()
    if not isinstance(workload, Case):  # which says itself what its steps are
        session.observer = Observer(session.events)
    may_end_early = True
    while session.finished_steps < total:
        if session.null and session.job.skip_unused_work:
            session.null.skip_unread_values(loop.expects_reads)
        if session.finished_steps + 1 == _step_to_count(loop):
            session.count_work_from_here()
        chances = _chances_taken(session) if loop.unless_by_chance else None
        _, metrics = run_step(step, device)
        if session.finished_steps and chances and chances != _chances_taken(session):
            may_end_early = False
        session.note_metrics(metrics)
        _end_step(session, loop, may_end_early)
        if session.observer and session.finished_steps == _OBSERVED_STEPS:
            session.observer.stop_watching_calls(keeps_hooks=compiled_anything())
    session.stop_counting()


def _step_to_count(loop: Loop) -> int:
    """The first steady one, or an earlier one that is known to equal it, since a run may end early.

    Unless it is the only one, it is not the first, which makes the optimizer's state.
    """
    steady = loop.warmup + 1
    return min(max(2, min(steady, loop.steps_alike_from or steady)), loop.warmup + loop.steps)


def _chances_taken(session: Session) -> tuple[object, ...]:
    """Changes with whatever a library's model could branch on, as LayerDrop and routers do."""
    drawn = torch.get_rng_state().numpy().tobytes(), pickle.dumps(numpy.random.get_state())
    return *drawn, random.getstate(), session.made_up_reads()


def _end_step(session: Session, loop: Loop, may_end_early: bool) -> None:
    """If steps run the same code and memory is in an earlier state again, they can only repeat."""
    step, cycle = session.finished_steps + 1, None
    if session.null and loop.steps_alike_from is not None and may_end_early:
        # The first step makes the optimizer's state, so what it leaves never comes again.
        compare = step > 1 and step + 1 >= loop.steps_alike_from
        cycle = session.null.find_cycle(step, compare)
    # A step that every later one will equal is as steady as they are.
    session.end_step(steady=step > loop.warmup or cycle == 1)
    # The steps of a cycle stand for later ones, so they must all have counted as steady.
    if cycle == 1 or (cycle and step - cycle >= loop.warmup):
        session.skip_cycles(cycle, times=(loop.warmup + loop.steps - step) // cycle)


def _time_steps(session: Session, loop: Loop) -> None:
    session.start_sampling_rss()
    step = _set_up(pickle.loads(loop.workload), session)
    seconds = [run_step(step, session.device)[0] for _ in range(loop.warmup + loop.steps)]
    session.note_step_seconds(seconds[loop.warmup :])


def _set_up(workload: Any, session: Session) -> Step:
    on_null = session.function_on_null
    is_users = not isinstance(workload, Case) or is_a_function(workload.model)
    if is_users:
        session.guard_users_code()
    model = workload.model if isinstance(workload, Case) else session.job.loop.builds
    is_on_host = model is not None and family_of(model).is_built_on_host
    with on_null.building_on_host() if on_null and is_on_host else nullcontext():
        return _make_step(workload, session)


def _make_step(workload: Any, session: Session) -> Step:
    device, on_null = session.device, session.function_on_null
    if isinstance(workload, Case):
        if workload.world_size > 1:
            session.play_lone_rank()
        # torch.compile would not run under the dispatch mode that this brings.
        is_spared = workload.lora_rank or find_recipe(workload.optimizer).compiled
        if on_null and workload.offload and not is_spared:
            skip_arithmetic_of_host_optimizers(session.events)
        return build_step(workload, device.torch_device, session.note_model)
    step: Step = workload(device.torch_device)
    if not callable(step):
        raise TypeError(
            f"the workload returned {type(step).__name__}; it must return a function that runs one "
            "training step"
        )
    return step


def run_step(step: Step, device: Device) -> tuple[float, Metrics]:
    """Whatever the step returns is dropped here, so that a loss is not alive during the next."""
    device.synchronize()  # kernels run behind the host, so the clock must wait for them
    start = time.perf_counter()
    returned = step()
    device.synchronize()
    return time.perf_counter() - start, _metrics(returned)


def _metrics(returned: object) -> Metrics:
    """The plain numbers in a returned dict. JSON has no NaN or infinity, so those become None."""
    if not isinstance(returned, dict):
        return {}
    return {
        str(name): value if math.isfinite(value) else None
        for name, value in returned.items()
        if type(value) in (int, float)
    }
