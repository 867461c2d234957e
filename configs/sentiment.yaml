# distilgpt2 learns to continue the opening of a film review in a positive way. Runs on a CPU.
#   python scripts/sentiment_prompts.py
#   tercet rlhf --config configs/sentiment.yaml --output_dir output/sentiment
# docs/recipes.md has the results, and the flags for RLOO.
actor_model_name_or_path: distilbert/distilgpt2
reward_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_label: POSITIVE
data_path: data/sentiment_train.jsonl
eval_data_path: data/sentiment_dev.jsonl

objective: text
max_prompt_seq_len: 32
max_answer_seq_len: 16
temperature: 1
missing_eos_penalty: 0 # a continuation is not meant to end

per_device_generation_batch_size: 32
max_steps: 62 # 1,984 answers
per_device_training_batch_size: 16
ppo_epochs: 2
actor_lora_dim: 16 # for the same reward, adapters drift less far than the full weights
actor_lora_learning_rate: 1.2e-3
actor_weight_decay: 5 # shrinks the adapters, so what the reward does not keep up fades
critic_lora_dim: 16
critic_lora_learning_rate: 7e-4
critic_warmup_steps: 0
lr_scheduler_type: linear
lam: 0.7
kl_coef: 0.065
eval_interval: 0
max_eval_rows: 2000
