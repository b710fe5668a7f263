"""A model of the user's own, named as "package.module:build"."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memkit.common.errors import BadFileError, UnsupportedError
from memkit.records.case import Case
from memkit.techniques import apply_checkpointing, apply_offload, use_plain_linears
from memkit.techniques.checkpointing import listed_blocks, repeated_blocks, use_own_checkpointing
from memkit.techniques.experts import quantize_experts
from memkit.techniques.layers import replace_layers
from memkit.techniques.offload import choose_layers, move_to_host
from memkit.techniques.quantization import quantizable_experts, quantizable_layers, quantize
from memkit.workloads.families import Loss, ModelFamily

_EXAMPLE = """
    def build():
        def loss(model, batch, seq, device):
            return model(torch.randn(batch, seq, 64, device=device)).square().mean()
        return MyNet(), loss"""
# Unlike `to(dtype)`, these leave complex buffers alone.
_CASTS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}


class UsersFamily(ModelFamily):
    """Built by its own constructor, on the host. The meta device would break many of those."""

    is_built_on_host = True

    def _make(self, case: Case) -> tuple[nn.Module, Callable[..., Any]]:
        return _model_and_loss(case.model)

    def _build(self, case: Case) -> None:
        self._name = case.model
        self.model, self._loss = self._make(case)
        getattr(self.model, _CASTS[self.dtype])().train()
        if self.dtype is not torch.float32:
            self.model.register_forward_pre_hook(self._cast_inputs, with_kwargs=True)
        if case.lora_rank or case.offload or case.weights != "dense":
            use_plain_linears(self.model)
        output_layer = getattr(self.model, "get_output_embeddings", lambda: None)()
        self.head = [] if output_layer is None else [output_layer]
        if case.lora_rank or case.weights != "dense":
            self._check_for_linear_layers()

    def place(self, device: torch.device, quantization: str | None, offload: float) -> nn.Module:
        """The device holds only one dense layer at a time of those that it will not keep."""
        offloaded = set(choose_layers(self.model, offload))
        if offload and not choose_layers(self.model, 1):
            raise UnsupportedError(f"{self._name} has no plain nn.Linear or nn.Conv2d to offload")
        if quantization:
            for experts in quantizable_experts(self.model, quantization):
                quantize_experts(experts.to(device))
            replacements = {}
            for dense in quantizable_layers(self.model, self.head):
                layer = replacements[dense] = quantize(dense.to(device), quantization)
                if dense in offloaded:
                    move_to_host(layer, pin=device.type == "cuda")
            self.model = replace_layers(self.model, replacements)
        return apply_offload(self.model, device, offload) if offload else self.model.to(device)

    def place_shards(self, device: torch.device) -> None:
        """FSDP2 has moved them there, block by block."""

    def blocks(self) -> list[nn.Module]:
        return repeated_blocks(self.model) or list(listed_blocks(self.model))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Tensors that the user's code makes get the weights' dtype, in recomputation too."""
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def checkpoint(self) -> None:
        if use_own_checkpointing(self.model):
            return
        if not (blocks := self.blocks()):
            raise UnsupportedError(
                f"{self._name} has no repeated blocks to checkpoint; keep them in an nn.ModuleList "
                "or an nn.Sequential"
            )
        apply_checkpointing(self.model, blocks)

    def split_plan(self, ranks: int) -> dict[str, str]:
        raise UnsupportedError(
            f"memkit cannot tell how to split the layers of {self._name}; use fsdp2 or ddp, or "
            "`memkit run` on a script that splits them"
        )

    def make_loss(self, model: nn.Module, device: torch.device) -> Loss:
        def loss() -> Tensor:
            value = self._loss(model, *self.shape, device)
            if not isinstance(value, Tensor) or value.numel() != 1:
                found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise BadFileError(
                    f"the loss of {self._name} returned {found}; it must return one number as a "
                    "tensor, such as `output.loss` or `errors.mean()`"
                )
            return value

        return loss

    def _cast_inputs(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        def cast(value: Any) -> Any:
            is_wide = isinstance(value, Tensor) and value.dtype is torch.float32
            return value.to(self.dtype) if is_wide else value

        return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}

    def _check_for_linear_layers(self) -> None:
        if not quantizable_layers(self.model, self.head):
            raise UnsupportedError(f"{self._name} has no plain nn.Linear to quantize or give LoRA")


def _model_and_loss(name: str) -> tuple[nn.Module, Callable[..., Any]]:
    built = _import_function(name)()
    if isinstance(built, tuple | list) and len(built) == 2:
        model, loss = built
        if isinstance(model, nn.Module) and callable(loss) and not isinstance(loss, nn.Module):
            return model, loss
        found = f"({type(model).__name__}, {type(loss).__name__})"
    else:
        found = type(built).__name__
    raise BadFileError(
        f"{name} returned {found}; it must return a model, and a function "
        f"loss(model, batch, seq, device) that makes its own input:\n{_EXAMPLE}"
    )


def _import_function(name: str) -> Callable[[], Any]:
    module_name, _, path = name.partition(":")
    # `python -m` puts the working folder first, but the `memkit` and `pytest` commands do not.
    sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # something that it imports is missing
        raise BadFileError(
            f"there is no module {module_name!r} here; start in its folder, or set PYTHONPATH"
        ) from None
    for part in path.split("."):
        if not hasattr(found, part):
            raise BadFileError(f"{module_name} has no {path!r}; write one like this:\n{_EXAMPLE}")
        found = getattr(found, part)
    return found
