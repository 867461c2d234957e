# GRPO on grade-school arithmetic, rewarded for the right final number.
#   tercet rlhf --config gsm8k --output_dir output/gsm8k
# The actor must sometimes be right to have anything to learn from, so start from an instruction-tuned model.
actor_model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
data_path: openai/gsm8k:main:train
eval_data_path: openai/gsm8k:main:test
reward_function: gsm8k_reward.py:exact_match

algorithm: grpo
num_generations: 8
per_device_generation_batch_size: 16
max_prompt_seq_len: 256
max_answer_seq_len: 384
max_tokens_per_batch: 4096
actor_learning_rate: 2e-6
kl_coef: 0.02
missing_eos_penalty: 0.5
