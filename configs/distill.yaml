# On-policy distillation on a CPU: a base model learns from its instruction-tuned sibling, on any prompts.
#   tercet rlhf --config distill --data_path PROMPTS --output_dir output/distill
# docs/recipes.md has the results.
actor_model_name_or_path: HuggingFaceTB/SmolLM2-135M
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
max_answer_seq_len: 48
max_steps: 48
actor_learning_rate: 6e-5
eval_interval: 0
