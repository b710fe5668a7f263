"""Runs a small driver for each library that is installed. `make trainers` installs them all."""

import importlib.util
import os
import shutil
from typing import NamedTuple

import pytest

pytestmark = [pytest.mark.usefixtures("null"), pytest.mark.slow]
MIB = 2**20


class Job(NamedTuple):
    """Both are MiB of one rank: its peak, and the parameters that are alive then.

    They were measured with the releases of docs/trainers.md, and are no card's figures.
    """

    needs: str
    words: str
    peak: float
    parameters: int
    ranks: int = 1
    parallelism: str | None = None
    evaluates: bool = False


DEEPSPEED = "deepspeed --num_gpus 4"
FSDP = "accelerate launch --config_file fsdp.yaml"
TITAN = (
    "torchrun --nproc-per-node 4 -m torchtitan.train --module llama3 --config llama3_debugmodel "
    "--hf_assets_path model --dataloader.dataset_path data "
    "--training.steps 3 --training.seq_len 256"
)
TRL = "trl sft --model_name_or_path model --dataset_name data --max_steps 3 --num_processes 2"
ZERO_2, ZERO_3 = "DeepSpeed ZeRO-2", "DeepSpeed ZeRO-3"
# The small Llama has 9 Mi parameters, which TRL loads in fp32 and Trainer in bf16.
JOBS = {
    "trainer": Job("accelerate", "with_trainer.py", 111.3, 18, evaluates=True),
    "trainer-fsdp": Job(
        "accelerate", f"{FSDP} with_trainer.py", 78.8, 8, 8, "FSDP2", evaluates=True
    ),
    "trainer-deepspeed": Job(
        "deepspeed",
        f"{DEEPSPEED} with_trainer.py --deepspeed deepspeed.json",
        1065.3,
        27,
        4,
        ZERO_3,
        evaluates=True,
    ),
    "liger": Job("liger_kernel", "with_trainer.py --use_liger_kernel", 88.5, 18, evaluates=True),
    "accelerate": Job(
        "accelerate", "accelerate launch --num_processes 2 with_accelerate.py", 112.2, 16, 2, "DDP"
    ),
    "lightning": Job("lightning", "with_lightning.py", 40.3, 4, 4, "DDP", evaluates=True),
    "trl-sft": Job("trl", "with_trl.py sft", 216.6, 36),
    "trl-qlora": Job("trl", "with_trl.py qlora", 102.4, 11),
    "trl-dpo": Job("trl", "with_trl.py dpo", 266.9, 72),
    "trl-grpo": Job("trl", "with_trl.py grpo", 160.3, 36),
    "trl-command": Job("trl", TRL, 297.1, 36, 2, "DDP"),
    "zero-2": Job("deepspeed", f"{DEEPSPEED} with_deepspeed.py 2", 240.3, 96, 4, ZERO_2),
    # Its own FusedAdam keeps what torch's does.
    "zero-2-fused": Job(
        "deepspeed", f"{DEEPSPEED} with_deepspeed.py 2 --fused", 240.3, 96, 4, ZERO_2
    ),
    "zero-3": Job("deepspeed", f"{DEEPSPEED} with_deepspeed.py 3", 276.5, 80, 4, ZERO_3),
    "zero-2-offload": Job(
        "deepspeed", f"{DEEPSPEED} with_deepspeed.py 2 --offload", 140.3, 64, 4, ZERO_2
    ),
    "zero-3-offload": Job(
        "deepspeed", f"{DEEPSPEED} with_deepspeed.py 3 --offload", 148.5, 64, 4, ZERO_3
    ),
    "diffusers": Job("diffusers", "with_diffusers.py", 358.8, 55),
    "timm": Job("timm", "with_timm.py", 682.8, 168),
    "torchtitan": Job("torchtitan", TITAN, 123.4, 5, 4, "FSDP2"),
    "sentence-transformers": Job(
        "sentence_transformers", "with_sentence_transformers.py", 76.3, 14, evaluates=True
    ),
    "pyg": Job("torch_geometric", "with_pyg.py", 194.7, 1),
    "fastai": Job("fastai", "with_fastai.py", 233.6, 42, evaluates=True),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_it_makes_its_steps_with_its_own_settings_and_leaves_no_weights(
    job, project, run, tmp_path
):
    if not (importlib.util.find_spec(job.needs) or os.environ.get("MEMKIT_TEST_ALL_TRAINERS")):
        pytest.skip("`make trainers` runs it")
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    done, result = run("", "--gpu=a100-80gb", target=job.words.split(), USE_HUB_KERNELS="0")
    assert (done.returncode, result["status"]) == (0, "ok"), done.stderr
    assert result["verdict"] == "fits", done.stderr
    assert "leak" not in [finding["kind"] for finding in result["findings"]], done.stderr
    environment, observed = result["environment"], result["observed"]
    assert (environment["warmup"] + environment["steps"], environment["world_size"]) == (
        3,
        job.ranks,
    )
    assert observed["parallelism"] == ([job.parallelism] if job.parallelism else [])
    assert observed["evaluation"] == job.evaluates
    assert observed["generation"] == ("grpo" in job.words)
    assert result["breakdown"]["parameters"] // MIB == job.parameters
    assert result["peak_allocated"] / MIB == pytest.approx(job.peak, rel=0.02)  # other releases
    endings = {file.suffix for file in tmp_path.rglob("*")}
    assert endings.isdisjoint({".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".distcp"})
