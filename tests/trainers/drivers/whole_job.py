"""whole_job.py KIND [ARGUMENTS]: some hundred batches with long-tailed lengths, and evaluations."""

import copy
import os
import random
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY = 32000
kind, *arguments = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
torch.manual_seed(1)
chance = random.Random(1)
lengths = [min(2000, int(chance.lognormvariate(5, 0.8)) + 8) for _ in range(1600)]


def pad(some):
    mask = (torch.arange(max(some)) < torch.tensor(some)[:, None]).long()
    return {"input_ids": mask * 7, "attention_mask": mask, "labels": mask * 107 - 100}


def tokens(some):
    return torch.randint(VOCABULARY, (len(some), max(some)))


def body():
    layers = [nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(VOCABULARY, 512), *layers)


def network():
    return nn.Sequential(*body(), nn.Linear(512, VOCABULARY))


def loss_of(logits, batch):
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten())


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))


def loader(data=lengths, size=8):
    sampler = DistributedSampler(data) if torch.distributed.is_initialized() else None
    return DataLoader(data, size, shuffle=not sampler, sampler=sampler, collate_fn=tokens)


def evaluate(model):
    model.eval()
    with torch.no_grad():
        batches = (batch.cuda() for batch in loader(lengths[:320], 16))
        total = sum(loss_of(model(batch), batch).item() for batch in batches)
    model.train()
    return total


def train(model, accumulation=1):
    optimizer, best = torch.optim.AdamW(model.parameters()), float("inf")
    for _ in range(2):
        for number, batch in enumerate(loader(size=4), 1):
            batch = batch.cuda()
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model(batch), batch)
            loss.backward()
            if not number % accumulation:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        if (score := evaluate(model)) < best:
            best, model.kept = score, copy.deepcopy(model.state_dict())


def start_rank():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")


def plain():
    train(network().cuda(), accumulation=4)


def two_models():
    """The head has a batch of its own, and the body is unfrozen late."""
    encoder, head = body().cuda().requires_grad_(False), nn.Linear(512, VOCABULARY).cuda()
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()])
    scaler, criterion = torch.amp.GradScaler(), nn.CrossEntropyLoss()
    for step, batch in enumerate(loader()):
        encoder.requires_grad_(step >= 100)
        with torch.autocast("cuda", torch.float16):
            hidden = encoder(batch.cuda()).flatten(0, 1)
            rows = torch.randint(len(hidden), (lengths[step] * 8,)).cuda()
            loss = criterion(head(hidden[rows]), rows % VOCABULARY)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def ddp():
    start_rank()
    train(nn.parallel.DistributedDataParallel(network().cuda(), gradient_as_bucket_view=True))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    start_rank()
    model = network().cuda()
    for module in (*model[1:3], model):
        fully_shard(module)
    train(model, accumulation=2)


def deepspeed():
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": int(arguments[-1]), "reduce_bucket_size": 2**24},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True, "fused": True}},
    }
    model = network()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    for batch in loader(size=4):
        engine.backward(loss_of(engine(batch.cuda()).float(), batch.cuda()))
        engine.step()
    evaluate(engine)


def accelerate():
    from accelerate import Accelerator

    own, model = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16"), llama()
    batches = DataLoader(lengths, 4, shuffle=True, collate_fn=pad)
    model, optimizer, batches = own.prepare(model, torch.optim.AdamW(model.parameters()), batches)
    for batch in batches:
        with own.accumulate(model):
            own.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        for batch in batches:
            labels = own.pad_across_processes(batch["labels"], dim=1)
            own.gather_for_metrics((model.eval()(**batch).loss.repeat(4), labels))


USUAL = {"output_dir": "out", "num_train_epochs": 1, "bf16": True, "report_to": []}
USUAL |= {"per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 40}
USUAL |= {"save_steps": 80, "disable_tqdm": True}


def trainer():
    import transformers

    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.set_defaults(**USUAL, remove_unused_columns=False, metric_for_best_model="loss")
    (settings,) = parser.parse_args_into_dataclasses(arguments)
    stopping = transformers.EarlyStoppingCallback(early_stopping_threshold=0.5)
    data = {"train_dataset": lengths, "eval_dataset": lengths[:64], "data_collator": pad}
    transformers.Trainer(llama(), settings, callbacks=[stopping], **data).train()


def trl():
    import peft
    import transformers
    import trl
    from datasets import Dataset

    words = transformers.AutoTokenizer.from_pretrained("model")
    texts = ["w1 " * length for length in lengths[:800]]
    if arguments == ["dpo"]:
        rows = [{"prompt": "w2 w3 ", "chosen": text, "rejected": "w4"} for text in texts]
        make, settings = trl.DPOTrainer, trl.DPOConfig(**USUAL, max_length=2048)
    else:
        rows = [{"text": text} for text in texts]
        make, settings = trl.SFTTrainer, trl.SFTConfig(**USUAL, max_length=2048)
    data = {"train_dataset": Dataset.from_list(rows), "eval_dataset": Dataset.from_list(rows[:32])}
    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    make(llama(), args=settings, processing_class=words, peft_config=lora, **data).train()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = body(), nn.Linear(512, VOCABULARY)

        def training_step(self, batch, _):
            return loss_of(self.head(self.body(batch)), batch)

        def validation_step(self, batch, _):
            self.log("loss", self.training_step(batch, _), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    stopping = lightning.pytorch.callbacks.EarlyStopping("loss", min_delta=0.5, patience=1)
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_progress_bar": False}
    trainer = lightning.Trainer(devices=int(arguments[0]), callbacks=[stopping], **settings)
    trainer.fit(Model(), loader(), loader(lengths[:160]))


if __name__ == "__main__":
    globals()[kind]()
