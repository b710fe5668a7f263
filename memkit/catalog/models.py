"""The three ways to name a model: a preset, a Hugging Face model, or a function of the user's."""

import os
import re
from dataclasses import dataclass, replace

from memkit.common.errors import check_count

HUB_PREFIX = "hf:"
_HUB_ADDRESS = re.compile(r"(https?://)?(huggingface\.co|hf\.co)/(?P<name>[^/]+/[^/?#]+).*")
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


@dataclass(frozen=True)
class TransformerSize:
    """A model's shape, and the input that it gets unless a case names another."""

    d: int
    heads: int
    layers: int
    ff: int
    causal: bool = True
    batch: int = 1
    seq: int = 128
    vocabulary: int | None = None  # a model that has one is a GPT, and `seq` is its context

    def __post_init__(self) -> None:
        for name in ("d", "heads", "layers", "ff"):
            check_count(name, getattr(self, name))
        if self.d % self.heads:
            raise ValueError(f"d ({self.d}) must be a multiple of heads ({self.heads})")


def _gpt(vocabulary: int, context: int, layers: int, heads: int, d: int) -> TransformerSize:
    return TransformerSize(d, heads, layers, 4 * d, batch=16, seq=context, vocabulary=vocabulary)


PRESETS = {
    "transformer-500m": TransformerSize(d=1024, heads=16, layers=40, ff=4096),
    "transformer-1.2b": TransformerSize(
        d=2048, heads=16, layers=24, ff=8192, causal=False, seq=1024
    ),
    "transformer-small": TransformerSize(d=128, heads=4, layers=2, ff=1024, seq=32),
    "gpt-micro": _gpt(vocabulary=32, context=16, layers=2, heads=2, d=32),
    "gpt-tiny": _gpt(vocabulary=2048, context=128, layers=4, heads=4, d=256),
    "gpt-s512": _gpt(vocabulary=8192, context=256, layers=8, heads=8, d=512),
    "gpt-small": _gpt(vocabulary=8192, context=256, layers=12, heads=12, d=768),
}


def find_preset(model: str) -> TransformerSize:
    """The size for "transformer-500m", or for "transformer-500m:layers=80,d=2048,ff=8192"."""
    name, _, changes = model.lower().partition(":")
    if name not in PRESETS:
        raise ValueError(
            f"unknown model {model!r}; choose from {', '.join(PRESETS)}, "
            "or resize one, as in 'transformer-500m:layers=80'. If it is a Hugging Face model, "
            f"write {'hf:' + model!r}; if it is timm's, {'timm/' + model!r}; "
            "your own is 'package.module:build'"
        )
    sizes: dict[str, int] = {}
    for change in filter(None, changes.split(",")):
        if not (found := re.fullmatch(r"\s*(d|heads|layers|ff)\s*=\s*(\d+)\s*", change)):
            raise ValueError(
                f"cannot read {change!r} in {model!r}; set d, heads, layers or ff to a whole "
                f"number, as in '{name}:layers=80'"
            )
        sizes[found[1]] = int(found[2])
    return replace(PRESETS[name], **sizes)  # type: ignore[arg-type]


def model_key(text: str) -> str:
    """The name as a Case holds it."""
    text = text.strip()
    if text.lower().startswith(HUB_PREFIX):
        return _hub_key(text[len(HUB_PREFIX) :].strip())
    file, _, function = text.partition(":")
    if file.lower() == "timm" and function:
        return _hub_key(f"timm/{function}")
    if file.endswith(".py"):
        return _function_key(file, function)
    if _FUNCTION.fullmatch(text):
        return text
    try:
        find_preset(text)
    except ValueError:
        if "/" in text or text.lower().endswith(".json") or os.path.isdir(text):
            return _hub_key(text)
        raise
    return text.lower()


def is_from_hub(model: str) -> bool:
    return model.startswith(HUB_PREFIX)


def is_a_function(model: str) -> bool:
    return not is_from_hub(model) and _FUNCTION.fullmatch(model) is not None


def is_a_preset(model: str) -> bool:
    return not (is_from_hub(model) or is_a_function(model))


def _hub_key(source: str) -> str:
    if not source:
        raise ValueError("after 'hf:' comes a model's name, its folder or its config.json")
    address = _HUB_ADDRESS.fullmatch(source)
    return HUB_PREFIX + (address["name"] if address else source)


def _function_key(file: str, function: str) -> str:
    """The key of "models/net.py:build" is "models.net:build"."""
    module = os.path.relpath(file).removesuffix(".py").replace(os.sep, ".")
    if not function:
        raise ValueError(
            f"name the function in {file} that returns (model, loss), as in {file}:build; "
            "a training script is for `memkit run`"
        )
    if not _FUNCTION.fullmatch(key := f"{module}:{function}"):
        raise ValueError(
            f"Python cannot import {file} from this folder; start in its own, or put that on "
            "PYTHONPATH, and give the file a name of letters, digits and underscores"
        )
    return key
