# A 70B model, fully trained, on eight nodes with eight 80 GB GPUs each. Its reward model and critic are 8B.
#   tercet run 70b_multi_node --hostfile HOSTS --data_path PAIRS --output_dir SHARED
# Not run on a GPU. docs/null-gpu.md has its memory on a mock one.
# No GPU holds this actor, so each node holds one tensor-parallel copy of it for rollouts.
model_name_or_path: meta-llama/Llama-3.1-70B
data_path: trl-lib/hh-rlhf-helpful-base
data_split: 2,4,4
max_seq_len: 2048
zero_stage: 3
gradient_checkpointing: true
save_minutes: 60

sft:
  learning_rate: 5e-6
  per_device_train_batch_size: 2

reward:
  model_name_or_path: meta-llama/Llama-3.1-8B
  learning_rate: 5e-6
  per_device_train_batch_size: 2

rlhf:
  inference_tp_size: 8
  actor_learning_rate: 1e-6
  critic_learning_rate: 5e-6
  per_device_generation_batch_size: 16
  per_device_training_batch_size: 4
