"""A transformers model from its config alone. No weights are fetched, and no remote code runs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from memkit.catalog.hub_configs import read_config
from memkit.common.errors import UnsupportedError, missing_package
from memkit.integrations.transformers import can_build, weight_initializer

Batch = dict[str, Any]

# The first that knows the config is the task.
_TASKS = (
    *("Seq2SeqLM", "SpeechSeq2Seq", "MaskedLM"),
    *("ImageTextToText", "CausalLM", "ImageClassification"),
)
_OTHERWISE = (
    "Put `memkit run` in front of your training command, or write a function that builds it"
)


def build_on_meta(source: str, dtype: torch.dtype) -> Any:
    with missing_package("transformers", needed_by="an hf: model"):
        import transformers
    settings = read_config(source)
    kind = settings.pop("model_type", None)
    if kind is None:
        raise UnsupportedError(
            f"{source} is no config of transformers, diffusers or timm. {_OTHERWISE}"
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{source} has the model type {kind!r}, which transformers {transformers.__version__} "
            "lacks. memkit never runs a repository's own code: upgrade transformers, or build the "
            "model in a workload of your own"
        )
    settings.pop("quantization_config", None)  # the Case's `weights` decides that
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    config.use_cache = config.get_text_config().use_cache = False
    builder = getattr(transformers, f"AutoModelFor{task_of(config)}")
    with torch.device("meta"):
        model = builder.from_config(config, dtype=dtype, trust_remote_code=False)
    if model.main_input_name != "pixel_values":
        _check_whole_and_trainable(source, config, model)
    model.tie_weights()  # transformers 5.0 leaves that out on the meta device
    return model.train()


def _check_whole_and_trainable(source: str, config: Any, model: Any) -> None:
    name, takes = type(model).__name__, model.main_input_name
    if type(model.config) is not type(config):
        raise UnsupportedError(f"only a part of {source}, a {name}, can be built. {_OTHERWISE}")
    is_like_whisper = takes == "input_features" and hasattr(config, "num_mel_bins")
    if takes != "input_ids" and not is_like_whisper:
        raise UnsupportedError(f"memkit cannot make the {takes} of a {name}. {_OTHERWISE}")


def task_of(config: Any) -> str:
    import transformers

    for task in _TASKS:
        if can_build(getattr(transformers, f"AutoModelFor{task}"), config) and _suits(task, config):
            return task
    raise UnsupportedError(
        f"memkit has no input for a {config.model_type} model; of transformers it knows language "
        f"models, image classifiers and Whisper. {_OTHERWISE}"
    )


def _suits(task: str, config: Any) -> bool:
    has_two_halves = bool(getattr(config, "is_encoder_decoder", False))
    if task in ("Seq2SeqLM", "SpeechSeq2Seq"):
        return has_two_halves
    if task in ("MaskedLM", "CausalLM") and has_two_halves:  # the second would be its decoder alone
        return False
    return task != "MaskedLM" or not getattr(config, "is_decoder", False)


def initializer(model: Any) -> Callable[[nn.Module], None]:
    """Each module is initialised by the innermost model that it is part of."""
    rules = {
        module: rule
        for part in model.modules()
        if (rule := weight_initializer(part))
        for module in part.modules()
    }
    return lambda module: rules[module](module)


def image_sides(model: Any, resolution: int | None) -> tuple[int, int]:
    size = resolution or getattr(model.config, "image_size", 224)
    return (size[0], size[1]) if isinstance(size, list | tuple) else (size, size)


def random_images(model: Any, batch: int, sides: tuple[int, int], device: torch.device) -> Batch:
    config = model.config
    shape = batch, getattr(config, "num_channels", 3), *sides
    images = torch.randn(shape, device=device, dtype=model.dtype)
    labels = torch.randint(config.num_labels, (batch,), device=device)
    can_stretch = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    is_other_size = can_stretch and sides != image_sides(model, None)
    more = {"interpolate_pos_encoding": True} if is_other_size else {}
    return {"pixel_values": images, "labels": labels, **more}


def audio_frames(config: Any) -> int:
    """Whisper pads every recording to one length, which its convolutions halve."""
    return int(2 * config.max_source_positions)


def random_batch(model: Any, batch: int, seq: int, device: torch.device) -> Batch:
    """Unpadded inputs with labels."""
    text = model.config.get_text_config()
    context = context_of(model.config) or seq
    # On a GPU this would be an index out of range; rotary positions have no such end.
    if seq > context and any(
        getattr(m, "num_embeddings", None) == context for m in model.modules()
    ):
        raise UnsupportedError(f"seq is {seq}, but this model's context is {context}")
    ids = torch.randint(text.vocab_size, (batch, seq), device=device)
    if model.main_input_name == "input_ids":
        return {"input_ids": ids, "labels": ids}
    shape = batch, model.config.num_mel_bins, audio_frames(model.config)
    return {"input_features": torch.randn(shape, device=device, dtype=model.dtype), "labels": ids}


def context_of(config: Any) -> int | None:
    """The longest sequence that it was made for."""
    text = config.get_text_config()
    context = getattr(text, "max_target_positions", getattr(text, "max_position_embeddings", 0))
    return context if context and context > 0 else None
