"""Estimate a decoder's training memory by formula, at once and without torch."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from memkit.cli.options import count
from memkit.formula.api import FORMULAS, predict
from memkit.formula.configs import bench_advice
from memkit.records.case import dtype_key
from memkit.report.prediction import render_prediction

_NUMBERS = {
    "hidden_size": None,
    "num_attention_heads": None,
    "num_key_value_heads": "default: as many as attention heads",
    "head_dim": "default: hidden size / attention heads",
    "num_layers": None,
    "vocab_size": None,
    "intermediate_size": None,
    "seq_len": "tokens in a sequence, such as 4k (required)",
    "mbs": "micro-batch size (default: 1)",
    "batch_accum": "micro-batches in a step (default: 1)",
    "tp": "tensor-parallel size (default: 1)",
    "pp": "pipeline-parallel size (default: 1)",
    "dp": "data-parallel size (default: 1)",
    "zero_stage": "0 to 3 (default: 0)",
}
_AS_IN_OTHER_COMMANDS = {"seq_len": ["--seq"], "mbs": ["--batch"]}
_SWITCHES = ("tie_word_embeddings", "full_checkpointing")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        nargs="?",
        help="a config.json, its folder or a name on the hub; options overrule it",
    )
    for name, text in _NUMBERS.items():
        flags = [f"--{name.replace('_', '-')}", *_AS_IN_OTHER_COMMANDS.get(name, ())]
        add(*flags, type=count, metavar="N", help=text)
    for name in _SWITCHES:
        add(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction)
    add("--dtype", default="bf16", help="the formula has only bf16; `memkit bench` has the others")
    add("--formula", choices=FORMULAS, default="default", help="nanotron: as it was published")
    add("--format", choices=("text", "json"), default="text")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the breakdown and timeline (.png, .svg, .pdf)",
    )


def run(options: argparse.Namespace) -> int:
    if (dtype := dtype_key(options.dtype)) != "bf16":
        checkpointing = bool(options.full_checkpointing)
        advice = bench_advice(
            options.config, options.mbs or 1, options.seq_len, checkpointing, dtype
        )
        raise ValueError(f"the formula describes training in bf16, not {dtype}. {advice}")
    given = {name: getattr(options, name) for name in (*_NUMBERS, *_SWITCHES, "formula")}
    try:
        prediction = predict(options.config, **{k: v for k, v in given.items() if v is not None})
    except TypeError as error:  # a size in the config that is not a number
        raise ValueError(str(error)) from None
    if options.plot:
        from memkit.report.plots import save_figure

        save_figure(prediction.plot(), options.plot)
    if options.format == "text":
        print(render_prediction(prediction))
        return 0
    names = (
        "formula",
        "stage",
        "before_optimizer_states",
        "after_optimizer_states",
        "peak",
        "notes",
    )
    record = {name: getattr(prediction, name) for name in names}
    print(json.dumps(record | {"components": asdict(prediction.components)}, indent=1))
    return 0
