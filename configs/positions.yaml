# A checkable task on a CPU: SmolLM2 learns to name the number at a place in a list. docs/recipes.md has the results.
#   python configs/positions.py
#   tercet rlhf --config positions --output_dir output/positions
actor_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data_path: data/positions_train.jsonl
eval_data_path: data/positions_test.jsonl # the settings were chosen on positions_tune.jsonl
reward_function: positions.py:right_number
system_prompt: Answer briefly.
max_answer_seq_len: 16

algorithm: grpo
kl_coef: 0
num_generations: 8
per_device_generation_batch_size: 8
max_steps: 72
actor_learning_rate: 2e-5
lr_scheduler_type: linear
eval_temperature: 0
eval_interval: 12
