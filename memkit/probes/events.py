"""What a step does, as typed events, and the stream that takes them to their readers.

hooks.py sends them as torch runs. A test can make them up, since this needs no torch.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from memkit.records.measurement import TensorShape

Input = tuple[tuple[str, TensorShape], ...]  # each with its keyword and a space, if it has one


def describe_input(given: Input) -> str:
    return ", ".join(f"{name}{shape}" for name, shape in given)


class ModelCalled(NamedTuple):
    """Before it is run or skipped: an outermost call, or one that a wrapper like DDP makes."""

    module: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    with_gradients: bool = True
    inputs: Input = ()  # the first few tensors
    elements: int = 0  # of all of them
    kind: object = None  # the same for calls whose work differs by their size alone

    @property
    def text(self) -> str | None:
        return describe_input(self.inputs) or None


class WorkSkipped(NamedTuple):
    """The latest call of a model, or else a backward or an update that belongs to such a one."""

    is_a_call: bool = False


class ModuleEntered(NamedTuple):
    module: Any
    args: tuple[Any, ...] = ()
    is_outermost: bool = True  # neither another module nor a backward has made the call
    with_gradients: bool = True
    is_a_models: bool = True  # a data set's transform is a module too, and stays on the host


class ModuleLeft(NamedTuple):
    module: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    output: Any = None
    is_outermost: bool = True
    with_gradients: bool = True
    is_a_models: bool = True


class BackwardStarted(NamedTuple):
    """Of the outermost only: reentrant checkpointing runs a backward inside another."""

    roots: Any = ()
    fills_gradients: bool = True  # `autograd.grad` does not, and is a part of some forward passes
    builds_graph: bool = False


class BackwardEnded(NamedTuple):
    fills_gradients: bool = True
    has_failed: bool = False


class OptimizerMade(NamedTuple):
    """Its constructor has not run yet."""


class UpdateStarted(NamedTuple):
    """A call of an optimizer's `step`, of which one training step may have several."""

    optimizer: Any
    has_closure: bool = False


class UpdateEnded(NamedTuple):
    optimizer: Any
    is_outermost: bool = True  # a subclass or a wrapper calls another's


class GradientsCleared(NamedTuple):
    """By an optimizer's `zero_grad`."""


class SavingStarted(NamedTuple):
    """Of the outermost call that gathers or writes a state."""


class SavingEnded(NamedTuple):
    pass


class BatchLoaded(NamedTuple):
    """By a DataLoader, and still on the host."""

    batches: Any  # its iterator
    batch: Any


class SizeMadeUp(NamedTuple):
    """A tensor has got this length from values that only a GPU can compute."""

    length: int


_ENDINGS = (ModuleLeft, BackwardEnded, UpdateEnded, SavingEnded)


class Events:
    """Readers nest: who subscribes first hears first that something starts, and last of its end."""

    def __init__(self, on_failure: Callable[[Exception], None] = lambda _: None) -> None:
        """`on_failure` hears of a reader's exception, before the workload gets it."""
        self.readers: dict[type, list[Callable[[Any], object]]] = {}
        self._on_failure = on_failure

    def subscribe(self, readers: Mapping[type, Callable[[Any], object]]) -> ExitStack:
        """One for each kind of event. Closing the result ends that."""
        undo = ExitStack()
        undo.callback(self._readers_changed)
        for kind, reader in readers.items():
            # A new list each time, since a reader may subscribe or leave while an event is sent.
            others = self.readers.get(kind, [])
            self.readers[kind] = [reader, *others] if kind in _ENDINGS else [*others, reader]
            undo.callback(self._remove, kind, reader)
        self._readers_changed()
        return undo

    def send(self, event: object) -> None:
        try:
            for reader in self.readers.get(type(event), ()):
                reader(event)
        except Exception as error:
            self._on_failure(error)
            raise

    def _remove(self, kind: type, reader: object) -> None:
        self.readers[kind] = [other for other in self.readers[kind] if other is not reader]

    def _readers_changed(self) -> None:
        """A source of events may start or stop."""
