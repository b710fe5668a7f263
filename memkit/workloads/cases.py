"""Turns a Case into a workload."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from memkit import techniques
from memkit.catalog.hub_configs import read_config
from memkit.catalog.models import HUB_PREFIX, is_a_function, is_from_hub
from memkit.common.errors import UnsupportedError
from memkit.optim.registry import build_optimizer
from memkit.records.case import (
    COUNTER_WEIGHTS,
    DTYPES,
    QUANTIZED_WEIGHTS,
    Built,
    Case,
    why_unsupported,
)
from memkit.workloads.families import HubFamily, ModelFamily
from memkit.workloads.image_models import DiffusionFamily, TimmFamily
from memkit.workloads.users_models import UsersFamily


def build_step(
    case: Case, device: torch.device, on_built: Callable[[Case, Built], None] = lambda *_: None
) -> Callable[[], None]:
    if reason := why_unsupported(case):
        raise UnsupportedError(reason)
    precision = DTYPES[case.dtype]
    dtype = getattr(torch, precision.weights)
    autocast_dtype = getattr(torch, precision.autocast) if precision.autocast else None
    if case.world_size > 1:
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group(store=store, rank=0, world_size=case.world_size)

    family = family_of(case.model)(case, dtype)
    on_built(family.case, family.describe())
    sharded = case.world_size > 1 and case.parallelism != "ddp"
    model = (_build_shards if sharded else _build_whole)(case, family, device)
    optimizer = build_optimizer(case.optimizer, _parameter_groups(model))
    # fp16's small gradients underflow without it. Disabled, it passes everything through.
    scaler = torch.amp.GradScaler(device.type, enabled=autocast_dtype is torch.float16)
    forward = family.make_loss(model, device)

    def loss() -> Tensor:  # autocast must end before backward
        with torch.autocast(device.type, dtype=autocast_dtype, enabled=autocast_dtype is not None):
            return forward()

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        with family.computing():
            scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


@functools.cache
def family_of(model: str) -> type[ModelFamily]:
    if not is_from_hub(model):
        return UsersFamily if is_a_function(model) else ModelFamily
    config = read_config(model.removeprefix(HUB_PREFIX))
    if "_class_name" in config:
        return DiffusionFamily
    return TimmFamily if "architecture" in config and "model_type" not in config else HubFamily


def _build_whole(case: Case, family: ModelFamily, device: torch.device) -> nn.Module:
    model, head = family.model, family.head
    if case.weights in COUNTER_WEIGHTS:
        kind = getattr(techniques, COUNTER_WEIGHTS[case.weights])
        techniques.apply_counter_layers(model, kind, ignore=head)
    quantization = case.weights if case.weights in QUANTIZED_WEIGHTS else None
    model = family.place(device, quantization, case.offload)
    _add_lora_and_checkpointing(case, family)
    return nn.parallel.DistributedDataParallel(model) if case.world_size > 1 else model


def _build_shards(case: Case, family: ModelFamily, device: torch.device) -> nn.Module:
    from memkit.techniques import sharding  # takes a second to import

    _add_lora_and_checkpointing(case, family)
    if case.parallelism == "tp":
        sharding.split_layers(family.model, device, family.split_plan(case.world_size))
    else:
        sharding.shard_fully(family.model, device, family.blocks())
    family.place_shards(device)
    return family.model


def _add_lora_and_checkpointing(case: Case, family: ModelFamily) -> None:
    if case.lora_rank:
        techniques.apply_lora(family.model, case.lora_rank, ignore=family.without_lora())
    if case.checkpointing:
        family.checkpoint()


def _parameter_groups(model: nn.Module) -> list[Any]:
    """One foreach operator cannot take both split and whole tensors."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    kinds = dict.fromkeys(map(type, trained))
    groups = [{"params": [p for p in trained if type(p) is kind]} for kind in kinds]
    return groups if len(groups) > 1 else trained
