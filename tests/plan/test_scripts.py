"""The programs that `fit(script=...)` writes. `make plans` runs them for full-sized models."""

import ast
import runpy
import sys
from dataclasses import replace

import pytest
import torch

from memkit import Case
from memkit.cli import main
from memkit.plan import scripts
from memkit.plan.facts import ModelFacts

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 100}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
CAUSAL = ModelFacts(0, task="CausalLM")
MODELS = {
    "llama": (SIZES, CAUSAL),
    "gpt2": (
        {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 100},
        replace(CAUSAL, has_conv1d=True),
    ),
    "mixtral": (
        SIZES | {"num_local_experts": 4},
        replace(CAUSAL, stacks=("experts.gate_up_proj", "experts.down_proj")),
    ),
    "bert": (SIZES, ModelFacts(0, task="MaskedLM")),
    "t5": (
        {
            "d_model": 64,
            "d_ff": 64,
            "num_layers": 1,
            "vocab_size": 100,
            "decoder_start_token_id": 0,
        },
        ModelFacts(0, task="Seq2SeqLM"),
    ),
    "vit": (
        SIZES | {"image_size": 32},
        ModelFacts(0, task="ImageClassification", takes_tokens=False),
    ),
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Writes a case's script for a small model. Gives a function that runs it, on the CPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")

    def write(kind, saved_as=None, **axes):
        sizes, facts = MODELS[kind]
        builder = getattr(transformers, saved_as or f"AutoModelFor{facts.task}")
        builder.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(
            "base"
        )
        case = Case("hf:base", batch=4, seq=16, **axes)
        (tmp_path / "train.py").write_text(scripts.script_for(case, facts))
        return run

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        return runpy.run_path("train.py")

    return write


@torch.no_grad()
def loss_of(names, batch):
    return names["model"].eval()(**batch).loss.item()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Could not find any LoRA parametrization")
@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        ("llama", {"optimizer": "adafactor", "checkpointing": True}),
        ("llama", {"lora_rank": 8, "dtype": "bf16", "weights": "nf4", "checkpointing": True}),
        ("llama", {"lora_rank": 8, "weights": "float8"}),
        ("llama", {"lora_rank": 8, "weights": "float8-stock", "dtype": "bf16"}),
        ("gpt2", {"lora_rank": 8, "weights": "nf4", "offload": 1}),
        ("mixtral", {"lora_rank": 8, "weights": "nf4", "checkpointing": True}),
        ("bert", {"lora_rank": 8, "saved_as": "AutoModel"}),  # which has no head
        ("t5", {"lora_rank": 8}),
        ("vit", {}),
    ],
    ids=str,
)
def test_its_loss_falls_and_is_the_same_after_saving_and_loading(train, kind, axes):
    run = train(kind, **axes)
    untrained = run("--steps=0", "--output=untrained")
    trained = run("--steps=15", "--lr=3e-3")
    loaded = run("--steps=0", "--resume=trained", "--output=again")
    batch = trained["next_batch"]()
    assert loss_of(loaded, batch) == loss_of(trained, batch) < 0.95 * loss_of(untrained, batch)


@pytest.mark.slow
def test_experts_are_quantized_and_their_adapters_load_into_a_dense_model(train):
    import peft

    names = train("mixtral", lora_rank=2, weights="nf4")("--steps=2")
    stored = {n: p for n, p in names["model"].named_parameters() if n.endswith(".original")}
    assert sum(p.nbytes for p in stored.values()) == 4 * 3 * 64 * 64 // 2
    dense = transformers.AutoModelForCausalLM.from_pretrained("base", use_kernels=False)
    loaded, trained = (
        {name: p for name, p in model.named_parameters() if "lora_" in name}
        for model in (peft.PeftModel.from_pretrained(dense, "trained"), names["model"])
    )
    torch.testing.assert_close(loaded, trained)
    assert [p.any() for name, p in loaded.items() if "experts" in name] == [True] * 4


@pytest.mark.slow
def test_it_trains_on_a_text_and_replaces_no_earlier_output(train, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    run, words = train("llama"), Tokenizer(models.WordLevel({"a": 7, "b": 8}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("base")
    (tmp_path / "text").write_text("a b " * 20)
    ids = run("--steps=1", "--data=text")["next_batch"]()["input_ids"]
    assert ids.shape == (4, 16) and ids.unique().tolist() == [7, 8]
    weights = (tmp_path / "trained" / "model.safetensors").read_bytes()
    with pytest.raises(SystemExit):
        run("--steps=1")
    assert (tmp_path / "trained" / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("name", ['a"""\nimport os #', "{{ 1 + 1 }}\\", "модель 🙂'"])
def test_a_models_name_stays_text(tmp_path, name):
    (tmp_path / name).mkdir()
    plain = scripts.script_for(Case("hf:plain", batch=1, seq=8), CAUSAL)
    odd = scripts.script_for(Case(f"hf:{tmp_path / name}", batch=1, seq=8), CAUSAL)
    (line,) = set(odd.splitlines()) - set(plain.splitlines())
    assert ast.literal_eval(line.removeprefix("MODEL = ")) == str(tmp_path / name)


@pytest.mark.parametrize(
    ("model", "file", "hint"),
    [
        ("hf:org/name", "mine.py", "replaces no script"),
        ("hf:org/name", "link.py", "replaces no script"),
        ("hf:org/name", "missing/train.py", "does not exist"),
        ("hf:org/name", "peft.py", "hide the module"),
        ("hf:mine.py", "train.py", "from a folder"),
        ("gpt-tiny", "train.py", "Hugging Face model only"),
    ],
)
def test_a_script_that_cannot_be_written_is_refused_before_the_search(
    null, tmp_path, monkeypatch, capsys, model, file, hint
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("")
    (tmp_path / "link.py").symlink_to("nowhere")
    assert main(["fit", "--model", model, "--gpu=t4", "--script", file]) == 2
    assert hint in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 2


def test_a_file_that_has_appeared_during_the_search_stays(tmp_path):
    (file := tmp_path / "train.py").write_text("theirs")
    with pytest.raises(ValueError, match="appeared"):
        scripts.write_script(file, "ours")
    assert file.read_text() == "theirs"
