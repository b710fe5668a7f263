"""Applies the suite's options to each benchmark's `matrix`."""

import importlib.util
from dataclasses import replace

import pytest

from memkit.catalog.optimizers import find_recipe, optimizer_key
from memkit.pytest_plugin import matrices, memory_session
from memkit.records.case import with_input_size

SMALL_MODELS = {"transformer": "transformer-small:layers=1,ff=128", "gpt": "gpt-micro"}
# Few tokens, since most CPUs multiply fp16 matrices far slower than fp32 ones.
SMALL_SEQ_DIVISOR, SMALL_RANK = 128, 4


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "ahead(make, **settings): the test will measure `make(**its parameters)` with these "
        "settings, so that can start early",
    )
    chosen_optimizers(config)
    memory_session(config)


def chosen_optimizers(config):
    """The keys given to --memkit-optimizer, or None without that option."""
    if config.option.memkit_optimizer is None:
        return None
    try:
        keys = [optimizer_key(key) for key in ",".join(config.option.memkit_optimizer).split(",")]
    except ValueError as error:
        raise pytest.UsageError(f"--memkit-optimizer: {error}") from None
    for key in keys:
        package = key.partition(":")[0].partition(".")[0]
        if ":" in key and importlib.util.find_spec(package) is None:
            raise pytest.UsageError(
                f"--memkit-optimizer: no module named {package!r}; install it or set PYTHONPATH"
            )
    return list(dict.fromkeys(keys))


def is_small(config):
    default = "full" if memory_session(config).backend.capabilities.measures_vram else "small"
    return (config.option.memkit_size or default) == "small"


def pytest_generate_tests(metafunc):
    config, chosen = metafunc.config, chosen_optimizers(metafunc.config)
    if not (cases := matrices.declared_cases(metafunc, chosen)):
        return
    if not chosen and config.option.memkit_matrix != "full":
        # Compiling takes up to minutes for each optimizer and dtype while the cache is cold.
        affordable = [] if is_small(config) else ["bf16"]
        cases = [c for c in cases if c.dtype in affordable or not find_recipe(c.optimizer).compiled]
    if is_small(config):
        cases = list(dict.fromkeys(shrink(case, matrices.chosen_model(config)) for case in cases))
    matrices.parametrize(metafunc, cases)


def shrink(case, chosen_model):
    case = with_input_size(case)
    model = chosen_model or SMALL_MODELS[case.model.partition("-")[0]]
    return replace(
        case,
        model=model,
        batch=1,
        seq=None if model.startswith("gpt-") else max(2, case.seq // SMALL_SEQ_DIVISOR),
        lora_rank=case.lora_rank and SMALL_RANK,
    )


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def optimizer_of(item):
    parameters = parameters_of(item)
    return parameters["case"].optimizer if "case" in parameters else parameters.get("optimizer")


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if "memory_benchmark" in item.fixturenames]
    dropped = set()
    if (chosen := chosen_optimizers(config)) is not None:
        dropped |= {item for item in ours if optimizer_of(item) not in chosen}
    if matrices.chosen_model(config):  # the others have models of their own
        dropped |= {item for item in ours if not matrices.case_of(item)}
    if dropped:
        config.hook.pytest_deselected(items=[item for item in items if item in dropped])
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def run_ahead(request):
    """The longest first, so that no core is left with one of them at the end."""
    config, items = request.config, request.session.items
    if hasattr(config, "workerinput"):  # each pytest-xdist worker collects all, but runs its share
        return
    if not is_small(config):  # at the small size these tests skip
        for item in items:
            if mark := item.get_closest_marker("ahead"):
                workload = mark.args[0](**parameters_of(item))
                memory_session(config).run_ahead([workload], **mark.kwargs)
    cases = list(filter(None, map(matrices.case_of, items)))
    compiled = [case for case in cases if find_recipe(case.optimizer).compiled]
    memory_session(config).run_ahead([*compiled, *cases])


@pytest.fixture
def small(request):
    return is_small(request.config)
