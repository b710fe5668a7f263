"""The `matrix` mark, which gives a test a Case for each combination of its axes."""

from collections.abc import Sequence
from typing import Any

import pytest

from memkit.catalog.models import model_key
from memkit.records.case import Case
from memkit.suite.matrix import Row, cross, short_ids, with_model


def chosen_model(config: pytest.Config) -> str | None:
    try:
        given = config.option.memkit_model
        return None if given is None else model_key(given)
    except ValueError as error:
        raise pytest.UsageError(f"--memkit-model: {error}") from None


def declared_cases(
    metafunc: pytest.Metafunc, optimizers: Sequence[str] | None = None
) -> list[Case]:
    """Those of all its marks. `optimizers` take the place of an axis that lists several."""
    config, cases = metafunc.config, []
    for mark in reversed(list(metafunc.definition.iter_markers("matrix"))):
        axes = dict(mark.kwargs)
        default = axes.pop("default", None)
        try:
            if default is not None and config.option.memkit_matrix != "full":
                cases += _default_cases(axes, default)
                continue
            if optimizers and len(cross({"optimizer": axes.get("optimizer", "adamw")})) > 1:
                axes["optimizer"] = optimizers
            cases += cross(axes)
        except (TypeError, ValueError) as error:
            pytest.fail(f"the matrix of {metafunc.definition.nodeid}: {error}", pytrace=False)
    if model := chosen_model(config):
        cases = [with_model(case, model) for case in cases]
    return list(dict.fromkeys(cases))


def _default_cases(axes: dict[str, Any], rows: list[Row]) -> list[Case]:
    """An axis that a row does not mention is crossed as usual."""
    return [case for row in rows for case in cross({**axes, **row})]


def parametrize(metafunc: pytest.Metafunc, cases: Sequence[Case]) -> None:
    """With --memkit-model the ids name the model, so that they match no other model's baseline."""
    names_model = chosen_model(metafunc.config) is not None
    metafunc.parametrize("case", cases, ids=short_ids(cases, names_model))


def case_of(item: pytest.Item) -> Case | None:
    """The one that a matrix gave it."""
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) and item.get_closest_marker("matrix") else None
