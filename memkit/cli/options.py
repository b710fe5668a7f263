"""Options that several commands share, and those that list values for a Case's fields."""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from memkit.backends.capabilities import AUTO, BACKENDS
from memkit.catalog.optimizers import optimizer_key
from memkit.common.words import parse_count
from memkit.records.case import dtype_key, parallelism_key, weights_key

_ON, _OFF = ("on", "true", "yes", "1"), ("off", "false", "no", "none", "0")
MODEL_HELP = (
    "a name, folder or config of transformers, diffusers or timm; package.module:build; or a preset"
)


def _switch(word: str) -> bool:
    if word.lower() not in (*_ON, *_OFF):
        raise ValueError(f"{word!r} is neither on nor off")
    return word.lower() in _ON


def _rank(word: str) -> int | None:
    return None if word.lower() in _OFF else parse_count(word)


def _share(word: str) -> float:
    if word.lower() in (*_ON, *_OFF):
        return float(_switch(word))
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+) ?%?", word):
        raise ValueError(f"{word!r} is not a share of the weights")
    return float(word.rstrip("%")) / (100 if word.endswith("%") else 1)


class Axis(NamedTuple):
    read: Callable[[str], Any]
    example: str


AXES = {
    "optimizer": Axis(optimizer_key, "adamw,adamw8bit"),
    "dtype": Axis(dtype_key, "amp-bf16,bf16"),
    "weights": Axis(weights_key, "dense,nf4"),
    "lora_rank": Axis(_rank, "none,16"),
    "checkpointing": Axis(_switch, "off,on"),
    "offload": Axis(_share, "0,0.5,1"),
    "batch": Axis(parse_count, "1,8"),
    "seq": Axis(parse_count, "512,4k"),
    "resolution": Axis(parse_count, "224,512"),
    "world_size": Axis(parse_count, "1,8"),
    "parallelism": Axis(parallelism_key, "ddp,fsdp2,tp"),
}
TECHNIQUES = ("optimizer", "dtype", "weights", "lora_rank", "checkpointing", "offload")


def flag_of(axis: str) -> str:
    return f"--{axis.replace('_', '-')}"


def read_axis(axis: str, text: str) -> list[Any]:
    """The values in "a,b", each once."""
    read, example = AXES[axis]
    words = [word.strip() for word in text.strip().removesuffix(",").split(",")]
    try:
        if read is parse_count and _may_be_one_number(words):
            raise ValueError(f"a comma separates values here, so one number is {''.join(words)}")
        return list(dict.fromkeys(map(read, words)))
    except ValueError as error:
        raise ValueError(
            f"cannot read {flag_of(axis)} {text}: {error}; write it as in {example}"
        ) from None


def _may_be_one_number(words: list[str]) -> bool:
    """As "1,000" and "8,192" may, and "128,256" hardly does."""
    if not re.fullmatch(r"\d{1,3},\d{3}", ",".join(words)):
        return False
    return words[1].startswith("0") or int("".join(words)).bit_count() == 1


def add_axis_options(parser: argparse.ArgumentParser, axes: Iterable[str], lead: str = "") -> None:
    for axis in axes:
        parser.add_argument(
            flag_of(axis),
            metavar="A,...",
            action="append",
            help=f"{lead}as in {AXES[axis].example}",
        )


def read_axes(options: argparse.Namespace, axes: Iterable[str]) -> dict[str, list[Any]]:
    """Those that were given. An option that is repeated adds values."""
    given = {axis: getattr(options, axis) for axis in axes}
    return {
        axis: list(dict.fromkeys(value for text in texts for value in read_axis(axis, text)))
        for axis, texts in given.items()
        if texts is not None
    }


def count(text: str) -> int:
    """The `type` of an option that takes one number, such as 4k."""
    try:
        return parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def price(text: str) -> float:
    """The `type` of an option such as "2.49", "$2.49/hr" or "2,49"."""
    found = re.fullmatch(
        r"\$? ?(\d+\.?\d*|\.\d+|\d+,\d\d?) ?\$?(?: ?/ ?h(?:r|our)?)?", text.strip()
    )
    if found is None:
        raise argparse.ArgumentTypeError(
            f"write dollars for one card and hour as in 2.49, not {text!r}"
        )
    return float(found[1].replace(",", "."))


def add_backend_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default=AUTO,
        help="where to run (default: the first of cuda, null and cpu that works)",
    )
    parser.add_argument(
        "--gpu", help="the card that the null backend plays, such as rtx4090; see `memkit gpus`"
    )


def add_policy_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance", help="a percentage, a size or both, or 0 (default: 1%%,2MiB, the larger)"
    )
    parser.add_argument(
        "--gate",
        metavar="NAME,...",
        help="gate these too: phases, a phase such as backward, reserved, host, flops, transfers",
    )
