"""The optimizers that a case can name. To add one, add an entry to OPTIMIZERS."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from memkit.common.words import choose

LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class OptimizerRecipe:
    """`target` is "module:Class". It is imported in the worker only: some imports touch CUDA."""

    target: str
    settings: Mapping[str, object] = field(default_factory=dict)
    steps_in_backward: bool = False
    compiled: bool = False  # by torch.compile, which takes minutes while its cache is cold
    least_capability: tuple[int, int] = (0, 0)
    uses_triton: bool = False
    # From this step on, every step runs the same code, whatever the values. None if that is not
    # known. A run may end early on the strength of it, and tests/worker checks each entry.
    steps_alike_from: int | None = 2

    @property
    def package(self) -> str:
        return self.target.partition(":")[0].partition(".")[0]


def _own(name: str, **settings: object) -> OptimizerRecipe:
    return OptimizerRecipe(f"memkit.optim:{name}", settings, bool(settings.get("fused")))


def _voting(name: str, fused: bool) -> OptimizerRecipe:
    """They first vote once they have seen eight signs."""
    return replace(_own(name, fused=fused), steps_alike_from=8)


def _convrot(qtype: str, **settings: object) -> OptimizerRecipe:
    return replace(_own("AdamConvRot", eps=1e-6, qtype=qtype, **settings), uses_triton=True)


def _torchao(name: str, least_capability: tuple[int, int] = (0, 0)) -> OptimizerRecipe:
    return OptimizerRecipe(
        f"torchao.optim:{name}", compiled=True, uses_triton=True, least_capability=least_capability
    )


OPTIMIZERS = {
    "adamw": OptimizerRecipe("torch.optim:AdamW", {"eps": 1e-6, "foreach": False, "fused": False}),
    "adamw-foreach": OptimizerRecipe("torch.optim:AdamW", {"foreach": True}),
    "adamw-fused": OptimizerRecipe("torch.optim:AdamW", {"fused": True}),
    "sgd": OptimizerRecipe("torch.optim:SGD", {"momentum": 0.9}),
    "adamw8bit": OptimizerRecipe("bitsandbytes.optim:AdamW8bit", {"eps": 1e-6}),
    "paged-adamw8bit": OptimizerRecipe("bitsandbytes.optim:PagedAdamW8bit", {"eps": 1e-6}),
    # It reads values, and branches on them.
    "prodigy": OptimizerRecipe(
        "prodigyopt:Prodigy", {"lr": 1.0, "eps": 1e-6}, steps_alike_from=None
    ),
    "ao-adamw8bit": _torchao("AdamW8bit"),
    "ao-adamw4bit": _torchao("AdamW4bit"),
    # Triton has this float8 type from Ada on.
    "ao-adamwfp8": _torchao("AdamWFp8", least_capability=(8, 9)),
    "adafactor": _own("Adafactor", scale_parameter=False, relative_step=False),
    "automagic": _own("Automagic"),
    "automagic2": OptimizerRecipe("memkit.optim:Automagic2", steps_in_backward=True),
    "automagic3": _voting("Automagic3", fused=False),
    "automagic3-fused": _voting("Automagic3", fused=True),
    "automagic-experiment": _voting("AutomagicExperiment", fused=False),
    "automagic-experiment-fused": _voting("AutomagicExperiment", fused=True),
    "adamconvrot8": _convrot("convrot8"),
    "adamconvrot8-fused": _convrot("convrot8", fused=True),
    "adamconvrot4": _convrot("convrotint4"),
    "adamconvrot4-fused": _convrot("convrotint4", fused=True),
    "adamconvrot2": _convrot("convrotint2"),
    "adamconvrot2-fused": _convrot("convrotint2", fused=True),
}
_OTHER_NAMES = {
    "8bit": "adamw8bit",
    "fused-adamw": "adamw-fused",
    # As transformers' Trainer names them.
    "adamw_torch": "adamw-foreach",
    "adamw_torch_fused": "adamw-fused",
    "adamw_bnb_8bit": "adamw8bit",
    "adamw_torch_8bit": "ao-adamw8bit",
    "adamw_torch_4bit": "ao-adamw4bit",
}


def optimizer_key(text: str) -> str:
    """A known key in its own spelling, or a "package.module:Class" as it was given."""
    text = text.strip()
    if re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text):
        return text
    if re.fullmatch(r"[a-z_]\w*(\.\w+)*\.[A-Z]\w*", text):  # as Python writes a class
        return ":".join(text.rsplit(".", 1))
    own = ", or name your own as package.module:Class"
    return choose("optimizer", text, OPTIMIZERS, _OTHER_NAMES, otherwise=own)


def find_recipe(key: str) -> OptimizerRecipe:
    return OPTIMIZERS.get(key) or OptimizerRecipe(key, steps_alike_from=None)
