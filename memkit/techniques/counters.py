"""Counter layers: Linears of a byte or less a weight, which update themselves during backward.

The algorithm is that of memory-native (Kharki; MIT); the implementation is memkit's own.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from memkit.common.errors import check_count
from memkit.compat.autograd import in_place_changes
from memkit.compat.modules import Conversion, ConversionAwareModule
from memkit.techniques import counter_codes as codes
from memkit.techniques.layers import autocast_input, replace_layers
from memkit.techniques.quantization import quantizable_layers
from memkit.techniques.saving import keep_saveable

_ONE_FORWARD = (
    "a counter layer updates itself in backward, so each forward needs its backward before the "
    "next: no weight sharing, gradient accumulation or checkpointing. Evaluate under "
    "torch.no_grad() or model.eval()"
)


class CompactCounterLinear(ConversionAwareModule):
    """A weight is -1, 0 or 1 times its row's scale, and moves when its hidden counter reaches ±C.

    It has no gradient buffer and needs no optimizer. Set `update_enabled = False` to freeze it.
    """

    code_values: ClassVar[int] = 256
    state: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        C: int = 8,
        lr: float = 0.04,
        lr_scale: float = 2e-4,
        init_gain: float = 1.0,
        tile_rows: int = 0,
        local_grad_clip: float = 0.0,
        pulse_mode: str = "direct",
        act_save_bits: int = 0,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.C = in_features, out_features, C
        self.lr, self.lr_scale, self.init_gain = lr, lr_scale, init_gain
        self.tile_rows, self.local_grad_clip = tile_rows, local_grad_clip
        self.pulse_mode, self.act_save_bits = pulse_mode, act_save_bits
        self._check_settings()
        self.update_enabled = True
        self._awaited: Callable[[], object] | None = None
        shape = out_features, self._row_bytes()
        self.register_buffer("state", torch.empty(shape, dtype=torch.uint8, device=device))
        self.register_buffer("scale", self.state.new_empty(out_features, 1, dtype=torch.float32))
        self.register_parameter("bias", None)  # apply_counter_layers keeps a Linear's own
        self.reset_parameters()

    def reset_parameters(self) -> None:
        visible = self.state.new_empty(self.out_features, self.in_features).random_(3)
        self._store(slice(None), visible.mul_(2 * self.C - 1).add_(self.C - 1))
        self.scale.fill_(self.init_gain * math.sqrt(1.5 / self.in_features))

    def dense_weight(self, dtype: torch.dtype = torch.float32, rows: slice = slice(None)) -> Tensor:
        """The weights that the forward uses."""
        return codes.visible_of(self._load(rows), self.C, dtype).mul_(self.scale[rows])

    def forward(self, input: Tensor) -> Tensor:
        x = autocast_input(input)
        if not torch.is_grad_enabled():
            y = functional.linear(x, self.dense_weight(x.dtype))
        else:
            # It makes backward run even when the input needs no gradient.
            trigger = torch.empty(0, device=x.device, requires_grad=True)
            flat = _Counted.apply(x.reshape(-1, x.shape[-1]), trigger, self)
            y = flat.view(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, C={self.C}, lr={self.lr:g}"

    def _check_settings(self) -> None:
        for name in ("in_features", "out_features", "C"):
            check_count(name, getattr(self, name))
        check_count("tile_rows", self.tile_rows, least=0)
        if self.code_values < 3 * (2 * self.C - 1):
            most = (self.code_values // 3 + 1) // 2
            raise ValueError(f"{type(self).__name__} has room for C up to {most}, not {self.C}")
        if self.pulse_mode not in ("direct", "ternary"):
            raise ValueError(f"pulse_mode must be 'direct' or 'ternary', not {self.pulse_mode!r}")
        if self.act_save_bits not in (0, *range(2, 17)):
            raise ValueError(f"act_save_bits must be 0 or from 2 to 16, not {self.act_save_bits}")
        if not (self.init_gain > 0 and min(self.lr, self.lr_scale, self.local_grad_clip) >= 0):
            raise ValueError("init_gain must be positive, and no rate or clip may be negative")

    def _row_bytes(self) -> int:
        return self.in_features

    def _load(self, rows: slice) -> Tensor:
        return self.state[rows]

    def _store(self, rows: slice, values: Tensor) -> None:
        self.state[rows] = values

    def _signal(self, rows: slice, gradient: Tensor) -> Tensor:
        """What drives the counters. Here it is the gradient itself, so a clip changes both."""
        return gradient

    def _update(self, rows: slice, gradient: Tensor) -> None:
        signal, stored, scale = self._signal(rows, gradient), self._load(rows), self.scale[rows]
        if self.local_grad_clip:
            norm = torch.linalg.vector_norm(signal, dim=1, keepdim=True).clamp_(min=1e-30)
            signal.mul_((self.local_grad_clip / norm).clamp_(max=1))
        visible = codes.visible_of(stored, self.C, torch.float32)
        slope = (gradient * visible).sum(dim=1, keepdim=True) / math.sqrt(self.in_features)
        new_scale = (scale - self.lr_scale * slope).clamp_(1e-5, 10)
        if self.pulse_mode == "ternary":
            largest = signal.abs().amax(dim=1, keepdim=True)
            fires = torch.rand_like(signal).mul_(largest) < signal.abs()
            signal.sign_().mul_(largest).mul_(fires)
        pending = signal.mul_(-self.lr * self.C).addcmul_(codes.counter_of(stored, self.C), scale)
        # An overflowed gradient moves nothing, rather than becoming a code that does not exist.
        pending = codes.round_stochastically_(pending.div_(new_scale).nan_to_num_(0.0, 0.0, 0.0))
        self._store(rows, codes.encode(*carry_(visible, pending, self.C), self.C))
        scale.copy_(torch.where(slope.isfinite(), new_scale, scale))

    def _adapt_conversion(self, conversion: Conversion) -> Conversion:
        """`half()` and the like must not round the scales, whose steps are tiny."""
        own = list(self.buffers(recurse=False))

        def convert(tensor: Tensor) -> Tensor:
            result = conversion(tensor)
            keeps_dtype = result.dtype != tensor.dtype and any(tensor is buffer for buffer in own)
            return tensor.to(result.device) if keeps_dtype else result

        return convert

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_awaited": None}  # type: ignore[no-untyped-call]


class RMSCounterLinear(CompactCounterLinear):
    """Divides each row's signal by its running RMS. Train it with an lr near 3e-3."""

    v: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        rms_beta: float = 0.9,
        rms_eps: float = 1e-3,
        use_rms: bool = True,
        **settings: Any,
    ) -> None:
        if not (0 <= rms_beta < 1 and rms_eps > 0):
            raise ValueError("rms_beta must be at least 0 and below 1, and rms_eps positive")
        super().__init__(in_features, out_features, **settings)
        self.rms_beta, self.rms_eps, self.use_rms = rms_beta, rms_eps, use_rms

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.register_buffer("v", torch.zeros_like(self.scale))

    def _signal(self, rows: slice, gradient: Tensor) -> Tensor:
        if not self.use_rms:
            return gradient.clone() if self.local_grad_clip else gradient
        v = self.v[rows]
        mean = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).square_() / self.in_features
        v.lerp_(torch.where(mean.isfinite(), mean, v), 1 - self.rms_beta)
        return gradient / v.sqrt().clamp_(min=self.rms_eps)


