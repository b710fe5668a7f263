"""Layer offload: weights stay in pinned host memory, and visit the GPU for each use."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from memkit.common.errors import check_count, check_fraction
from memkit.compat.modules import convert_tensors, override_conversion, restore_conversion
from memkit.techniques.encodings import Move, decode, decode_float8, is_encoded, map_parts
from memkit.techniques.layers import is_stock, weight_owners
from memkit.techniques.products import fetched_forward
from memkit.techniques.quantization import Float8Forward, set_weight
from memkit.techniques.transfers import StreamedTransfers, Transfers

_MARK = "_is_offloaded"


def apply_offload(
    model: nn.Module,
    device: torch.device | str,
    fraction: float = 1.0,
    *,
    ignore: Iterable[nn.Module] = (),
    seed: int = 0,
    depth: int = 4,
) -> nn.Module:
    """Offloads each Linear and Conv2d with probability `fraction`, and moves the rest to `device`.

    Start from a model on the CPU, and it is never on the GPU whole. The GPU holds the last `depth`
    weights. A second call does nothing.
    """
    check_count("depth", depth, least=2)
    layers = choose_layers(model, fraction, seed, ignore)
    if getattr(model, _MARK, False):
        return model
    target = torch.empty(0, device=device).device  # a bad device fails before anything changes
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("the model is on the meta device; load its weights on the CPU first")
    rings = _Rings(depth)
    for layer in layers:
        move_to_host(layer, pin=target.type == "cuda")
        _Streamed(layer, rings, target).attach()
    setattr(model, _MARK, True)
    return model.to(target)


def remove_offload(model: nn.Module) -> nn.Module:
    """Undoes `apply_offload`. The whole model, adapters included, ends in pageable CPU memory."""
    for module in model.modules():
        vars(module).pop(_MARK, None)
        if isinstance(streamed := vars(module).get("forward"), _Streamed):
            streamed.rings.close()
            streamed.detach()
            move_to_host(module, pin=False)
    model.to("cpu")
    torch.cuda.empty_cache()
    return model


def choose_layers(
    model: nn.Module, fraction: float, seed: int = 0, ignore: Iterable[nn.Module] = ()
) -> list[nn.Module]:
    """One draw for each layer, so the share of bytes is `fraction` on average only."""
    check_fraction("fraction", fraction)
    draw = random.Random(seed).random
    return [m for m in weight_owners(model, ignore) if _can_stream(m) and draw() < fraction]


def compute_device(layer: Any) -> torch.device:
    """Where the layer's input and output are."""
    return layer.forward.device if isinstance(layer.forward, _Streamed) else layer.weight.device


def move_to_host(layer: nn.Module, pin: bool, dtype: torch.dtype | None = None) -> None:
    """Dense parameters stay the same objects, so an optimizer that has them stays valid."""
    for parameter in list(layer.parameters(recurse=False)):
        if is_encoded(parameter):
            set_weight(layer, map_parts(parameter, lambda part: _on_host(part, pin)))
            continue
        gradient, parameter.grad = parameter.grad, None
        parameter.data = _on_host(parameter.data, pin, dtype)
        if gradient is not None:
            parameter.grad = _on_host(gradient, False, dtype)


def _on_host(tensor: Tensor, pin: bool, dtype: torch.dtype | None = None) -> Tensor:
    if tensor.is_cpu and tensor.is_pinned() == pin and dtype in (None, tensor.dtype):
        return tensor
    try:
        room = torch.empty_like(tensor, dtype=dtype, device="cpu", pin_memory=pin)
    except RuntimeError:  # the system's limit on pinned memory; pageable memory is only slower
        room = torch.empty_like(tensor, dtype=dtype, device="cpu")
    return room.copy_(tensor)


def _can_stream(layer: Any) -> bool:
    """A layer with a forward of its own stays resident, since streaming would bypass it."""
    bitsandbytes = sys.modules.get("bitsandbytes.nn")
    if bitsandbytes is not None and is_stock(layer, bitsandbytes.Linear4bit):
        return is_encoded(layer.weight)
    known = is_stock(layer, nn.Linear) or is_stock(layer, nn.Conv2d)
    return known or isinstance(layer.forward, Float8Forward)


class _Rings:
    """One model's streams and slots, made for each device on first use."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._open: dict[torch.device, StreamedTransfers] = {}

    def on(self, device: torch.device) -> Transfers:
        if device.type == "cpu":
            return Transfers()
        if device not in self._open:
            self._open[device] = StreamedTransfers(device, self.depth)
        return self._open[device]

    def wait(self, *_: object) -> None:
        """Needed before the host changes a weight that an upload may be reading."""
        for device in self._open:
            torch.cuda.synchronize(device)

    def close(self) -> None:
        self.wait()
        self._open.clear()

    def __reduce__(self) -> tuple[type[_Rings], tuple[int]]:
        return _Rings, (self.depth,)


class _Streamed:
    """The forward of an offloaded layer."""

    def __init__(self, layer: Any, rings: _Rings, device: torch.device) -> None:
        self.layer, self.rings, self.device = layer, rings, device
        self.replaced = vars(layer).get("forward")

    def attach(self) -> None:
        self.layer.forward = self
        override_conversion(self.layer, self.convert)
        self.hooks = [
            self.layer.register_load_state_dict_pre_hook(self.rings.wait),
            self.layer.register_forward_pre_hook(_keep_being_called),
        ]

    def detach(self) -> None:
        del self.layer.forward
        restore_conversion(self.layer)
        if self.replaced is not None:
            self.layer.forward = self.replaced
        for hook in self.hooks:
            hook.remove()

    def __call__(self, input: Tensor) -> Tensor:
        decoder = decode_float8 if isinstance(self.replaced, Float8Forward) else decode
        return fetched_forward(self.layer, input, decoder, self.rings.on(input.device))

    def convert(self, change: Move, recurse: bool = True) -> nn.Module:
        """Behind `to`, `cuda` and `half`: a new dtype reaches the weights, but no device does."""
        if recurse:
            for child in self.layer.children():
                convert_tensors(child, change)
        dense = [p for p in self.layer.parameters(recurse=False) if not is_encoded(p)]
        before = torch.empty(0, dtype=dense[0].dtype if dense else None, device=self.device)
        after = change(before)
        self.device = after.device
        if after.dtype != before.dtype:
            move_to_host(self.layer, after.is_cuda, after.dtype)
        return self.layer


def _keep_being_called(layer: nn.Module, args: object) -> None:
    """In inference nn.TransformerEncoderLayer bypasses its layers, unless one has a hook."""
