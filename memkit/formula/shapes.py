"""Works out a decoder's shape from its settings, and refuses an impossible one."""

from collections.abc import Mapping
from typing import Any

from memkit.common.errors import check_count
from memkit.formula.configs import NotDescribedError, Settings
from memkit.formula.decoder import Decoder, Experts

_MOST_LAYERS = 100_000  # each is counted by itself


def build_decoder(settings: Settings, *, round_head_dim: bool) -> Decoder:
    values, family = settings.values, settings.family
    width, heads = _count(values, "hidden_size"), _count(values, "num_attention_heads")
    if "head_dim" not in values and (width < heads or (width % heads and not round_head_dim)):
        raise ValueError(
            f"hidden_size ({width}) must be divisible by num_attention_heads ({heads}), "
            "unless head_dim is given"
        )
    if values.get("word_embed_proj_dim", width) != width:
        raise NotDescribedError("the formula has no embeddings of another width than the layers'")
    layers, tied = _count(values, "num_layers"), values.get("tie_word_embeddings", False)
    if layers > _MOST_LAYERS:
        raise ValueError(f"num_layers must be at most {_MOST_LAYERS}, not {layers}")
    if not isinstance(tied, bool):
        raise TypeError(f"tie_word_embeddings must be True or False, not {tied!r}")
    mlp_width, positions, longest = _count(values, "intermediate_size"), 0, None
    if family.spare_positions is not None:
        longest = _count(values, "max_position_embeddings")
        positions = longest + family.spare_positions
    return Decoder(
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=_count(values, "num_key_value_heads", heads),
        head_dim=_count(values, "head_dim", width // heads),
        num_layers=layers,
        vocab_size=_count(values, "vocab_size"),
        intermediate_size=mlp_width,
        tie_word_embeddings=tied,
        gated_mlp=family.gated_mlp,
        activation=str(values.get("activation")),
        learned_positions=positions,
        longest_sequence=longest,
        experts=_experts(values, layers, mlp_width) if family.has_experts else None,
    )


def _experts(values: Mapping[str, Any], layers: int, mlp_width: int) -> Experts | None:
    count, per_token = _count(values, "num_experts", least=0), _count(values, "num_experts_per_tok")
    if not count:
        return None
    if per_token > count:
        raise ValueError(f"num_experts_per_tok ({per_token}) is more than the {count} experts")
    width = _count(values, "moe_intermediate_size", mlp_width)
    shared = width * _count(values, "n_shared_experts", 0, least=0)
    first = _count(values, "first_k_dense_replace", 0, least=0)
    step, dense = _count(values, "decoder_sparse_step", 1), values.get("mlp_only_layers", [])
    if not isinstance(dense, list | tuple):
        raise TypeError(f"mlp_only_layers must be a list of layers, not {dense!r}")
    return Experts(
        count=count,
        per_token=per_token,
        width=width,
        shared_width=_count(values, "shared_expert_intermediate_size", shared, least=0),
        layers=frozenset(i for i in range(first, layers) if (i + 1) % step == 0 and i not in dense),
    )


def _count(values: Mapping[str, Any], name: str, usual: int | None = None, least: int = 1) -> int:
    value: int = values.get(name, usual)
    check_count(name, value, least)
    return value
