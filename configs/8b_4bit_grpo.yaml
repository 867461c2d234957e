# GRPO with answers of up to 4,096 tokens, for an 8B model in four bits on one 24 GB GPU. It needs bitsandbytes.
#   tercet rlhf --config 8b_4bit_grpo --data_path PROMPTS --reward_function FILE:NAME --output_dir OUT
# Not run on a GPU. docs/null-gpu.md has its memory on a mock one.
actor_model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
data_path: openai/gsm8k:main:train
reward_function: gsm8k_reward.py:exact_match
algorithm: grpo
load_in_4bit: true
lora_dim: 16
gradient_checkpointing: true
num_generations: 8
max_prompt_seq_len: 1024
max_answer_seq_len: 4096
per_device_generation_batch_size: 2
generation_batches: 8
per_device_training_batch_size: 128
release_inference_cache: true
