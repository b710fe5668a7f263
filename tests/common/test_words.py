import warnings

import pytest
import torch

import memkit
from memkit import Case
from memkit.cli.options import read_axis
from memkit.common.words import AssumedWarning


@pytest.mark.parametrize(
    ("field", "typed", "meant"),
    [
        ("dtype", "bfloat16", "bf16"),
        ("dtype", " torch.bfloat16 ", "bf16"),
        ("dtype", torch.float16, "fp16"),
        ("dtype", "bf16-mixed", "amp-bf16"),
        ("dtype", "AMP_FP16", "amp-fp16"),
        ("parallelism", "FSDP", "fsdp2"),
        ("weights", "4-bit", "nf4"),
        ("optimizer", "paged_adamw_8bit", "paged-adamw8bit"),
        ("optimizer", "adamw_torch_fused", "adamw-fused"),
        ("optimizer", "torch.optim.RMSprop", "torch.optim:RMSprop"),
        ("seq", "4k", 4096),
        ("seq", "1.5K", 1536),
        ("seq", "32,768", 32768),
        ("model", "openai-community/gpt2", "hf:openai-community/gpt2"),
        ("model", "https://huggingface.co/Qwen/Qwen3-8B/tree/main", "hf:Qwen/Qwen3-8B"),
        ("model", "config.json", "hf:config.json"),
        ("model", "HF: gpt2", "hf:gpt2"),
        ("model", "nets.Vision:build", "nets.Vision:build"),
        ("model", "./nets/vision.py:build", "nets.vision:build"),
    ],
)
def test_an_everyday_word_gives_the_same_case_as_our_own(field, typed, meant):
    with warnings.catch_warnings(action="error"):
        assert getattr(Case(**{field: typed}), field) == meant


def test_a_word_that_fits_several_takes_the_default_and_says_so():
    with pytest.warns(AssumedWarning, match="'8bit' for adamw8bit; .* paged-adamw8bit or ao-"):
        assert Case(optimizer="8bit").optimizer == "adamw8bit"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "amp"}, "choose from amp-bf16, amp-fp16$"),
        ({"optimizer": "adafacter"}, r"did you mean adafactor\?"),
        ({"model": "gpt2"}, "write 'hf:gpt2'"),
        ({"model": "train.py"}, "as in train.py:build"),
        ({"model": "../net.py:build"}, "PYTHONPATH"),
        ({"seq": "4.096"}, "not a whole number"),
    ],
)
def test_a_refusal_names_what_may_have_been_meant(fields, message):
    with pytest.raises(ValueError, match=message):
        Case(**fields)


@pytest.mark.parametrize(
    ("axis", "typed", "values"),
    [
        ("seq", "128,256", [128, 256]),
        ("seq", "512, 4k, 4096,", [512, 4096]),
        ("checkpointing", "False,on", [False, True]),
        ("offload", "off,50%,1", [0, 0.5, 1]),
        ("lora_rank", "none,16", [None, 16]),
    ],
)
def test_a_list_of_values_is_read(axis, typed, values):
    assert read_axis(axis, typed) == values


@pytest.mark.parametrize("typed", ["8,192", "4,096", "1,000"])
def test_a_number_with_a_comma_is_not_taken_for_two(typed):
    with pytest.raises(ValueError, match=f"one number is {typed.replace(',', '')}"):
        read_axis("seq", typed)


def test_a_model_given_to_measure_gets_the_lines_to_write():
    with pytest.raises(TypeError, match=r"model = Linear\(...\).to\(device\)\n +return lambda"):
        memkit.measure(torch.nn.Linear(2, 2))
