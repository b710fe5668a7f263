"""A transformers model from its config alone. No weights are fetched, and no remote code runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from memkit.catalog.hub_configs import read_config
from memkit.common.errors import UnsupportedError, missing_package
from memkit.integrations.transformers import can_build, weight_initializer

# The first that knows the config is the task.
_TASKS = ("Seq2SeqLM", "MaskedLM", "CausalLM", "ImageClassification", "ImageTextToText")


def build_on_meta(source: str, dtype: torch.dtype) -> Any:
    with missing_package("transformers", needed_by="an hf: model"):
        import transformers
    settings = read_config(source)
    kind = settings.pop("model_type", None)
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
    model.tie_weights()  # transformers 5.0 leaves that out on the meta device
    return model.train()


def task_of(config: Any) -> str:
    import transformers

    for task in _TASKS:
        if can_build(getattr(transformers, f"AutoModelFor{task}"), config) and _suits(task, config):
            return task
    raise UnsupportedError(
        f"a Case has no input for a {config.model_type} model; it knows language models and image "
        "classifiers. Write a workload, or use `memkit run`"
    )


def _suits(task: str, config: Any) -> bool:
    if task == "Seq2SeqLM":
        return bool(getattr(config, "is_encoder_decoder", False))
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


def random_batch(model: Any, batch: int, seq: int, device: torch.device) -> dict[str, Tensor]:
    """Unpadded inputs with labels. An image has the config's own size, whatever `seq` is."""
    config = model.config
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        shape = batch, getattr(config, "num_channels", 3), *sides
        images = torch.randn(shape, device=device, dtype=model.dtype)
        labels = torch.randint(config.num_labels, (batch,), device=device)
        return {"pixel_values": images, "labels": labels}
    if model.main_input_name != "input_ids":
        raise UnsupportedError(f"a Case cannot make {model.main_input_name}; use `memkit run`")
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", seq)
    # On a GPU this would be an index out of range; rotary positions have no such end.
    if seq > context and any(
        getattr(m, "num_embeddings", None) == context for m in model.modules()
    ):
        raise UnsupportedError(f"seq is {seq}, but this model's context is {context}")
    ids = torch.randint(text.vocab_size, (batch, seq), device=device)
    return {"input_ids": ids, "labels": ids}
