"""Automagic v1 and v2: the rate rises while updates keep their sign, and falls when they flip."""

import warnings

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from memkit.optim.base import Group, State, TensorwiseOptimizer, gradient_of, zeros
from memkit.optim.factored import clip_rms_, precondition_

_HIGHEST_START, _SAFE_START = 1e-3, 1e-6
_LARGEST_CODE = 127


class _Bumping(TensorwiseOptimizer):
    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if group["lr"] > _HIGHEST_START:
            warnings.warn(
                f"lr is where Automagic starts, and {group['lr']} is too high for that; "
                f"using {_SAFE_START}",
                stacklevel=2,
            )
            group["lr"] = _SAFE_START

    def direction(self, parameter: Tensor, state: State, group: Group) -> tuple[Tensor, Tensor]:
        """The clipped update, and where its sign is the same as last time."""
        eps = group["eps"][0] if isinstance(group["eps"], tuple | list) else group["eps"]
        update = precondition_(gradient_of(parameter), state, group["beta2"], eps)
        positive = clip_rms_(update, group["clip_threshold"]) > 0
        previous = zeros(state, "last_polarity", update.shape, update, torch.bool)
        agrees = positive == previous
        previous.copy_(positive)
        return update, agrees


class Automagic(_Bumping):
    """v1: a rate for each element, kept in 8 bits. Two bytes of state for each parameter."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-6,
        min_lr: float = 1e-7,
        max_lr: float = 1e-3,
        lr_bump: float = 1e-6,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        beta2: float = 0.999,
        weight_decay: float = 0.0,
    ) -> None:
        rates = {"lr": lr, "min_lr": min_lr, "max_lr": max_lr, "lr_bump": lr_bump}
        others = {"eps": eps, "clip_threshold": clip_threshold, "beta2": beta2}
        super().__init__(params, {**rates, **others, "weight_decay": weight_decay}, fused=False)

    def update(self, parameter: Tensor, state: State, group: Group) -> None:
        update, agrees = self.direction(parameter, state, group)
        if "lr_codes" not in state:
            state["lr_codes"] = torch.full_like(update, _LARGEST_CODE, dtype=torch.int8)
            state["lr_scale"] = update.new_full((), group["lr"] / _LARGEST_CODE)
        rates = state["lr_codes"].float().mul_(state["lr_scale"])
        rates.add_(agrees.view(torch.int8).mul_(2).sub_(1), alpha=group["lr_bump"])
        rates.clamp_(group["min_lr"], group["max_lr"])
        if group["weight_decay"]:
            update.add_(parameter, alpha=group["weight_decay"])
        update.mul_(rates)

        state["avg_lr"] = rates.mean()
        state["lr_scale"] = (
            rates.max().div_(_LARGEST_CODE).clamp_(min=torch.finfo(torch.float32).tiny)
        )
        state["lr_codes"].copy_(rates.div_(state["lr_scale"]).round_())
        del rates, agrees  # rounding needs their room
        self.subtract(parameter, update, group)


class Automagic2(_Bumping):
    """v2: a rate for each tensor, always fused into backward. One byte for each parameter."""

    kept_on_load = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-6,
        min_lr: float = 1e-7,
        max_lr: float = 1e-3,
        lr_bump: float = 1e-6,
        beta2: float = 0.999,
        eps: float = 1e-30,
        clip_threshold: float = 1.0,
        weight_decay: float = 0.0,
        agreement_threshold: float = 0.5,
    ) -> None:
        defaults = {
            "lr": lr,
            "min_lr": min_lr,
            "max_lr": max_lr,
            "lr_bump": lr_bump,
            "beta2": beta2,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "weight_decay": weight_decay,
            "agreement_threshold": agreement_threshold,
        }
        super().__init__(params, defaults, fused=True)

    def update(self, parameter: Tensor, state: State, group: Group) -> None:
        update, agrees = self.direction(parameter, state, group)
        if "lr" not in state:
            state["lr"] = update.new_full((), group["lr"])
        else:
            rising = agrees.mean(dtype=torch.float32) >= group["agreement_threshold"]
            state["lr"].add_(rising.float().mul_(2).sub_(1), alpha=group["lr_bump"])
            state["lr"].clamp_(group["min_lr"], group["max_lr"])
        del agrees  # rounding needs its room
        self.descend(parameter, update, state["lr"], group)
