"""A Linear or Conv2d whose weight is fetched for each use, and never kept for backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from memkit.compat.modules import explicit_padding
from memkit.techniques.encodings import Decode, is_encoded, map_parts
from memkit.techniques.layers import autocast_input
from memkit.techniques.transfers import Receipt, Transfers


class _Matrix:
    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def input_gradient(self, shape: torch.Size, weight: Tensor, dy: Tensor) -> Tensor:
        return dy @ weight

    def weight_gradient(self, x: Tensor, shape: torch.Size, dy: Tensor) -> Tensor:
        return dy.t() @ x


class _Convolution:
    def __init__(self, layer: nn.Conv2d, padding: Any) -> None:
        self.geometry = layer.stride, padding, layer.dilation, layer.groups

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.conv2d(x, weight, bias, *self.geometry)

    def input_gradient(self, shape: torch.Size, weight: Tensor, dy: Tensor) -> Tensor:
        return conv2d_input(shape, weight, dy, *self.geometry)

    def weight_gradient(self, x: Tensor, shape: torch.Size, dy: Tensor) -> Tensor:
        return conv2d_weight(x, shape, dy, *self.geometry)


@dataclass(frozen=True)
class _Call:
    product: _Matrix | _Convolution
    decode: Decode
    transfers: Transfers
    receipt: Receipt

    def fetch(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Any:
        def load() -> tuple[Tensor, Tensor | None]:
            upload = self.transfers.upload
            values = self.decode(map_parts(weight, upload), dtype)
            return values, None if bias is None else upload(bias).to(dtype)

        return self.transfers.staged(load)


def fetched_forward(layer: Any, x: Tensor, decode: Decode, transfers: Transfers) -> Tensor:
    weight, bias = layer.weight, layer.bias
    may_differ = is_encoded(weight) or torch.is_autocast_enabled(x.device.type)
    if x.dtype != weight.dtype and not may_differ:  # a resident layer would refuse it too
        raise RuntimeError(f"the input is {x.dtype}, but the layer's weight is {weight.dtype}")
    x, receipt = autocast_input(x), Receipt()
    weight, bias = (transfers.receiver(tensor, receipt) for tensor in (weight, bias))

    def run(product: _Matrix | _Convolution, batch: Tensor) -> Tensor:
        return _Fetched.apply(batch, weight, bias, _Call(product, decode, transfers, receipt))

    # Reshaped out here: a view made inside an autograd function could not be changed in place.
    if isinstance(layer, nn.Linear):
        return run(_Matrix(), x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], layer.out_features)
    padding = layer.padding
    if layer.padding_mode != "zeros" or isinstance(padding, str):
        # The gradient functions take neither "same" nor a mode, so the input is padded first.
        mode = layer.padding_mode.replace("zeros", "constant")
        x, padding = functional.pad(x, explicit_padding(layer), mode), 0
    product = _Convolution(layer, padding)
    return run(product, x) if x.ndim != 3 else run(product, x.unsqueeze(0)).squeeze(0)


class _Fetched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        ctx.call, ctx.x_shape, ctx.bias_dtype = call, x.shape, None if bias is None else bias.dtype
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(x, weight)
        else:
            ctx.frozen = weight  # saved-tensor hooks would strip a 4-bit weight of its scales
        with call.fetch(weight, bias, x.dtype) as (values, offsets):
            return call.product.output(x, values, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        x, weight = ctx.saved_tensors if wants_weight else (None, ctx.frozen)
        dx = None
        if wants_x:
            with call.fetch(weight, None, dy.dtype) as (values, _):
                dx = call.product.input_gradient(ctx.x_shape, values, dy)
            del values  # else it would be alive beside the weight's gradient
        if not (wants_weight or wants_bias):
            return dx, None, None, None

        def gradients() -> tuple[Tensor | None, Tensor | None]:
            dw = db = None
            if x is not None:
                dw = call.product.weight_gradient(x, weight.shape, dy).to(weight.dtype)
            if wants_bias:
                db = dy.sum(dim=(0, *range(2, dy.ndim))).to(ctx.bias_dtype)
            return dw, db

        return dx, *call.transfers.delivered(gradients, call.receipt), None
