"""Automagic v3 and EXPERIMENT: the elements of a group vote on its one rate."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from memkit.optim.base import Group, State, TensorwiseOptimizer, gradient_of, zeros
from memkit.optim.factored import clip_rms_, precondition_
from memkit.optim.rotation import rotate
from memkit.optim.signs import pack_bits, votes

_LARGEST_CODE = 127


class _Voting(TensorwiseOptimizer):
    """`lr` is only the starting rate, so schedulers have no effect. Call `step` even if fused."""

    frees_gradients = True
    kept_on_load = None

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        """The unclipped update, which has the gradient's signs. It may reuse the gradient."""
        raise NotImplementedError

    def update(self, parameter: Tensor, state: State, group: Group) -> None:
        gradient, limit = gradient_of(parameter, finite=True), group["clip_threshold"]
        if "lr" not in state:
            state["lr"] = gradient.new_full(
                (), min(max(group["lr"], group["min_lr"]), group["max_lr"])
            )
        update = clip_rms_(self.direction(gradient, state, group), limit).clamp_(-limit, limit)
        self._vote(parameter, update, state, group)
        self.descend(parameter, update, state["lr"], group)

    def _vote(self, parameter: Tensor, update: Tensor, state: State, group: Group) -> None:
        window, signs = _window(group), pack_bits(update > 0)
        history = zeros(state, "sign_history", (window, len(signs)), signs, torch.uint8)
        history[state.setdefault("signs_seen", 0) % window] = signs
        state["signs_seen"] += 1
        if state["signs_seen"] < window:
            return
        weights = update.abs().flatten()
        total = weights.sum()
        net = weights.mul_(votes(history, state["signs_seen"] % window, len(weights))).sum()
        tallies = self._tallies.setdefault(self._places[parameter][0], {})
        tally = torch.stack([net, total])
        tallies[tally.device] = tally + tallies.get(tally.device, 0)

    def finish_step(self) -> None:
        for index, tallies in self._tallies.items():
            group, home = self.param_groups[index], next(iter(tallies))
            net, total = torch.stack([tally.to(home) for tally in tallies.values()]).sum(dim=0)
            factor = (net / total.clamp(min=1e-30)).clamp_(-1, 1).exp_()
            for rate in (self.state[p]["lr"] for p in group["params"] if self.state.get(p)):
                rate.mul_(factor.to(rate.device)).clamp_(group["min_lr"], group["max_lr"])
        self._tallies.clear()

    def adapt_loaded(self, parameter: Tensor, state: State, group: Group) -> None:
        if "sign_history" in state and len(state["sign_history"]) != _window(group):
            del state["sign_history"], state["signs_seen"]

    def _start_transients(self) -> None:
        super()._start_transients()
        # By group and device: the weighted votes since the last `step`, and their total weight.
        self._tallies: dict[int, dict[torch.device, Any]] = {}


def _window(group: Group) -> int:
    return min(max(int(group["polarity_history"]), 2), 64)


class Automagic3(_Voting):
    """v3: a factored second moment, and `polarity_history` bits for each parameter."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-6,
        min_lr: float = 1e-8,
        max_lr: float = 1e3,
        beta2: float = 0.999,
        eps: float = 1e-30,
        clip_threshold: float = 1.0,
        weight_decay: float = 0.0,
        polarity_history: int = 8,
        fused: bool = True,
    ) -> None:
        defaults = _defaults(
            lr, min_lr, max_lr, eps, clip_threshold, weight_decay, polarity_history
        )
        super().__init__(params, {**defaults, "beta2": beta2}, fused=fused)

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        if gradient.ndim >= 2:
            return precondition_(gradient, state, group["beta2"], group["eps"])
        moment = zeros(state, "exp_avg_sq", gradient.shape, gradient)
        moment.lerp_(gradient.square(), 1 - group["beta2"])
        return gradient.mul_((moment + group["eps"]).rsqrt_())


class AutomagicExperiment(_Voting):
    """v3's vote over a full second moment, whose root is rotated and kept in 8 bits."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-6,
        min_lr: float = 1e-30,
        max_lr: float = 1e3,
        betas: tuple[float, float] = (0.0, 0.999),
        eps: float = 1e-8,
        clip_threshold: float = 1.0,
        weight_decay: float = 0.0,
        polarity_history: int = 8,
        fused: bool = True,
    ) -> None:
        defaults = _defaults(
            lr, min_lr, max_lr, eps, clip_threshold, weight_decay, polarity_history
        )
        super().__init__(params, {**defaults, "betas": betas}, fused=fused)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if group["betas"][0] != 0:
            raise ValueError(
                "betas[0] must be 0: momentum hides the sign changes that set the rate"
            )

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        beta = group["betas"][1]
        if gradient.ndim >= 2:
            root = _update_coded_root(gradient.flatten(1), state, beta).view(gradient.shape)
        else:
            moment = zeros(state, "exp_avg_sq", gradient.shape, gradient)
            root = moment.lerp_(gradient.square(), 1 - beta).sqrt()
        return gradient.div_(root.div_(math.sqrt(1 - beta ** state["step"])).add_(group["eps"]))


def _defaults(*values: float) -> Group:
    names = ("lr", "min_lr", "max_lr", "eps", "clip_threshold", "weight_decay", "polarity_history")
    return dict(zip(names, values, strict=True))


def _update_coded_root(rows: Tensor, state: State, beta: float) -> Tensor:
    """Advances the stored root of the second moment, and returns it unrounded."""
    size = next((size for size in (256, 64, 16) if rows.shape[1] % size == 0), 1)
    codes = zeros(state, "exp_avg_sq", rows.shape, rows, torch.int8)
    scale = zeros(state, "exp_avg_sq_scale", (len(rows), 1), rows)
    root = rotate(codes.float().mul_(scale), size).clamp_(min=0)
    root.square_().mul_(beta).addcmul_(rows, rows, value=1 - beta).sqrt_()
    rotated = rotate(root, size)
    largest = torch.linalg.vector_norm(rotated, math.inf, dim=1, keepdim=True)
    scale.copy_((largest / _LARGEST_CODE).masked_fill_(largest == 0, 1.0))
    codes.copy_(rotated.div_(scale).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE))
    return root
