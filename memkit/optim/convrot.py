"""AdamConvRot: Adam whose moments are rotated in blocks of 256 and kept in 2 to 8 bits."""

import functools
import importlib.util
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from memkit.optim import convrot_blocks
from memkit.optim.base import Group, State, TensorwiseOptimizer, zeros
from memkit.optim.convrot_blocks import BLOCK, Moment, Settings
from memkit.optim.rounding import HALF

_BITS = {"convrot8": 8, **{f"convrotint{bits}": bits for bits in range(2, 9)}}


class AdamConvRot(TensorwiseOptimizer):
    """State is bits/4 + 1/32 bytes for each parameter; small tensors keep fp32 moments.

    On CUDA a tensor's update is one Triton kernel. Elsewhere it runs in chunks of blocks.
    """

    kept_on_load = ("qtype", "min_quant_numel")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        qtype: str = "convrot8",
        adamw: bool = True,
        min_quant_numel: int = 4096,
        fused: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "adamw": adamw}
        coding = {"qtype": qtype, "min_quant_numel": min_quant_numel}
        super().__init__(
            params, {**adam, **coding, "stochastic_rounding": stochastic_rounding}, fused=fused
        )

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if group["qtype"] not in _BITS:
            raise ValueError(f"unknown qtype {group['qtype']!r}; choose from {', '.join(_BITS)}")

    def update(self, parameter: Tensor, state: State, group: Group) -> None:
        settings = Settings(
            bits=_BITS[group["qtype"]],
            lr=float(group["lr"]),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            step=state["step"],
            decoupled_decay=group["weight_decay"] if group["adamw"] else 0.0,
            coupled_decay=0.0 if group["adamw"] else group["weight_decay"],
            drops_non_finite=self.fused,
            seed=self.seed_for(parameter) if group["stochastic_rounding"] else None,
        )
        assert parameter.grad is not None
        if _is_small(parameter, group):
            return _plain_adam(parameter, parameter.grad, state, settings)
        moments = [_moment(state, name, parameter, group) for name in ("exp_avg", "exp_avg_sq")]
        weights = parameter.contiguous()
        _block_updater(parameter.device.type, parameter.dtype)(
            weights.view(-1), parameter.grad.contiguous().view(-1), *moments, settings
        )
        if weights is parameter:
            torch.autograd.graph.increment_version(parameter)  # a kernel's write goes unnoticed
        else:
            parameter.copy_(weights)

    def adapt_loaded(self, parameter: Tensor, state: State, group: Group) -> None:
        small, saved = _is_small(parameter, group), state.get("exp_avg")
        expected = (parameter.shape, True) if small else (_packed_shape(parameter, group), False)
        if saved is not None and (saved.shape, saved.is_floating_point()) != expected:
            warnings.warn(
                f"the checkpoint's moments have another width than {group['qtype']}; they restart",
                stacklevel=3,
            )
            state.clear()


def _is_small(parameter: Tensor, group: Group) -> bool:
    return parameter.ndim < 2 or parameter.numel() < group["min_quant_numel"]


def _packed_shape(parameter: Tensor, group: Group) -> tuple[int, int]:
    return math.ceil(parameter.numel() / BLOCK), BLOCK * _BITS[group["qtype"]] // 8


def _moment(state: State, name: str, parameter: Tensor, group: Group) -> Moment:
    """Zero scales make a new moment zero, whatever its bytes decode to."""
    shape = _packed_shape(parameter, group)
    codes = zeros(state, name, shape, parameter, torch.uint8)
    return codes, zeros(state, f"{name}_scale", shape[:1], parameter)


@functools.cache
def _block_updater(device_type: str, dtype: torch.dtype) -> Callable[..., object]:
    if (
        device_type == "cuda"
        and dtype in (torch.float32, *HALF)
        and importlib.util.find_spec("triton")
    ):
        from memkit.optim import convrot_kernel

        return convrot_kernel.update_blocks
    return convrot_blocks.update_blocks


def _plain_adam(parameter: Tensor, gradient: Tensor, state: State, settings: Settings) -> None:
    g = convrot_blocks.prepared_gradient(gradient, parameter, settings)
    mean = zeros(state, "exp_avg", g.shape, g).lerp_(g, 1 - settings.beta1)
    square = zeros(state, "exp_avg_sq", g.shape, g).lerp_(g.square_(), 1 - settings.beta2)
    denominator = square.sqrt().div_(settings.corrections[1]).add_(settings.eps)
    ratio = (mean / settings.corrections[0]).div_(denominator)
    convrot_blocks.descend(parameter, ratio, settings, convrot_blocks.noise_for(g.device, settings))
