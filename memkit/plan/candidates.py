"""The configurations to try, least invasive first, and what each needs at the very least."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from memkit.catalog.gpus import GpuProfile
from memkit.catalog.optimizers import find_recipe
from memkit.plan.facts import ModelFacts
from memkit.plan.hardware import listed
from memkit.records.case import DTYPES, Case, why_unsupported
from memkit.records.plan import ORDER

_FIRST_SM_WITH_BF16 = 80
_LADDERS: dict[str, Sequence[Any]] = {
    "checkpointing": (False, True),
    "dtype": ("fp32", "amp-bf16", "bf16"),
    "optimizer": ("adamw8bit", "adafactor", "adamconvrot4-fused"),
    "lora_rank": (None, 16),
    "weights": ("dense", "float8", "nf4"),
    "offload": (0.0, 1.0),
}
# Neither float8 nor offload reaches experts, and a branch for each of them adds up.
_LADDERS_WITH_EXPERTS = _LADDERS | {
    "lora_rank": (None, 16, 4),
    "weights": ("dense", "nf4"),
    "offload": (0.0,),
}
_BYTES_OF_A_CODE = {"float8": 1.0, "float8-stock": 1.0, "nf4": 0.5}
# For each parameter: tensors in its own dtype, and bytes besides. Any other counts as having none.
_STATE = {
    **dict.fromkeys(("adamw", "adamw-foreach", "adamw-fused"), (2, 0)),
    "sgd": (1, 0),
    "adamw8bit": (0, 2),
    "adamconvrot4-fused": (0, 1),
}


def candidates(
    case: Case,
    card: GpuProfile,
    choices: Mapping[str, Any],
    has_experts: bool = False,
    objection: Callable[[Case], str | None] = lambda case: None,
) -> list[Case]:
    """Ordered by the last axis of ORDER, then by the one before it, and so on."""
    if unknown := set(choices) - set(ORDER):
        raise TypeError(f"fit has no choice {min(unknown)!r}; it searches {', '.join(ORDER)}")
    ladders = _LADDERS_WITH_EXPERTS if has_experts else _LADDERS
    values = {axis: _values(case, card, axis, choices, ladders[axis]) for axis in ORDER}
    every = [
        replace(case, **dict(zip(reversed(ORDER), row, strict=True)))
        for row in itertools.product(*(values[axis] for axis in reversed(ORDER)))
    ]
    objections = {c: why_unsupported(c) or _why_not_searched(c) or objection(c) for c in every}
    if not (possible := [found for found in every if not objections[found]]):
        raise ValueError(f"nothing within these constraints can train: {objections[every[0]]}")
    return [c for c in possible if _is_worth_a_run(c, case, values, choices)] or possible


def _values(
    case: Case, card: GpuProfile, axis: str, choices: Mapping[str, Any], ladder: Sequence[Any]
) -> list[Any]:
    """What the user allows; by default the case's own value, and then the more frugal ones."""
    if axis in choices:
        allowed = listed(axis, choices[axis])
        return list(dict.fromkeys(getattr(replace(case, **{axis: v}), axis) for v in allowed))
    own = getattr(case, axis)
    if axis == "dtype" and card.sm < _FIRST_SM_WITH_BF16:
        ladder = ("fp32", "amp-fp16")
    elif axis == "dtype" and own == "amp-fp16":
        ladder = ("fp32", "amp-fp16", "bf16")
    if own in ladder:
        return list(ladder[ladder.index(own) :])
    return [own, *{"optimizer": ladder, "offload": ladder[1:]}.get(axis, ())]


def _why_not_searched(case: Case) -> str | None:
    if case.offload and not case.lora_rank:
        return "offload is searched with LoRA only, or the optimizer would run on the host"
    return None


def _is_worth_a_run(
    found: Case, case: Case, values: Mapping[str, list[Any]], choices: Mapping[str, Any]
) -> bool:
    """Leaves out what nobody would choose, unless the user listed it."""
    # LoRA's optimizer state is too small for another optimizer to help.
    if found.lora_rank and "optimizer" not in choices and found.optimizer != case.optimizer:
        return False
    drastic = (found.weights, found.offload) != (case.weights, case.offload)
    return not (drastic and "dtype" not in choices and found.dtype != values["dtype"][-1])


def least_memory(case: Case, facts: ModelFacts, adapter_width: int | None = None) -> int:
    """Weights, gradients and optimizer state. Of LoRA's branches only the experts' are large."""
    width = 4 if DTYPES[case.dtype].weights == "float32" else 2
    weights = _weights(case, facts, width)
    if case.lora_rank:
        trained, each = case.lora_rank * facts.in_experts_lora, adapter_width or width
        weights += each * trained
    else:
        trained, each = (facts.total if case.weights == "dense" else 0), width
    copies, extra = _STATE.get(case.optimizer, (0, 0))
    state = trained * (each * copies + extra)
    gradients = 0 if find_recipe(case.optimizer).steps_in_backward else trained * each
    # Forward keeps every stack of experts with its update added, until backward makes gradients.
    updated = width * facts.in_experts if case.lora_rank and not case.checkpointing else 0
    shards = 1 if case.parallelism == "ddp" else case.world_size
    return (weights + state) // shards + max(gradients // shards, updated)


def _weights(case: Case, facts: ModelFacts, width: int) -> int:
    code = width if case.weights == "dense" else _BYTES_OF_A_CODE.get(case.weights, 0)
    layers = facts.in_layers * (0 if case.offload else code)
    experts = facts.in_experts * (code if case.weights == "nf4" else width)
    return int(layers + experts + width * (facts.total - facts.in_layers - facts.in_experts))
