"""`predict`."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from memkit.formula.configs import SIZES, NotDescribedError, bench_advice, config_of, read_settings
from memkit.formula.corrected import corrected_stages
from memkit.formula.published import published_stages
from memkit.formula.shapes import build_decoder
from memkit.formula.training import Training
from memkit.records.prediction import Prediction

FORMULAS = {"default": corrected_stages, "nanotron": published_stages}


def predict(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    hidden_size: int | None = None,
    num_attention_heads: int | None = None,
    num_key_value_heads: int | None = None,
    head_dim: int | None = None,
    num_layers: int | None = None,
    vocab_size: int | None = None,
    intermediate_size: int | None = None,
    tie_word_embeddings: bool | None = None,
    seq_len: int | None = None,
    mbs: int = 1,
    batch_accum: int = 1,
    tp: int = 1,
    pp: int = 1,
    dp: int = 1,
    zero_stage: int = 0,
    full_checkpointing: bool = False,
    formula: Literal["default", "nanotron"] = "default",
) -> Prediction:
    """One GPU's memory for a decoder in bf16, with fp32 master weights and Adam.

    `config` is a Hugging Face config: a dict, a config.json, its folder or a name on the hub. Sizes
    that are given overrule it. Without one, the decoder has Llama's layout.
    """
    sizes = {
        "hidden_size": hidden_size,
        "num_attention_heads": num_attention_heads,
        "num_key_value_heads": num_key_value_heads,
        "head_dim": head_dim,
        "num_layers": num_layers,
        "vocab_size": vocab_size,
        "intermediate_size": intermediate_size,
        "tie_word_embeddings": tie_word_embeddings,
    }
    if formula not in FORMULAS:
        raise ValueError(f"unknown formula {formula!r}; choose from {', '.join(FORMULAS)}")
    try:
        given = {name: size for name, size in sizes.items() if size is not None}
        settings = read_settings(config_of(config), given)
        missing = [name for name in SIZES if name not in settings.values]
        if missing or seq_len is None:
            instead = ", or a config" if config is None and missing else ""
            names = missing if seq_len is not None else [*missing, "seq_len"]
            raise ValueError(f"{', '.join(names)} must be given{instead}")
        training = Training(
            model=build_decoder(settings, round_head_dim=formula == "nanotron"),
            seq_len=seq_len,
            mbs=mbs,
            batch_accum=batch_accum,
            tp=tp,
            pp=pp,
            dp=dp,
            zero_stage=zero_stage,
            full_checkpointing=full_checkpointing,
        )
        return Prediction(formula, FORMULAS[formula](training), settings.notes)
    except NotDescribedError as error:
        advice = bench_advice(config, mbs, seq_len, full_checkpointing)
        raise ValueError(f"{error}. {advice}") from None
