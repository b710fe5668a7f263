"""What the optimizers share: the loop over tensors, hooks, random numbers and checkpoints."""

import copy
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from memkit.optim.accumulation import HalfAccumulator
from memkit.optim.rounding import HALF, subtract

Group = dict[str, Any]
State = dict[str, Any]


class TensorwiseOptimizer(torch.optim.Optimizer):
    """An optimizer that updates one tensor at a time, in fp32, without a master copy.

    With `fused`, a tensor is updated during backward as soon as its gradient is ready, and the
    gradient is freed. That rules out gradient accumulation, clipping and loss scaling.
    """

    frees_gradients: ClassVar[bool] = False
    # Settings that a loaded checkpoint does not override; None for all of them.
    kept_on_load: ClassVar[tuple[str, ...] | None] = ()

    def __init__(
        self, params: ParamsT, defaults: Group, *, fused: bool, accumulates: bool = True
    ) -> None:
        self.fused, self._accumulates = fused, accumulates
        self._start_transients()
        # In the groups, so that a checkpoint carries it.
        super().__init__(params, {**defaults, "seed": torch.initial_seed()})

    def update(self, parameter: Tensor, state: State, group: Group) -> None:
        """One tensor's update. `state["step"]` already counts it."""
        raise NotImplementedError

    def check_group(self, group: Group) -> None:
        """Raises ValueError for settings that cannot work."""
        for name in ("lr", "min_lr", "lr_bump", "weight_decay"):
            if group.get(name) is not None and not group[name] >= 0:
                raise ValueError(f"{name} must not be negative, got {group[name]}")
        for beta in (*group.get("betas", ()), group.get("beta1"), group.get("beta2")):
            if beta is not None and not 0 <= beta < 1:
                raise ValueError(f"a beta must be at least 0 and below 1, got {beta}")
        if group.get("min_lr", 0) > group.get("max_lr", 0):
            raise ValueError(f"min_lr ({group['min_lr']}) is above max_lr ({group['max_lr']})")
        if not group.get("clip_threshold", 1) > 0:
            raise ValueError(f"clip_threshold must be positive, got {group['clip_threshold']}")

    def finish_step(self) -> None:
        """Called at the end of `step`."""

    def adapt_loaded(self, parameter: Tensor, state: State, group: Group) -> None:
        """Called for each tensor's state after a checkpoint has been loaded."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for parameter, group in self._members():
            self._update_if_due(parameter, group)
        self.finish_step()
        return loss

    def remove_hooks(self) -> None:
        """Detaches from the parameters. From then on `step` does all the work, unfused."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._accumulators.clear()
        self.fused = self._accumulates = False

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self.check_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise
        self._attach(len(self.param_groups) - 1)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, keeps each state tensor's dtype and shares no memory with the source."""
        own = [dict(group) for group in self.param_groups]
        # torch casts tensors only, so they pass through it in a wrapper.
        sealed = {key: _Sealed(state) for key, state in state_dict["state"].items()}
        super().load_state_dict({**state_dict, "state": sealed})
        for group, before in zip(self.param_groups, own, strict=True):
            kept = set(self.defaults) - {"seed"} if self.kept_on_load is None else self.kept_on_load
            group.update({name: before[name] for name in kept if name in before})
        for parameter, group in self._members():
            if parameter in self.state:
                self.state[parameter] = self.state[parameter].open(parameter.device)  # type: ignore[attr-defined]
                self.adapt_loaded(parameter, self.state[parameter], group)

    def seed_for(self, parameter: Tensor, purpose: int = 0) -> int:
        """Noise depends on the seed, the tensor and its step alone, so a resumed run repeats it."""
        index, position = self._places[parameter]
        step = self.state.get(parameter, {}).get("step", 0)
        key = (self.param_groups[index]["seed"], index, position, step, purpose)
        return zlib.crc32(repr(key).encode()) >> 1

    def generator_for(self, parameter: Tensor, purpose: int = 0) -> torch.Generator:
        return torch.Generator(parameter.device).manual_seed(self.seed_for(parameter, purpose))

    def descend(
        self, parameter: Tensor, direction: Tensor, rate: Tensor | float, group: Group
    ) -> None:
        """θ ← θ - rate·(direction + weight_decay·θ). `direction` is overwritten."""
        if group["weight_decay"]:
            direction.add_(parameter, alpha=group["weight_decay"])
        self.subtract(parameter, direction.mul_(rate), group)

    def subtract(self, parameter: Tensor, change: Tensor, group: Group) -> None:
        stochastic = parameter.dtype in HALF and group.get("stochastic_rounding", True)
        subtract(parameter, change, self.generator_for(parameter) if stochastic else None)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "fused": self.fused, "_accumulates": self._accumulates}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_handles" not in vars(self):  # a copy, whose parameters have no hooks yet
            self._start_transients()
            for index in range(len(self.param_groups)):
                self._attach(index)

    def _start_transients(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._accumulators: dict[Tensor, HalfAccumulator] = {}
        self._places: dict[Tensor, tuple[int, int]] = {}

    def _members(self) -> Iterator[tuple[Tensor, Group]]:
        return ((parameter, group) for group in self.param_groups for parameter in group["params"])

    def _attach(self, index: int) -> None:
        for position, parameter in enumerate(self.param_groups[index]["params"]):
            self._places[parameter] = index, position
            if parameter.requires_grad and self.fused:
                self._handles.append(
                    parameter.register_post_accumulate_grad_hook(self._in_backward)
                )
            elif parameter.requires_grad and self._accumulates and parameter.dtype in HALF:
                accumulator = HalfAccumulator(parameter, partial(self.generator_for, parameter))
                self._accumulators[parameter] = accumulator
                self._handles += accumulator.handles

    @torch.no_grad()
    def _in_backward(self, parameter: Tensor) -> None:
        # By index, because loading a checkpoint replaces the groups.
        self._update_if_due(parameter, self.param_groups[self._places[parameter][0]])

    def _update_if_due(self, parameter: Tensor, group: Group) -> None:
        if parameter.grad is None or not parameter.numel():
            return
        if parameter.grad.is_sparse or parameter.is_complex():
            raise RuntimeError(
                f"{type(self).__name__} does not support sparse or complex gradients"
            )
        state = self.state[parameter]
        state["step"] = state.get("step", 0) + 1
        with torch.autocast(parameter.device.type, enabled=False):
            self.update(parameter, state, group)
        if parameter in self._accumulators:
            self._accumulators[parameter].restart()
        if self.fused or self.frees_gradients:
            parameter.grad = None


class _Sealed:
    def __init__(self, state: State) -> None:
        self._state = state

    def open(self, device: torch.device) -> State:
        return {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else copy.copy(value)
            for name, value in self._state.items()
        }


def gradient_of(parameter: Tensor, *, finite: bool = False) -> Tensor:
    """A contiguous fp32 copy to work in. With `finite`, NaN and infinities become 0."""
    assert parameter.grad is not None
    gradient = parameter.grad.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return gradient.nan_to_num_(0.0, 0.0, 0.0) if finite else gradient


def zeros(
    state: State, name: str, shape: Any, like: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`state[name]`, created as zeros at the first update."""
    if name not in state:
        state[name] = torch.zeros(shape, dtype=dtype, device=like.device)
    return state[name]
