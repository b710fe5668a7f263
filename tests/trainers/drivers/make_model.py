"""Writes a Llama's config and a tokenizer, and no weights: make_model.py FOLDER [wide|70b]."""

import sys

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(100))]
SIZES = {
    "small": (4096, 512, 1024, 2, 8, 8),
    "wide": (128256, 4096, 14336, 2, 32, 8),  # two layers of an 8B
    "70b": (128256, 8192, 28672, 80, 64, 8),
}

vocabulary, width, inner, layers, heads, kv_heads = SIZES[sys.argv[2] if sys.argv[2:] else "small"]
LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=vocabulary,
    hidden_size=width,
    intermediate_size=inner,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=kv_heads,
    dtype="bfloat16",
    pad_token_id=0,
    eos_token_id=1,
).save_pretrained(sys.argv[1])
words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(sys.argv[1])
