model: {_component_: torchtune.models.llama3.llama3, vocab_size: 4096, num_layers: 2, num_heads: 8,
  num_kv_heads: 8, embed_dim: 512, max_seq_len: 512, intermediate_dim: 1024}
tokenizer: {_component_: for_torchtune.Words}
dataset: {_component_: torchtune.datasets.text_completion_dataset, source: json,
  data_files: data/train.jsonl, packed: false}
checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: shapes,
  checkpoint_files: [model.safetensors], output_dir: trained, model_type: LLAMA3}
optimizer: {_component_: torch.optim.AdamW}
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
metric_logger: {_component_: torchtune.training.metric_logging.StdoutLogger}
output_dir: trained
device: cuda
dtype: bf16
seed: 0
shuffle: false
batch_size: 4
epochs: 1
max_steps_per_epoch: 3
gradient_accumulation_steps: 1
optimizer_in_bwd: false
compile: false
resume_from_checkpoint: false
