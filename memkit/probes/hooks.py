"""Turns what torch does into events. No other module sets a global hook."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from memkit.compat import patches
from memkit.compat.autograd import nested_optimizer_steps
from memkit.compat.compiler import (
    hide_from_compiler,
    is_under_compiler,
    pass_through_compiler,
)
from memkit.compat.patching import Call
from memkit.probes import events
from memkit.probes.model_calls import describe_call, is_only_a_wrapper, uses_the_card


class TorchEvents(events.Events):
    """A hook is set only while its events have a reader, so that timed steps run without any.

    Compiled code is compiled again when the hooks on modules change, so their readers stay.
    """

    def __init__(self, on_failure: Callable[[Exception], None] = lambda _: None) -> None:
        super().__init__(on_failure)
        self._set: dict[object, ExitStack] = {}
        self._outermost: nn.Module | None = None
        self.is_in_a_call = False
        self.needs_the_card = False  # for a call to be a model's
        self.forward: Callable[[events.ModelCalled, Callable[[], Any]], Any] | None = None
        self._pid = os.getpid()
        self._is_a_models = True
        self._is_saving = self._gathering_is_hooked = False
        self._in_backward = False  # on any thread, since autograd has one of its own
        hide_from_compiler(self._enter)
        hide_from_compiler(self._leave)

    def _readers_changed(self) -> None:
        calls = events.ModuleEntered, events.ModuleLeft
        sources: dict[tuple[type, ...], Callable[[], ExitStack]] = {
            calls: self._hook_modules,
            (events.ModelCalled,): self._intercept_calls,
            (*calls, events.BackwardStarted, events.BackwardEnded): lambda: patches.BACKWARD.apply(
                self._backward
            ),
            (events.UpdateStarted, events.UpdateEnded): self._hook_optimizers,
            (events.SavingStarted, events.SavingEnded): self._hook_saving,
            (events.BatchLoaded,): lambda: patches.NEXT_BATCH.apply(self._next_batch),
            (events.OptimizerMade,): lambda: patches.NEW_OPTIMIZER.apply(self._new_optimizer),
            (events.GradientsCleared,): lambda: patches.ZERO_GRAD.apply(self._zero_grad),
        }
        for kinds, start in sources.items():
            is_read = any(map(self.readers.get, kinds))
            if is_read and kinds not in self._set:
                self._set[kinds] = start()
            elif kinds in self._set and not is_read:
                self._set.pop(kinds).close()

    def _hook_modules(self) -> ExitStack:
        # torch.compile warns of global hooks; these do nothing while it traces.
        warnings.filterwarnings("ignore", message=".*when there are global hooks on modules")
        undo = ExitStack()
        undo.push(modules.register_module_forward_pre_hook(self._before))
        undo.push(
            modules.register_module_forward_hook(self._after, with_kwargs=True, always_call=True)
        )
        return undo

    def _intercept_calls(self) -> ExitStack:
        """No hook can skip a call."""
        self._pid = os.getpid()
        pass_through_compiler(self._call_model)
        return patches.MODULE_CALL.apply(self._call, mark=pass_through_compiler)

    def _call(self, run: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.is_in_a_call or self._in_backward:
            return run(module, *args, **kwargs)
        return self._call_model(run, module, args, kwargs)

    def _call_model(self, run: Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if is_under_compiler() or os.getpid() != self._pid or is_only_a_wrapper(module):
            return run(module, *args, **kwargs)
        self.is_in_a_call = True
        try:
            if self.needs_the_card and not uses_the_card(module, args, kwargs):
                self._is_a_models = False
                return run(module, *args, **kwargs)
            self.send(call := describe_call(module, args, kwargs))
            if self.forward is None:
                return run(module, *args, **kwargs)
            return self.forward(call, lambda: run(module, *args, **kwargs))
        finally:
            self.is_in_a_call, self._is_a_models = False, True

    @contextmanager
    def as_if_called(self, call: events.ModelCalled) -> Iterator[None]:
        """Sends what the hooks would for a call that is skipped."""
        self._enter(call.module, call.args)
        try:
            yield
        finally:
            self._leave(call.module, call.args, call.kwargs, None)

    def _hook_optimizers(self) -> ExitStack:
        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            has_closure = any(each is not None for each in (*args[1:], *kwargs.values()))
            self.send(events.UpdateStarted(optimizer, has_closure))

        def after(optimizer: Any, *_: object) -> None:
            self.send(events.UpdateEnded(optimizer, nested_optimizer_steps() == 1))

        # A compiled optimizer traces its step hooks, and cannot trace these.
        undo = ExitStack()
        undo.push(optimizers.register_optimizer_step_pre_hook(torch.compiler.disable(before)))
        undo.push(optimizers.register_optimizer_step_post_hook(torch.compiler.disable(after)))
        return undo

    def _before(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._enter(module, args)

    def _after(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """If forward has raised, torch leaves out the keyword arguments."""
        if not torch.compiler.is_compiling():
            self._leave(module, args, rest[0] if rest[1:] else {}, rest[-1])

    def _enter(self, module: nn.Module, args: Any) -> None:
        if is_outermost := self._outermost is None and not self._in_backward:
            self._outermost = module
        how = is_outermost, torch.is_grad_enabled(), self._is_a_models
        self.send(events.ModuleEntered(module, args, *how))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if is_outermost := module is self._outermost and not self._in_backward:
            self._outermost = None
        how = is_outermost, torch.is_grad_enabled(), self._is_a_models
        self.send(events.ModuleLeft(module, args, kwargs, output, *how))

    def _backward(self, run: Call, *args: Any, **kwargs: Any) -> Any:
        is_on_host = all(isinstance(root, Tensor) and root.is_cpu for root in args[0])
        # As a library's test of itself, at its import. A loss can be on the host too.
        is_idle = self.needs_the_card and is_on_host and not torch.cuda.memory_allocated()
        if self._in_backward or is_idle:
            return run(*args, **kwargs)
        fills_gradients, has_failed = bool(kwargs.get("accumulate_grad")), True
        self.send(events.BackwardStarted(args[0], fills_gradients, bool(args[3:] and args[3])))
        self._in_backward = True
        try:
            result, has_failed = run(*args, **kwargs), False
            return result
        finally:
            self._in_backward = False
            self.send(events.BackwardEnded(fills_gradients, has_failed))

    def _hook_saving(self) -> ExitStack:
        if not self._gathering_is_hooked:  # for good, since its module may be imported any time
            self._gathering_is_hooked = True
            patches.GATHER_STATE.apply_on_import(self._save)
        return patches.SAVE_STATE.apply(self._save)

    def _save(self, run: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_saving or self.is_in_a_call or torch.compiler.is_compiling():
            return run(*args, **kwargs)
        self.send(events.SavingStarted())
        self._is_saving = True
        try:
            return run(*args, **kwargs)
        finally:
            self._is_saving = False
            self.send(events.SavingEnded())

    def _next_batch(self, take: Call, batches: Any) -> Any:
        self.send(events.BatchLoaded(batches, batch := take(batches)))
        return batch

    def _new_optimizer(self, construct: Call, *args: Any, **kwargs: Any) -> None:
        self.send(events.OptimizerMade())
        construct(*args, **kwargs)

    def _zero_grad(self, clear: Call, *args: Any, **kwargs: Any) -> None:
        clear(*args, **kwargs)
        self._note_cleared()

    @torch.compiler.disable  # type: ignore[misc, untyped-decorator]
    def _note_cleared(self) -> None:
        self.send(events.GradientsCleared())
