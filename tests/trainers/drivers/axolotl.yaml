base_model: model
datasets:
  - path: data/alpaca.json
    type: alpaca
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
attn_implementation: flash_attention_2
sequence_len: 512
micro_batch_size: 4
gradient_accumulation_steps: 1
max_steps: 3
learning_rate: 0.0001
bf16: true
dataset_num_proc: 1
output_dir: trained
