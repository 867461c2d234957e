# A 0.5B model, fully trained, on one 24 GB GPU.
#   tercet run 0.5b_one_gpu --data_path PAIRS --output_dir OUT
# Not run on a GPU. docs/null-gpu.md has its memory on a mock one.
model_name_or_path: Qwen/Qwen2.5-0.5B
data_path: trl-lib/hh-rlhf-helpful-base
data_split: 2,4,4
max_seq_len: 1024

sft:
  learning_rate: 2e-5
  gradient_accumulation_steps: 2

reward:
  learning_rate: 1e-5
  gradient_accumulation_steps: 4

rlhf:
  per_device_generation_batch_size: 64
  per_device_training_batch_size: 16
  gradient_checkpointing: true
