"""Takes a decoder's settings from a Hugging Face config, or says why the formula does not apply."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from memkit.catalog.hub_configs import read_config
from memkit.catalog.models import HUB_PREFIX, is_from_hub, model_key
from memkit.formula.families import FAMILIES, LLAMA_KEYS, WRAPPERS, Family

SIZES = ("hidden_size", "num_attention_heads", "num_layers", "vocab_size", "intermediate_size")
_USUAL = {
    "num_key_value_heads": "as many key-value heads as attention heads",
    "head_dim": "heads that divide up the hidden size",
}
_NESTED = ("text_config", "llm_config", "language_config")
_TIED = "tie_word_embeddings"
# transformers takes either name for these.
_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
}
# A class knows only its own name for these.
_OWN_NAMES = {
    **dict.fromkeys(("n_inner", "ffn_dim", "ffn_hidden_size"), "intermediate_size"),
    **dict.fromkeys(("hidden_act", "activation_function"), "activation"),
    "num_kv_heads": "num_key_value_heads",
    "num_hidden_layers": "num_layers",
}
# Keys that give away another architecture, by a part of their name.
_SIGNS = {
    "is an encoder-decoder model": ("is_encoder_decoder",),
    "has cross-attention": ("cross_attention", "cross_layer"),
    "has latent attention": ("kv_lora_rank",),
    "has ALiBi, which fused attention does not take": ("alibi",),
    "has state-space, recurrent or convolution layers": (
        *("mamba", "ssm_", "state_size", "linear_key_head_dim", "conv_", "_cycles"),
    ),
}
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


class NotDescribedError(ValueError):
    """The formula does not apply. The message says why, and the caller adds what to do."""


@dataclass(frozen=True)
class Settings:
    """`values` has the names of `predict`'s arguments where there is one, and no None."""

    values: Mapping[str, Any]
    family: Family
    notes: tuple[str, ...] = ()


def read_settings(config: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """The class's defaults, overruled by the config, overruled by what is given."""
    text = _language_model(config)
    kind, notes = str(text.get("model_type") or ""), []
    _check_architecture(text, kind)
    if text is not config or "vision_config" in config:
        notes.append("only the language model is counted, and no vision or audio tower")
    family = FAMILIES.get(kind, Family(dict.fromkeys(LLAMA_KEYS)))
    defaults, stated = _renamed(family.defaults, _SYNONYMS), _renamed(text, _SYNONYMS)
    values = _renamed({key: stated.get(key, value) for key, value in defaults.items()}, _OWN_NAMES)
    if values.pop("multi_query", False) and not values.get("new_decoder_architecture"):
        values["num_key_value_heads"] = 1
    elif values.get("new_decoder_architecture") is False:  # such a Falcon has no groups of heads
        values["num_key_value_heads"] = None
    if text is not config:
        values[_TIED] = _is_tied(config, text, values[_TIED])
    values = {name: value for name, value in (values | dict(given)).items() if value is not None}
    if not family.gated_mlp and isinstance(values.get("hidden_size"), int):
        values.setdefault("intermediate_size", 4 * values["hidden_size"])
    if kind and kind not in FAMILIES:
        assumed = "".join(f", with {usual}" for key, usual in _USUAL.items() if key not in values)
        notes.append(f"{kind} is taken to have Llama's layout{assumed}")
    omitted = [name for name in (*SIZES, _TIED) if name not in values]
    if omitted and (named := config.get("model_type") or kind):
        flags = [
            f"--{'[no-]' if name == _TIED else ''}{name.replace('_', '-')}" for name in omitted
        ]
        raise NotDescribedError(
            f"the config leaves out {', '.join(omitted)}, for which {named} has no default that "
            f"memkit knows: give {' '.join(flags)}"
        )
    if not family.has_sdpa:
        notes.append(
            f"this is with FlashAttention; by default transformers keeps {kind}'s attention "
            "scores, which need far more"
        )
    return Settings(values, family, tuple(notes))


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}


def _language_model(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = next((config[key] for key in _NESTED if isinstance(config.get(key), Mapping)), config)
    if text is not config and (wrapper := WRAPPERS.get(str(config.get("model_type")))):
        return {"model_type": wrapper.text_model_type, **text}
    return text


def _is_tied(outer: Mapping[str, Any], text: Mapping[str, Any], of_text: Any) -> Any:
    """transformers goes by the outer config, and takes over the language model's True."""
    if not outer.get("model_type"):
        return text.get(_TIED, outer.get(_TIED, of_text))
    wrapper = WRAPPERS.get(str(outer["model_type"]))
    tied = outer.get(_TIED, wrapper.tie_word_embeddings if wrapper else text.get(_TIED))
    return tied or text.get(_TIED) or tied


def _check_architecture(config: Mapping[str, Any], kind: str) -> None:
    def has(*signs: str) -> bool:
        return any(value and sign in key for key, value in config.items() for sign in signs)

    reasons = [reason for reason, signs in _SIGNS.items() if has(*signs)]
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list) and any(t not in _ATTENTION_LAYERS for t in layer_types):
        reasons.append("has layers other than attention")
    if kind not in FAMILIES and has("expert", "moe_"):
        reasons.append("is a mixture of experts with a layout that it does not know")
    if kind and kind not in FAMILIES and config.get("hidden_act") not in ("silu", "swish"):
        reasons.append("is not among those that it knows")
    if reasons:
        raise NotDescribedError(
            "the formula describes decoders such as Llama, Mixtral and GPT-2, and "
            f"{kind or 'this model'} {reasons[0]}"
        )


def config_of(source: object) -> Mapping[str, Any]:
    if isinstance(source, Mapping | None):
        return source or {}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"config is a dict, a path or a model's name, not {type(source).__name__}")
    key = _key(source)
    if not is_from_hub(key):
        raise NotDescribedError(f"the formula needs a Hugging Face config, and {key} has none")
    return read_config(key.removeprefix(HUB_PREFIX))


def bench_advice(
    source: object, batch: int, seq: int | None, checkpointing: bool, dtype: str | None = None
) -> str:
    is_named = isinstance(source, str | os.PathLike)
    command = ["memkit", "bench", _key(source) if is_named else "config.json"]
    command += ["--batch", str(batch)]
    if seq is not None:
        command += ["--seq", str(seq)]
    if checkpointing:
        command += ["--checkpointing", "on"]
    if dtype:
        command += ["--dtype", dtype]
    first = "" if is_named else "save its config as config.json and "
    return f"To measure it instead, {first}run: {shlex.join(command)}"


def _key(source: Any) -> str:
    """A name that is neither a preset nor a function, such as "gpt2", is looked for on the hub."""
    text = os.fspath(source)
    try:
        return model_key(text)
    except ValueError:
        if not text.strip().removeprefix(HUB_PREFIX) or text.partition(":")[0].endswith(".py"):
            raise
        return HUB_PREFIX + text
