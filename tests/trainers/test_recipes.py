"""Trainers that run on a config, each in the environment that `make trainers` has made for it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from memkit.integrations.weight_files import outline_for, write_stand_in

ENVIRONMENTS = os.environ.get("MEMKIT_TEST_ALL_TRAINERS", "")
pytestmark = [
    pytest.mark.usefixtures("null"),
    pytest.mark.slow,
    pytest.mark.skipif(not ENVIRONMENTS, reason="`make trainers` runs it"),
]
MIB = 2**20
WITHOUT_TRACKERS = {
    **dict.fromkeys(("DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "UNSLOTH_DISABLE_STATISTICS"), "1"),
    **dict.fromkeys(("YOLO_OFFLINE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    "WANDB_MODE": "disabled",
}
FLASH = "flash-attn 2 (stand-in)"
LITGPT = (
    "litgpt finetune_lora pythia-14m --data JSON --data.json_path data/alpaca.json "
    "--data.val_split_fraction 0.1 --data.num_workers 0 --train.global_batch_size 2 "
    "--train.max_steps 3 --train.lr_warmup_steps 1 --eval.final_validation false"
)


class Recipe(NamedTuple):
    """The peak is in MiB. It was measured with these releases, and is no card's figure."""

    words: str
    peak: float
    attention: str
    package: str  # whose lines the report shows


RECIPES = {
    "llamafactory": Recipe(
        "--with flash-attn llamafactory-cli train llamafactory.yaml", 58.7, FLASH, "llamafactory/"
    ),
    "axolotl": Recipe("axolotl train axolotl.yaml", 76.6, FLASH, "axolotl/"),
    "unsloth": Recipe("with_unsloth.py", 49.4, "SDPA flash", "unsloth"),
    "ms-swift": Recipe("swift sft swift.yaml", 56.8, FLASH, "swift/"),
    "litgpt": Recipe(LITGPT, 183.3, "SDPA flash", "litgpt/"),
    "torchtune": Recipe(
        "tune run full_finetune_single_device --config torchtune.yaml",
        131.6,
        "SDPA flash",
        "torchtune/",
    ),
    "ultralytics": Recipe(
        "--steps 2 with_ultralytics.py", 986.4, "eager (matmul and softmax)", "with_ultralytics"
    ),
}


@pytest.fixture
def folder(project, tmp_path):
    """With data, and no weights."""
    import torch
    import transformers

    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    write_samples(tmp_path, [100] * 64)
    (tmp_path / "data/dataset_info.json").write_text('{"chat": {"file_name": "alpaca.json"}}')
    for name in ("pythia-14m", "shapes"):
        shutil.copytree(project / "model", tmp_path / name)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.AutoConfig.from_pretrained(project / "model")
        )
    write_stand_in(
        tmp_path / "shapes/model.safetensors", outline_for(model.bfloat16().state_dict())
    )
    return tmp_path


def write_samples(folder, lengths):
    samples = [{"instruction": "w1 w2", "input": "", "output": "w3 " * n} for n in lengths]
    (folder / "data/alpaca.json").write_text(json.dumps(samples))


def run_in(environment, folder, *words):
    programs = Path(ENVIRONMENTS, environment, "bin")
    variables = {**os.environ, **WITHOUT_TRACKERS, "PATH": f"{programs}:{os.environ['PATH']}"}
    command = [programs / "memkit", "run", "--json=r.json", *words]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    return done, json.loads((folder / "r.json").read_text())


@pytest.mark.parametrize("name", RECIPES)
def test_it_gives_a_verdict_without_weights_and_names_its_attention(name, folder):
    recipe, before = RECIPES[name], set(folder.rglob("*"))
    done, result = run_in(name, folder, "--gpu=l4", *recipe.words.split())
    assert result["verdict"] in ("fits", "fits-so-far"), done.stderr
    assert recipe.attention in result["observed"]["attention"]
    assert result["attribution"]["peak"]["lines"][0]["file"].startswith(recipe.package)
    assert result["peak_allocated"] / MIB == pytest.approx(recipe.peak, rel=0.02)
    assert set(folder.rglob("*")) - before == {folder / "r.json"}


FULL_SIZE = {
    "llamafactory": (
        "llamafactory-cli train",
        "llamafactory.yaml",
        {"model_name_or_path": "large", "cutoff_len": 2048, "per_device_train_batch_size": 8},
    ),
    "axolotl": (
        "axolotl train",
        "axolotl.yaml",
        {"base_model": "large", "sequence_len": 2048, "micro_batch_size": 8},
    ),
    "ms-swift": (
        "swift sft",
        "swift.yaml",
        {"model": "large", "max_length": 2048, "per_device_train_batch_size": 8},
    ),
}


@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_keys_that_advice_gives_make_a_recipe_fit_with_the_advised_peak(name, folder):
    import yaml

    program, file, keys = FULL_SIZE[name]
    subprocess.run([sys.executable, "make_model.py", "large", "wide"], cwd=folder, check=True)
    write_samples(folder, [2000] * 24)
    config = yaml.safe_load((folder / file).read_text()) | keys | {"max_steps": 2}
    (folder / file).write_text(yaml.safe_dump(config))
    words = "--gpu=rtx4090", "--with=flash-attn", *program.split(), file
    done, result = run_in(name, folder, "--advise", *words)
    assert result["verdict"] == "does-not-fit" and result["advice"]["fitting"], done.stderr
    fitting = result["advice"]["fitting"]
    assert fitting["time_ratio"] == pytest.approx(1, abs=0.5)
    variables = [edit for edit in fitting["edits"] if edit.startswith("PYTORCH")]
    pasted = yaml.safe_load("\n".join(edit for edit in fitting["edits"] if edit not in variables))
    (folder / file).write_text(yaml.safe_dump(config | pasted))
    done, result = run_in(name, folder, *words[:2], *variables, *words[2:])
    assert result["verdict"] == "fits", done.stderr
    assert result["peak_allocated"] == pytest.approx(fitting["peak_allocated"], rel=0.01)
