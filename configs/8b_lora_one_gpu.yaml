# A 7-8B model with LoRA on one 80 GB GPU. The reference is the actor without its adapters.
#   tercet run 8b_lora_one_gpu --data_path PAIRS --output_dir OUT
# Not run on a GPU. docs/null-gpu.md has its memory on a mock one.
model_name_or_path: meta-llama/Llama-3.1-8B
data_path: trl-lib/hh-rlhf-helpful-base
data_split: 2,4,4
max_seq_len: 1024
lora_dim: 16
gradient_checkpointing: true

sft:
  gradient_accumulation_steps: 2

reward:
  lora_learning_rate: 1e-4
  gradient_accumulation_steps: 4

rlhf:
  per_device_generation_batch_size: 64
  per_device_training_batch_size: 16
