"""A fine-tune on lengths with a long tail, for overheads.py: trainer_job.py CONFIG STEPS."""

import random
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

config, steps = AutoConfig.from_pretrained(sys.argv[1], use_cache=False), int(sys.argv[2])
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
chance = random.Random(0)
rows = [min(4096, int(chance.lognormvariate(5.3, 0.9)) + 4) for _ in range(40_000)]


def collate(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": mask * 7, "attention_mask": mask, "labels": mask * 107 - 100}


settings = TrainingArguments(
    "out",
    max_steps=steps,
    per_device_train_batch_size=4,
    bf16=True,
    gradient_checkpointing=True,
    eval_strategy="steps",
    eval_steps=1000,
    save_steps=1000,
    save_total_limit=2,
    report_to=[],
    disable_tqdm=True,
    remove_unused_columns=False,
)
trainer = Trainer(model, settings, collate, train_dataset=rows, eval_dataset=rows[:256])
start = time.perf_counter()
trainer.train()
print(f"trained for {time.perf_counter() - start} s")
