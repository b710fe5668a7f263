"""A configuration of a Hugging Face model as a program, which is then what the planner runs."""

import json
import os
import sys
from importlib import resources, util
from pathlib import Path

import jinja2

from memkit.catalog.models import HUB_PREFIX, is_from_hub
from memkit.catalog.optimizers import LEARNING_RATE, find_recipe
from memkit.common.errors import UnsupportedError
from memkit.common.writing import why_not_writable
from memkit.distributed.ranks import split_into_nodes
from memkit.plan.facts import ModelFacts
from memkit.plan.snippets import optimizer_settings
from memkit.records.case import COUNTER_WEIGHTS, DTYPES, Case, describe_case
from memkit.records.command import Command

ADAPTER_WIDTH = 4  # peft keeps its adapters in float32
_FROM_LIBRARIES = {"adafactor": "transformers:Adafactor"}
_IMPORTED = ("accelerate", "bitsandbytes", "memkit", "numpy", "peft", "torch", "transformers")


def check_script(file: Path, case: Case) -> None:
    """Raises before the search."""
    if not is_from_hub(case.model):
        raise ValueError(
            f"a script is written for a Hugging Face model only, and {case.model} is none; "
            "without one, each answer has the lines to add to your own"
        )
    source_of(case)
    if os.path.lexists(file):
        raise ValueError(f"{file} exists, and memkit replaces no script; name another file")
    if problem := why_not_writable(file, b""):
        raise ValueError(f"cannot write a script to {file}: {problem}; name another file")
    if file.stem in (*_IMPORTED, *sys.stdlib_module_names):
        raise ValueError(f"{file} would hide the module {file.stem}; name another file")
    if missing := [name for name in ("accelerate", "peft") if not util.find_spec(name)]:
        raise UnsupportedError(f"the script needs more packages: `pip install {' '.join(missing)}`")


def check_task(case: Case, facts: ModelFacts) -> None:
    if facts.task in (None, "SpeechSeq2Seq"):
        raise ValueError(
            f"no script is written for {case.model}, whose library has its own; find that one's "
            "batch as in `memkit fit --gpu l4 -- train.py --batch-size {batch}`, or leave out "
            "--script"
        )


def why_no_script(case: Case) -> str | None:
    if case.weights in COUNTER_WEIGHTS:
        return "counter layers discard the pretrained weights, so no script is written for them"
    return None


def source_of(case: Case) -> str:
    """What `from_pretrained` takes. A folder is absolute, so that the script runs from anywhere."""
    source = case.model.removeprefix(HUB_PREFIX)
    path = Path(source).expanduser()
    if path.is_file() and path.name != "config.json":
        raise ValueError(
            f"a script loads a model from a folder or by its name on the hub, which {source} is "
            "not; give one of those. A folder with only config.json will do for planning"
        )
    return str((path.parent if path.is_file() else path).absolute()) if path.exists() else source


def script_for(case: Case, facts: ModelFacts) -> str:
    precision, recipe = DTYPES[case.dtype], find_recipe(case.optimizer)
    module, _, name = _FROM_LIBRARIES.get(case.optimizer, recipe.target).partition(":")
    by_transformers = case.weights in ("nf4", "float8-stock") and not case.offload
    by_memkit = case.weights != "dense" and not by_transformers
    environment = jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["literal"] = _literal
    template = resources.files("memkit.plan").joinpath("train.py.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        case=case,
        facts=facts,
        source=source_of(case),
        summary=describe_case(case),
        launcher=_launcher(case.world_size),
        parallelism=case.parallelism if case.world_size > 1 else None,
        dtype=f"torch.{precision.weights}",
        compute_dtype=f"torch.{precision.autocast or precision.weights}",
        mixed_precision=case.dtype.removeprefix("amp-") if precision.autocast else "no",
        by_transformers=by_transformers,
        by_memkit=by_memkit,
        quantizes_experts=bool(facts.stacks) and case.weights == "nf4" and by_transformers,
        optimizer_module=module,
        optimizer=f"{module}.{name}",
        settings=optimizer_settings({k: v for k, v in recipe.settings.items() if k != "lr"}),
        learning_rate=recipe.settings.get("lr", LEARNING_RATE),
    )


def command_for(file: Path, case: Case, *arguments: object) -> Command:
    ranks = case.world_size if case.world_size > 1 else None
    return Command([file.absolute(), *map(str, arguments)], world_size=ranks, every_step=True)


def write_script(file: Path, text: str) -> None:
    try:
        with file.open("xb") as opened:
            opened.write(text.encode())
    except FileExistsError:
        raise ValueError(f"{file} has appeared meanwhile, and stays; name another file") from None


def _launcher(world_size: int) -> str:
    if world_size == 1:
        return "python"
    nodes, local = split_into_nodes(world_size)
    return f"torchrun {f'--nnodes {nodes} ' if nodes > 1 else ''}--nproc-per-node {local}"


def _literal(text: str) -> str:
    """Python's own escapes, in the quotes that the rest of the script has."""
    return json.dumps(text) if text.isascii() else repr(text)
