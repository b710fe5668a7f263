"""The stream of events, its hooks on torch, and the observer that reads it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memkit.probes import events
from memkit.probes.hooks import TorchEvents
from memkit.probes.observer import Observer
from memkit.records.measurement import TensorShape

KINDS = [
    kind for kind in vars(events).values() if isinstance(kind, type) and issubclass(kind, tuple)
]


def test_readers_nest_and_can_leave():
    stream, heard = events.Events(), []

    def subscribe(name):
        return stream.subscribe(dict.fromkeys(KINDS, lambda _: heard.append(name)))

    with subscribe("outer"), subscribe("inner"):
        stream.send(events.BackwardStarted())
        stream.send(events.BackwardEnded())
    stream.send(events.BackwardStarted())
    assert heard == ["outer", "inner", "inner", "outer"]


def test_a_step_becomes_its_events_and_no_hook_stays():
    heard, model, clear = [], nn.Sequential(nn.Linear(1, 1)), torch.optim.Optimizer.zero_grad

    def note(event):
        heard.append(type(event).__name__ + ("" if getattr(event, "is_outermost", True) else "*"))

    with TorchEvents().subscribe(dict.fromkeys(KINDS, note)):
        optimizer = torch.optim.SGD(model.parameters())
        checkpoint(model, torch.ones(1, requires_grad=True), use_reentrant=True).backward()
        optimizer.step()
        optimizer.zero_grad()
    model(torch.ones(1)).backward()
    assert heard == [
        *("OptimizerMade", "ModelCalled"),
        *("ModuleEntered", "ModuleEntered*", "ModuleLeft*", "ModuleLeft"),
        *("BackwardStarted", "ModuleEntered*", "ModuleEntered*", "ModuleLeft*", "ModuleLeft*"),
        *("BackwardEnded", "UpdateStarted", "UpdateEnded", "GradientsCleared"),
    ]
    assert torch.optim.Optimizer.zero_grad is clear


def call(stream, module, *args, with_gradients=True, **kwargs):
    stream.send(events.ModuleEntered(module, args, with_gradients=with_gradients))
    stream.send(events.ModuleLeft(module, args, kwargs, with_gradients=with_gradients))


def test_the_observer_keeps_the_largest_input_as_shapes():
    stream, model = events.Events(), nn.Linear(1, 1)
    observer = Observer(stream)
    for rows in (2, 8, 4):
        call(stream, model, torch.empty(rows, 3), mask=torch.empty(rows, dtype=torch.bool))
        observer.end_step()
    seen = observer.finish()
    assert seen.largest_input == (TensorShape("float32", (8, 3)), TensorShape("bool", (8,)))
    assert seen.inputs[0] == "float32[8, 3], mask bool[8]" and seen.shapes_varied


@pytest.mark.parametrize(("is_the_trained_one", "phase"), [(True, "evaluation"), (False, None)])
def test_only_the_trained_model_is_evaluated(is_the_trained_one, phase):
    stream, phases, model = events.Events(), [], nn.Linear(1, 1)
    observer = Observer(stream, phases.append)
    call(stream, model)
    call(stream, (model if is_the_trained_one else nn.Linear(1, 1)).eval(), with_gradients=False)
    assert (phases, observer.finish().evaluation) == ([None, phase], is_the_trained_one)
