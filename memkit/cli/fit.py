"""Find how to train a model on a card. Exits with 1 if nothing fits, or if the workload fails."""

import argparse
from typing import Any

from memkit.cli.options import MODEL_HELP, TECHNIQUES, add_axis_options, count, flag_of, read_axes
from memkit.records.case import Case
from memkit.records.command import Command
from memkit.records.plan import LARGEST

_AXES = (*TECHNIQUES, "world_size", "parallelism")
_EXAMPLE = "`memkit fit --gpu l4 -- train.py --batch-size {batch}`"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memkit fit --gpu A,... [options] (--model MODEL | -- COMMAND...)"
    add = parser.add_argument
    add("--model", help=MODEL_HELP)
    add(
        "--gpu",
        required=True,
        action="append",
        metavar="A,...",
        help="such as rtx4090; several, or all, to find the smallest; see `memkit gpus`",
    )
    add("--largest", choices=LARGEST, help="what to make as large as fits (default: batch)")
    add("--seq", type=count, metavar="N", help="tokens in a sequence (default: 512, or a preset's)")
    add("--resolution", type=count, metavar="N", help="of images (default: the model's own)")
    add(
        "--min-batch",
        "--batch",
        type=count,
        metavar="N",
        help="the smallest batch that is of use; with --largest seq, the batch (default: 1)",
    )
    add("--script", metavar="FILE", help="write the first answer as a program, and confirm that")
    add("--sort", choices=["speed", "hours"], help="the fastest first; hours are a command's")
    add(
        "--steps",
        type=count,
        metavar="N",
        help="confirm a command on N steps, not on its whole job",
    )
    add("--limit", type=count, metavar="N", help="answers to find (default: 3; 1 with --script)")
    add_axis_options(parser, _AXES, lead="allow only these, ")
    add(
        "words",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="your own, as for `memkit run`, with {batch} or {seq} in place of the number",
    )


def run(options: argparse.Namespace) -> int:
    from memkit.plan.api import fit

    choices: dict[str, Any] = read_axes(options, _AXES)
    if "parallelism" in choices and max(choices.get("world_size", [1])) == 1:
        raise ValueError("--parallelism needs several cards; add them, as in --world-size 2,4,8")
    plan = fit(
        _target(options),
        options.gpu,
        limit=options.limit,
        min_batch=options.min_batch,
        seq=options.seq,
        largest=options.largest,
        sort=options.sort,
        steps=options.steps,
        script=options.script,
        **choices,
    )
    print(repr(plan))
    return 0 if plan else 1


def _target(options: argparse.Namespace) -> Case | Command:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if bool(words) == bool(options.model):
        raise ValueError(f"give either --model, or a command as in {_EXAMPLE}")
    if options.model:
        return Case(options.model, seq=options.seq, resolution=options.resolution)
    for name in (*TECHNIQUES, "parallelism", "script", "resolution"):
        if getattr(options, name) is not None:
            raise ValueError(
                f"{flag_of(name)} is for --model; a command is run as it is. To try changes on "
                "it, use `memkit run --advise`"
            )
    return Command(words)
