"""Splits a model on the meta device over the ranks of the default process group."""

from collections.abc import Iterable, Mapping

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel

from memkit.common.errors import UnsupportedError
from memkit.compat.modules import own_parameters

_STYLES = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}


def shard_fully(model: nn.Module, device: torch.device, blocks: Iterable[nn.Module]) -> None:
    """FSDP2, with a group for each block and one for the rest."""
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    for part in [*blocks, model]:
        fully_shard(part, mesh=mesh)


def split_layers(model: nn.Module, device: torch.device, plan: Mapping[str, str]) -> None:
    """Tensor parallelism. `plan` gives "colwise" or "rowwise" for patterns of layer names."""
    if unknown := set(plan.values()) - set(_STYLES):
        raise UnsupportedError(
            f"this model's tensor-parallel plan needs {', '.join(sorted(unknown))}; a Case splits "
            "by columns and rows only. Use `memkit run --world-size`"
        )
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    parallel.parallelize_module(model, mesh, {name: _STYLES[s]() for name, s in plan.items()})


@torch.no_grad()
def allocate_shards(model: nn.Module, device: torch.device) -> None:
    """Values only need to be finite, since one rank alone trains nothing."""
    owners: dict[object, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                owners.setdefault(parameter, []).append((module, name))
    model.to_empty(device=device)
    for (first, name), *others in owners.values():  # `to_empty` unties what is not sharded
        for module, other_name in others:
            own_parameters(module)[other_name] = own_parameters(first)[name]
    for tensor in [*model.parameters(), *model.buffers()]:
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if local.is_floating_point():
            local.normal_(std=0.02)
        else:
            local.zero_()