class PackedRMSCounterLinear(RMSCounterLinear):
    """The same dynamics as RMSCounterLinear, in 6 bits a weight."""

    code_values = 64

    def _row_bytes(self) -> int:
        if self.in_features % 4:
            raise ValueError(f"packing needs in_features to be a multiple of 4: {self.in_features}")
        return self.in_features * 3 // 4

    def _load(self, rows: slice) -> Tensor:
        return codes.unpack(self.state[rows])

    def _store(self, rows: slice, values: Tensor) -> None:
        self.state[rows] = codes.pack(values)


def apply_counter_layers(
    model: nn.Module,
    kind: type[CompactCounterLinear] = RMSCounterLinear,
    *,
    ignore: Iterable[nn.Module] = (),
    **settings: Any,
) -> nn.Module:
    """Replaces each Linear by a newly initialised counter layer, for training from scratch.

    Biases stay ordinary parameters, and layers with tied weights are left alone.
    """
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in quantizable_layers(model, ignore):
        own = {"init_gain": getattr(layer, "init_gain", 1.0), "device": layer.weight.device}
        if issubclass(kind, RMSCounterLinear):
            own["lr"] = 3e-3
        counter = kind(layer.in_features, layer.out_features, **own | settings)
        counter.bias = layer.bias
        replacements[layer] = counter.train(layer.training)
    if not replacements:
        raise ValueError(f"{type(model).__name__} has no plain nn.Linear to replace")
    return keep_saveable(replace_layers(model, replacements))


def carry_(visible: Tensor, pending: Tensor, threshold: int) -> tuple[Tensor, Tensor]:
    """Moves whole thresholds into the visible value. A weight at its limit keeps its pressure."""
    steps = torch.div(pending, threshold, rounding_mode="trunc")
    saturated = visible.add_(steps).abs() > 1
    steps.masked_fill_(saturated, 0)
    counter = pending.sub_(steps, alpha=threshold).clamp_(1 - threshold, threshold - 1)
    return visible.clamp_(-1, 1), counter


class _Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trigger: Tensor, layer: CompactCounterLinear) -> Tensor:
        if layer.training and layer.update_enabled:
            # Weak, and cleared by the error, so that an abandoned forward blocks nothing for good.
            awaited, layer._awaited = layer._awaited, None
            if awaited is not None and awaited() is not None:
                raise RuntimeError(_ONE_FORWARD)
            layer._awaited = weakref.ref(ctx)
        ctx.layer, ctx.version = layer, in_place_changes(layer.state)
        bits = layer.act_save_bits
        ctx.save_for_backward(*(codes.compress_rows(x, bits) if bits else [x]))
        return functional.linear(x, layer.dense_weight(x.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None]:
        layer: CompactCounterLinear = ctx.layer
        x, *scale = ctx.saved_tensors
        if ctx.version != in_place_changes(layer.state):
            raise RuntimeError(_ONE_FORWARD)
        layer._awaited = None
        if scale:
            x = codes.expand_rows(x, scale[0], layer.in_features).to(dy.dtype)
        dx = dy.new_zeros(len(dy), layer.in_features) if ctx.needs_input_grad[0] else None
        tile = layer.tile_rows or layer.out_features
        for rows in (slice(start, start + tile) for start in range(0, layer.out_features, tile)):
            if dx is not None:
                dx.addmm_(dy[:, rows], layer.dense_weight(dy.dtype, rows))
            if layer.training and layer.update_enabled:
                layer._update(rows, (dy[:, rows].t() @ x).float())
        return dx, None, None
