"""The decoders that the formula describes, by `model_type`. To add one, add an entry.

A saved config may leave out whatever equals its class's default, so these are transformers'
defaults, under the class's own keys. None is worked out from the other sizes. A key that an entry
lacks is one that its class ignores. A test builds every entry with transformers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

LLAMA_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]
    gated_mlp: bool = True
    # Rows of its table of positions, beyond max_position_embeddings. None is for rotary positions.
    spare_positions: int | None = None
    has_sdpa: bool = True

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.defaults


def _gated(*sizes: Any, **more: Any) -> Family:
    return Family(dict(zip(LLAMA_KEYS, sizes, strict=True)) | more)


def _plain(*sizes: Any, **more: Any) -> Family:
    return Family(_gated(*sizes, **more).defaults, gated_mlp=False)


def _experts(
    count: int, chosen: int, key: str = "num_local_experts", **more: Any
) -> dict[str, Any]:
    return {key: count, "num_experts_per_tok": chosen, **more}


_QWEN_MOE = {"decoder_sparse_step": 1, "mlp_only_layers": None}
_GPT2 = {
    "n_embd": 768,
    "n_inner": None,
    "n_layer": 12,
    "n_head": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
    "tie_word_embeddings": True,
}

FAMILIES = {
    # The sizes are in the order of LLAMA_KEYS.
    "llama": _gated(4096, 11008, 32, 32, None, None, 32000, False),
    "mistral": _gated(4096, 14336, 32, 32, 8, None, 32000, False),
    "ministral3": _gated(4096, 14336, 34, 32, 8, 128, 131072, False),
    "qwen2": _gated(4096, 22016, 32, 32, 32, None, 151936, False),
    "qwen3": _gated(4096, 22016, 32, 32, 32, 128, 151936, False),
    "phi3": _gated(3072, 8192, 32, 32, None, None, 32064, False),
    "gemma": _gated(3072, 24576, 28, 16, 16, 256, 256000, True),
    "gemma2": _gated(2304, 9216, 26, 8, 4, 256, 256000, True),
    "gemma3_text": _gated(2304, 9216, 26, 8, 4, 256, 262208, True),
    "cohere": _gated(8192, 22528, 40, 64, None, None, 256000, True),
    "cohere2": _gated(8192, 22528, 40, 64, None, None, 256000, True),
    "smollm3": _gated(2048, 11008, 36, 16, 4, None, 128256, True),
    "granite": _gated(4096, 11008, 32, 32, None, None, 32000, False),
    "olmo": _gated(4096, 11008, 32, 32, None, None, 50304, False),
    "olmo2": _gated(4096, 11008, 32, 32, None, None, 50304, False),
    "olmo3": _gated(4096, 11008, 32, 32, None, None, 50304, False),
    "glm": _gated(4096, 13696, 40, 32, 2, 128, 151552, False),
    "glm4": _gated(4096, 13696, 40, 32, 2, 128, 151552, False),
    "exaone4": _gated(4096, 16384, 32, 32, 32, None, 102400, False),
    "seed_oss": _gated(4096, 27648, 64, 80, 8, 128, 155136, False),
    "ernie4_5": _gated(1024, 3072, 18, 16, 2, 128, 103424, True),
    # Mixtures of experts
    "mixtral": _gated(4096, 14336, 32, 32, 8, None, 32000, False, **_experts(8, 2)),
    "olmoe": _gated(2048, 2048, 16, 16, None, None, 50304, False, **_experts(64, 8)),
    "granitemoe": _gated(4096, 11008, 32, 32, None, None, 32000, False, **_experts(8, 2)),
    "phimoe": _gated(4096, 6400, 32, 32, 8, None, 32064, False, **_experts(16, 2)),
    "qwen2_moe": _gated(
        *(2048, 5632, 24, 16, 16, None, 151936, False),
        **_experts(60, 4, "num_experts", moe_intermediate_size=1408),
        shared_expert_intermediate_size=5632,
        **_QWEN_MOE,
    ),
    "qwen3_moe": _gated(
        *(2048, 6144, 24, 32, 4, None, 151936, False),
        **_experts(128, 8, moe_intermediate_size=768),
        **_QWEN_MOE,
    ),
    "glm4_moe": _gated(
        *(4096, 10944, 46, 96, 8, None, 151552, False),
        **_experts(128, 8, moe_intermediate_size=1408, n_shared_experts=1, first_k_dense_replace=1),
    ),
    "gpt_oss": Family(
        _gated(2880, 2880, 36, 64, 8, 64, 201088, False, **_experts(128, 4)).defaults,
        has_sdpa=False,
    ),
    # MLPs of two matrices
    "phi": _plain(2048, 8192, 24, 32, None, None, 51200, False, hidden_act="gelu_new"),
    "starcoder2": _plain(3072, 12288, 30, 24, 2, None, 49152, True, hidden_act="gelu_pytorch_tanh"),
    "arcee": _plain(2560, 18432, 32, 32, None, None, 32000, False, hidden_act="relu2"),
    "gpt2": Family(_GPT2 | {"activation_function": "gelu_new"}, gated_mlp=False, spare_positions=0),
    "gpt_bigcode": Family(
        _GPT2 | {"activation_function": "gelu_pytorch_tanh", "multi_query": True},
        gated_mlp=False,
        spare_positions=0,
    ),
    "gpt_neox": Family(
        {
            "hidden_size": 6144,
            "intermediate_size": 24576,
            "num_hidden_layers": 44,
            "num_attention_heads": 64,
            "vocab_size": 50432,
            "tie_word_embeddings": False,
            "hidden_act": "gelu",
        },
        gated_mlp=False,
    ),
    "falcon": Family(
        {
            "hidden_size": 4544,
            "ffn_hidden_size": None,
            "num_hidden_layers": 32,
            "num_attention_heads": 71,
            "num_kv_heads": None,
            "multi_query": True,
            "new_decoder_architecture": False,
            "vocab_size": 65024,
            "tie_word_embeddings": True,
            "activation": "gelu",
        },
        gated_mlp=False,
    ),
    "opt": Family(
        {
            "hidden_size": 768,
            "ffn_dim": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "word_embed_proj_dim": None,
            "max_position_embeddings": 2048,
            "vocab_size": 50272,
            "tie_word_embeddings": True,
            "activation_function": "relu",
        },
        gated_mlp=False,
        spare_positions=2,
    ),
}


@dataclass(frozen=True)
class Wrapper:
    """The defaults of a vision-language class. Its own config says whether embeddings are tied."""

    text_model_type: str
    tie_word_embeddings: bool


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", True),
    "paligemma": Wrapper("gemma", True),
    "mistral3": Wrapper("mistral", True),
    "internvl": Wrapper("qwen2", True),
    "llava": Wrapper("llama", False),
    "llava_next": Wrapper("llama", False),
    "llava_onevision": Wrapper("qwen2", False),
    "idefics2": Wrapper("mistral", False),
    "idefics3": Wrapper("llama", False),
    "smolvlm": Wrapper("llama", False),
}
