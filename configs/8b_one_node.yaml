# A 7-8B model, fully trained, on one node with eight 80 GB GPUs.
#   tercet run 8b_one_node --data_path PAIRS --output_dir OUT
# Not run on a GPU. docs/null-gpu.md has its memory on a mock one.
model_name_or_path: meta-llama/Llama-3.1-8B
data_path: trl-lib/hh-rlhf-helpful-base
data_split: 2,4,4
num_gpus: 8
max_seq_len: 2048
zero_stage: 2
gradient_checkpointing: true

sft:
  learning_rate: 1e-5

reward:
  learning_rate: 5e-6

rlhf:
  zero_stage: 3
  actor_learning_rate: 1e-6
  critic_learning_rate: 5e-6
  per_device_generation_batch_size: 64
  per_device_training_batch_size: 16
