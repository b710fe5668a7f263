"""A workload described as data, and which combinations of its axes cannot train."""

from dataclasses import dataclass, replace

from memkit.catalog.models import find_preset, is_a_preset, is_from_hub, model_key
from memkit.catalog.optimizers import find_recipe, optimizer_key
from memkit.common.errors import check_count, check_fraction
from memkit.common.words import choose, parse_count


@dataclass(frozen=True)
class Precision:
    """Names of torch dtypes."""

    weights: str
    autocast: str | None = None


DTYPES = {
    "fp32": Precision("float32"),
    "fp16": Precision("float16"),
    "bf16": Precision("bfloat16"),
    "amp-bf16": Precision("float32", autocast="bfloat16"),
    "amp-fp16": Precision("float32", autocast="float16"),
}
# Each with the package that it needs.
QUANTIZED_WEIGHTS = {"float8": "torchao", "float8-stock": "torchao", "nf4": "bitsandbytes"}
# The names of classes in memkit.techniques.
COUNTER_WEIGHTS = {
    "counter": "CompactCounterLinear",
    "counter-rms": "RMSCounterLinear",
    "counter-packed": "PackedRMSCounterLinear",
}
WEIGHTS = ("dense", *QUANTIZED_WEIGHTS, *COUNTER_WEIGHTS)
PARALLELISMS = ("ddp", "fsdp2", "tp")
DEFAULT_INPUT = 1, 512  # batch and tokens, of a model that is no preset

# As torch and Lightning name them.
_DTYPE_NAMES = {
    **{precision.weights: key for key, precision in DTYPES.items() if not precision.autocast},
    **{f"amp-{precision.autocast}": key for key, precision in DTYPES.items() if precision.autocast},
    **{"float": "fp32", "32-true": "fp32", "half": "fp16", "16-true": "fp16", "bf16-true": "bf16"},
    **{"bf16-mixed": "amp-bf16", "16-mixed": "amp-fp16", "fp16-mixed": "amp-fp16"},
}
_WEIGHTS_NAMES = {"none": "dense", "4bit": "nf4", "fp8": "float8"}
_PARALLELISM_NAMES = {"fsdp": "fsdp2", "tensor": "tp", "tensor-parallel": "tp"}


@dataclass(frozen=True)
class Built:
    """The model that a Case's name stood for."""

    name: str  # of its class
    parameters: int
    sample: str | None = None  # one input, as in "224x224 pixels", unless it is `seq` tokens alone
    frozen: tuple[str, ...] = ()  # other models that each step calls
    frozen_parameters: int = 0

    def __str__(self) -> str:
        text = f"{self.name}, {self.parameters:,} parameters"
        beside = f"; frozen beside it: {', '.join(self.frozen)}, {self.frozen_parameters:,}"
        return text + beside if self.frozen else text


def dtype_key(text: str) -> str:
    return choose("dtype", text.strip().removeprefix("torch."), DTYPES, _DTYPE_NAMES)


def weights_key(text: str) -> str:
    return choose("weights", text, WEIGHTS, _WEIGHTS_NAMES)


def parallelism_key(text: str) -> str:
    return choose("parallelism", text, PARALLELISMS, _PARALLELISM_NAMES)


@dataclass(frozen=True)
class Case:
    """One training set-up of a preset, a Hugging Face model or "package.module:build".

    `batch` and `seq` default to the preset's own, and are those of one rank.
    """

    model: str = "transformer-500m"
    optimizer: str = "adamw"
    dtype: str = "fp32"
    weights: str = "dense"
    lora_rank: int | None = None
    offload: float = 0.0
    checkpointing: bool = False
    batch: int | None = None
    seq: int | None = None
    world_size: int = 1
    parallelism: str = "ddp"
    resolution: int | None = None  # the side of an image, for a model that takes those

    def __post_init__(self) -> None:
        if str(self.dtype).startswith("torch."):  # the dtype itself, not its name
            object.__setattr__(self, "dtype", str(self.dtype))
        for name, to_key in (
            ("model", model_key),
            ("optimizer", optimizer_key),
            ("dtype", dtype_key),
            ("weights", weights_key),
            ("parallelism", parallelism_key),
        ):
            if not isinstance(value := getattr(self, name), str):
                raise TypeError(_why_not_a_name(name, value))
            object.__setattr__(self, name, to_key(value))
        for name in ("lora_rank", "batch", "seq", "resolution"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, parse_count(value))
            if value is not None:
                check_count(name, getattr(self, name))
        preset = find_preset(self.model) if is_a_preset(self.model) else None
        if self.resolution and not is_from_hub(self.model):
            raise ValueError(f"{self.model} takes a batch and a seq, and has no resolution")
        if not isinstance(self.checkpointing, bool):
            raise TypeError(f"checkpointing must be True or False, not {self.checkpointing!r}")
        check_count("world_size", self.world_size)
        if preset and preset.vocabulary and (self.seq or 0) > preset.seq:
            raise ValueError(f"seq is {self.seq}, but the context of {self.model} is {preset.seq}")
        check_fraction("offload", self.offload)
        object.__setattr__(self, "offload", float(self.offload))


