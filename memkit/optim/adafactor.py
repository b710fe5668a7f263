"""Adafactor, as in AI Toolkit (MIT), which follows Transformers (Apache-2.0) and fairseq (MIT)."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT

from memkit.optim.base import Group, State, TensorwiseOptimizer, gradient_of, zeros
from memkit.optim.factored import clip_rms_, precondition_, rms


class Adafactor(TensorwiseOptimizer):
    """Keeps a row and a column of second moments for each matrix, and momentum only on request."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        stochastic_accumulation: bool = True,
        stochastic_rounding: bool = True,
        fused: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults, fused=fused, accumulates=stochastic_accumulation)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if (group["lr"] is None) != group["relative_step"]:
            raise ValueError("give either lr with relative_step=False, or relative_step=True alone")
        if group["warmup_init"] and not group["relative_step"]:
            raise ValueError("warmup_init needs relative_step=True")

    def update(self, parameter: Tensor, state: State, group: Group) -> None:
        step, rate = state["step"], group["lr"]
        if group["relative_step"]:
            rate = min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(step))
        if group["scale_parameter"]:
            rate = rms(parameter).clamp_(min=group["eps"][1]).mul_(rate)

        beta = 1 - step ** group["decay_rate"]
        change = precondition_(gradient_of(parameter), state, beta, group["eps"][0])
        clip_rms_(change, group["clip_threshold"]).mul_(rate)
        if group["beta1"] is not None:
            momentum = zeros(state, "exp_avg", change.shape, change)
            change.copy_(momentum.lerp_(change, 1 - group["beta1"]))
        if group["weight_decay"] and isinstance(rate, Tensor):
            change.addcmul_(parameter, rate, value=group["weight_decay"])
        elif group["weight_decay"]:
            change.add_(parameter, alpha=group["weight_decay"] * rate)
        self.subtract(parameter, change, group)
