import unsloth  # before the libraries that it patches

# isort: split
import datasets
import trl

model, tokenizer = unsloth.FastLanguageModel.from_pretrained("model", 512, load_in_4bit=True)
model = unsloth.FastLanguageModel.get_peft_model(model, r=8)
settings = trl.SFTConfig(
    "trained",
    max_steps=3,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    dataset_num_proc=1,
    report_to="none",
)
texts = datasets.Dataset.from_dict({"text": ["w1 w2 " * 100] * 64})
trl.SFTTrainer(model, settings, train_dataset=texts, processing_class=tokenizer).train()