def _why_not_a_name(field: str, value: object) -> str:
    if field == "model" and callable(value):
        return (
            "a Case names its model, since another process builds it: write `def build(): return "
            'model, loss` in a module, and pass "my_module:build"'
        )
    return f"{field} must be a string, not {value!r}"


def with_input_size(case: Case) -> Case:
    """The case with `batch` and `seq` filled in from its preset."""
    batch, seq = DEFAULT_INPUT
    if is_a_preset(case.model):
        preset = find_preset(case.model)
        batch, seq = preset.batch, preset.seq
    return replace(case, batch=case.batch or batch, seq=case.seq or seq)


def describe_input(case: Case, built: Built | None) -> str:
    if built and built.sample:
        return f"batch {case.batch} of {built.sample}"
    return f"{case.batch}x{case.seq} tokens"


def techniques_of(case: Case) -> list[str]:
    """Short names for what a case adds to plain training, such as ["nf4", "lora32", "ckpt"]."""
    used = {
        case.weights: case.weights != "dense",
        f"lora{case.lora_rank}": case.lora_rank,
        f"offload{case.offload:g}": case.offload,
        "ckpt": case.checkpointing,
        f"{case.parallelism}x{case.world_size}": case.world_size > 1,
    }
    return [name for name, present in used.items() if present]


def describe_case(case: Case) -> str:
    """As in "adamw, bf16 +nf4 +lora32 +ckpt"."""
    return " +".join([f"{case.optimizer}, {case.dtype}", *techniques_of(case)])


def why_unsupported(case: Case) -> str | None:
    scales_loss = case.dtype == "amp-fp16"
    if scales_loss and find_recipe(case.optimizer).steps_in_backward:
        return (
            f"{case.optimizer} steps during backward, before a GradScaler can unscale or check "
            "the gradients; use amp-bf16, or an unfused optimizer"
        )
    if case.weights in QUANTIZED_WEIGHTS and not case.lora_rank:
        return f"{case.weights} weights are frozen, so they train with LoRA only; set lora_rank"
    if case.weights in COUNTER_WEIGHTS:
        conflicts = {
            "a GradScaler (amp-fp16), whose scale they would apply": scales_loss,
            "checkpointing, which runs their forward twice": case.checkpointing,
            "LoRA, which freezes the weights": case.lora_rank,
            "offload, since they have no Linear weight to stream": case.offload,
        }
        for conflict, present in conflicts.items():
            if present:
                return f"counter layers update themselves in backward, and cannot use {conflict}"
    return _why_not_distributed(case) if case.world_size > 1 else None


def _why_not_distributed(case: Case) -> str | None:
    recipe = find_recipe(case.optimizer)
    if recipe.steps_in_backward or case.weights in COUNTER_WEIGHTS:
        return "an update during backward comes before the ranks have averaged their gradients"
    if case.offload:
        return "layer offload is for a single GPU; set offload to 0 or world_size to 1"
    if case.parallelism == "ddp":
        return None
    if case.weights != "dense":
        return f"a Case shards dense weights only; use ddp with {case.weights}"
    if case.parallelism == "tp" and case.lora_rank:
        return "LoRA's branches are not split for tensor parallelism; use fsdp2 or ddp"
    if recipe.target.startswith(("bitsandbytes", "prodigyopt", "memkit")):
        return f"{case.optimizer} cannot step sharded tensors; use one of torch's or torchao's"
    return None
