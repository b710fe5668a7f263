"""transformers and peft on the null device. Importing them is slow, so tests share workers."""

import importlib.util
import json

import pytest
import torch

import memkit
from memkit import Case
from tests.conftest import ok, run_in_worker

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft"),
]

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = SIZES | {"num_key_value_heads": 2, "vocab_size": 100}
FAMILIES = {
    "llama": ("CausalLM", DECODER),
    "qwen2": ("CausalLM", DECODER),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4}),
    "gpt2": ("CausalLM", {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 100}),
    "bert": ("MaskedLM", SIZES | {"vocab_size": 100}),
    "t5": (
        "Seq2SeqLM",
        {"d_model": 64, "num_layers": 1, "vocab_size": 100, "decoder_start_token_id": 0},
    ),
    "vit": ("ImageClassification", SIZES | {"image_size": 32}),
}
OFFLINE = {"use_kernels": False}  # else transformers fetches GPU kernels from the hub


def batches(kind):
    if kind == "vit":
        return [{"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}]
    ids, padded = torch.randint(1, 100, (2, 16)), torch.ones(2, 16, dtype=torch.long)
    padded[1, 10:] = 0
    masks = [{}, {"attention_mask": torch.ones_like(ids)}, {"attention_mask": padded}]
    return [{"input_ids": ids, "labels": ids.masked_fill(padded == 0, -100), **m} for m in masks]


def train_each_family(folder, device):
    """How each one called attention: on the CPU, built on the device, and loaded there."""
    import transformers

    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def noting(*args, attn_mask=None, is_causal=False, **kwargs):
        calls.append((attn_mask is not None, is_causal))
        return attend(*args, attn_mask=attn_mask, is_causal=is_causal, **kwargs)

    def train(model, kind):
        calls.clear()
        optimizer = torch.optim.AdamW(model.train().parameters())
        for batch in batches(kind):
            model(**{name: t.to(model.device) for name, t in batch.items()}).loss.backward()
            optimizer.step()
        return list(calls), len(optimizer.state)

    torch.nn.functional.scaled_dot_product_attention = noting
    builders, found = {}, {}
    for kind, (task, sizes) in FAMILIES.items():
        config = transformers.AutoConfig.for_model(kind, **sizes)
        builder = getattr(transformers, f"AutoModelFor{task}")
        builders[kind] = builder, config
        found[kind] = [train(model := builder.from_config(config), kind)]
        model.save_pretrained(folder / kind)
    for kind, (builder, config) in builders.items():
        with device:
            built = builder.from_config(config)
        loaded = builder.from_pretrained(folder / kind, device_map=device, **OFFLINE)
        found[kind] += [train(built, kind), train(loaded, kind)]
    return found


def train_adapters(folder, device):
    import peft
    import transformers

    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    found = {}
    for name, options in (("lora", {}), ("qlora", {"quantization_config": four_bit})):
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "llama", device_map=device, **OFFLINE, **options
        )
        base = peft.prepare_model_for_kbit_training(base) if options else base
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")).train()
        model(**{key: t.to(device) for key, t in batches("llama")[2].items()}).loss.backward()
        found[name] = memkit.memory_report(model)
    return found


@pytest.fixture(scope="module")
def trained(null, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def task(device):
        return train_each_family(folder, device) | train_adapters(folder, device)

    return run_in_worker(task, null).value


def test_each_family_takes_the_attention_branches_that_real_values_take(trained):
    for kind in FAMILIES:
        on_cpu, built, loaded = trained[kind]
        assert on_cpu == built == loaded and on_cpu[1], kind
    assert trained["llama"][0][0] == [(False, True), (False, True), (True, False)]
    lora, qlora = trained["lora"], trained["qlora"]
    assert lora.gradients == qlora.gradients == lora.trainable_parameters > 0
    assert (
        lora.parameters == qlora.parameters and qlora.parameter_bytes < 0.5 * lora.parameter_bytes
    )


def config_file(folder, kind, **more):
    (path := folder / f"{kind}.json").write_text(
        json.dumps({"model_type": kind, **FAMILIES[kind][1], **more})
    )
    return f"hf:{path}"


def test_a_case_needs_only_a_config_and_counts_tied_weights_once(null, tmp_path):
    cases = [
        Case(config_file(tmp_path, "llama", tie_word_embeddings=True), seq=16),
        Case(config_file(tmp_path, "gpt2"), weights="nf4", lora_rank=2, checkpointing=True, seq=16),
    ]
    llama, gpt2 = map(ok, memkit.sweep(cases, backend="null", warmup=1, steps=1))
    layer = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128 + 2 * 64
    assert llama.breakdown["parameters"] == 4 * (100 * 64 + layer + 64)
    assert any(name.endswith("c_fc.lora") for name in gpt2.attribution.peak.modules)


def test_remote_code_is_never_run(null, tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = memkit.measure(Case(f"hf:{tmp_path}"), backend="null")
    assert result.status == "unsupported" and "never runs a repository's own code" in result.message
    assert not (tmp_path / "ran").exists()
