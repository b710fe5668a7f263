"""Crosses axes into cases, and names them."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from memkit.catalog.models import find_preset, is_a_preset
from memkit.common.words import choose
from memkit.records.case import Case, techniques_of, with_input_size

Row = Mapping[str, Any]  # values for some of a Case's fields


def cross(axes: Mapping[str, Any], rows: Iterable[Row] = ({},)) -> list[Case]:
    """Each of `rows` with each combination of `axes`, once. An axis is a value or several."""
    names = [choose("axis", name, [field.name for field in fields(Case)], {}) for name in axes]
    values = [_values_of(name, value) for name, value in axes.items()]
    combinations = [dict(zip(names, each, strict=True)) for each in itertools.product(*values)]
    return list(dict.fromkeys(Case(**{**each, **row}) for row in rows for each in combinations))


def _values_of(axis: str, given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    if not (values := list(given)):
        raise ValueError(f"the axis {axis} has no values; give it one, or leave it out")
    return values


def telling_rows(half: str) -> list[Row]:
    """What people try, in the order in which they do. `half` is "bf16", or "fp16" for old cards."""
    mixed = {"optimizer": "adamw-fused", "dtype": f"amp-{half}"}
    halved = {"optimizer": "adamw-fused", "dtype": half}
    lora = {**halved, "lora_rank": 16}
    return [
        mixed,
        {**mixed, "checkpointing": True},
        halved,
        {**halved, "checkpointing": True},
        {**halved, "optimizer": "adamw8bit", "checkpointing": True},
        {**halved, "optimizer": "adafactor", "checkpointing": True},
        {**halved, "checkpointing": True, "offload": 1},
        lora,
        {**lora, "checkpointing": True},
        {**lora, "checkpointing": True, "weights": "nf4"},
        {**lora, "checkpointing": True, "offload": 1},
    ]


def with_model(case: Case, model: str) -> Case:
    """A sequence that is longer than a preset's context is cut to that."""
    seq = case.seq
    if seq and is_a_preset(model) and (preset := find_preset(model)).vocabulary:
        seq = min(seq, preset.seq)
    return replace(case, model=model, seq=seq)


def case_id(case: Case, names_model: bool = True, names_input: bool = True) -> str:
    words = [case.model] if names_model else []
    words += [case.optimizer, case.dtype, *techniques_of(case)]
    if names_input:
        sized = with_input_size(case)
        words.append(f"{sized.batch}x{sized.seq}")
    if case.resolution:
        words.append(f"{case.resolution}px")
    return "-".join(words)


def short_ids(cases: Sequence[Case], names_model: bool) -> list[str]:
    """The model and the input stand in them only where they differ."""
    names_model = names_model or len({case.model for case in cases}) > 1
    names_input = len({(case.batch, case.seq) for case in cases}) > 1
    return [case_id(case, names_model, names_input) for case in cases]
