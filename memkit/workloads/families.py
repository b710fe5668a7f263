"""What a Case needs to know of each family of models."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memkit.catalog.models import HUB_PREFIX, find_preset
from memkit.common.errors import UnsupportedError
from memkit.integrations.transformers import checkpointing_method
from memkit.models import GPT, Transformer, hub
from memkit.records.case import Built, Case, with_input_size
from memkit.techniques import apply_checkpointing, use_plain_linears
from memkit.techniques.checkpointing import listed_blocks
from memkit.techniques.placement import materialize

Loss = Callable[[], Tensor]


class ModelFamily:
    """A preset, built on the meta device. `head` is neither quantized nor given LoRA."""

    model: Any
    is_built_on_host = False

    def __init__(self, case: Case, dtype: torch.dtype) -> None:
        self.case, self.dtype = with_input_size(case), dtype
        self.sample: str | None = None
        self.head: list[nn.Module] = []
        self._build(case)

    def _build(self, case: Case) -> None:
        self._size = find_preset(case.model)
        family = GPT if self._size.vocabulary else Transformer
        self.model = family.from_preset(case.model, device="meta", dtype=self.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        assert self.case.batch and self.case.seq
        return self.case.batch, self.case.seq

    def describe(self) -> Built:
        count = sum(parameter.numel() for parameter in self.model.parameters())
        return Built(type(self.model).__name__, count, self.sample)

    def without_lora(self) -> list[nn.Module]:
        return self.head

    def initializer(self) -> Callable[[Any], None]:
        return lambda module: module.reset_parameters()

    def place(self, device: torch.device, quantization: str | None, offload: float) -> nn.Module:
        """The model with its weights where they will stay."""
        return materialize(self.model, device, quantization, offload, self.initializer(), self.head)

    def place_shards(self, device: torch.device) -> None:
        from memkit.techniques import sharding  # takes a second to import

        sharding.allocate_shards(self.model, device)

    def blocks(self) -> list[nn.Module]:
        return list(listed_blocks(self.model))

    def computing(self) -> AbstractContextManager[object]:
        """In force during forward and backward."""
        return nullcontext()

    def checkpoint(self) -> None:
        apply_checkpointing(self.model)

    def split_plan(self, ranks: int) -> dict[str, str]:
        _check_divisible(ranks, self._size.heads, self._size.ff)
        styles = dict.fromkeys(("q", "k", "v", "up"), "colwise") | dict.fromkeys(
            ("o", "down"), "rowwise"
        )
        return {f"blocks.*.{name}": style for name, style in styles.items()}

    def make_loss(self, model: nn.Module, device: torch.device) -> Loss:
        if self._size.vocabulary:
            ids, targets = torch.randint(self._size.vocabulary, (2, *self.shape), device=device)
            return lambda: functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        x = torch.randn(*self.shape, self._size.d, device=device, dtype=self.dtype)
        return lambda: model(x).sum()


class HubFamily(ModelFamily):
    def _build(self, case: Case) -> None:
        self.model = hub.build_on_meta(case.model.removeprefix(HUB_PREFIX), self.dtype)
        if case.lora_rank or case.offload or case.weights != "dense":
            use_plain_linears(self.model)
        self.head = list(filter(None, [self.model.get_output_embeddings()]))
        config, takes = self.model.config, self.model.main_input_name
        if takes == "pixel_values":
            self._sides = hub.image_sides(self.model, case.resolution)
            self.sample = "{}x{} pixels".format(*self._sides)
        elif case.resolution:
            raise UnsupportedError(f"{case.model} is given no images, so it has no resolution")
        elif takes == "input_features":  # a recording's transcript is seldom as long as it may be
            self.case = replace(self.case, seq=case.seq or config.max_target_positions)
            self.sample = f"{hub.audio_frames(config)} frames of audio and {self.case.seq} tokens"

    def initializer(self) -> Callable[[Any], None]:
        by_transformers = hub.initializer(self.model)
        ours = "memkit."  # counter layers
        return lambda m: (
            m.reset_parameters() if type(m).__module__.startswith(ours) else by_transformers(m)
        )

    def checkpoint(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UnsupportedError(f"{type(self.model).__name__} has no gradient checkpointing")
        getattr(self.model, checkpointing_method(self.model))({"use_reentrant": False})

    def split_plan(self, ranks: int) -> dict[str, str]:
        config = self.model.config
        if not config.base_model_tp_plan:
            raise UnsupportedError(
                f"transformers has no tensor-parallel plan for {config.model_type}"
            )
        _check_divisible(ranks, getattr(config, "num_key_value_heads", config.num_attention_heads))
        prefix, plan = self.model.base_model_prefix, config.base_model_tp_plan
        # Layers that each rank keeps whole need no entry, since only gradients are exchanged.
        split = {name: style for name, style in plan.items() if not style.startswith("replicated")}
        return {f"{prefix}.{name}": style for name, style in split.items()}

    def make_loss(self, model: nn.Module, device: torch.device) -> Loss:
        if self.model.main_input_name == "pixel_values":
            batch = hub.random_images(self.model, self.shape[0], self._sides, device)
        else:
            batch = hub.random_batch(self.model, *self.shape, device)
        return lambda: model(**batch).loss


def _check_divisible(ranks: int, *sizes: int) -> None:
    if uneven := [size for size in sizes if size % ranks]:
        raise UnsupportedError(
            f"tensor parallelism cannot split {uneven[0]} heads or features over {ranks} ranks; "
            "choose a world_size that divides it"
        )
