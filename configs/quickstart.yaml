# A few minutes on two CPU cores: distilgpt2 learns to answer, to stop, and to be friendly about it.
# quickstart_pairs.jsonl is model-written and model-labelled: 130 everyday tips, put into a friendly, a plain and
# a rude voice with stock phrases. Friendly beats plain, and plain beats rude.
model_name_or_path: distilbert/distilgpt2
data_path: quickstart_pairs.jsonl
eval_fraction: 0.2
add_eot_token: true
eot_token: <|end|> # not in GPT-2's vocabulary, so it is really added

sft:
  learning_rate: 1e-4
  per_device_train_batch_size: 8
  num_train_epochs: 2

reward:
  learning_rate: 1e-4
  per_device_train_batch_size: 8

rlhf:
  max_prompt_seq_len: 64
  max_answer_seq_len: 48
  actor_learning_rate: 2e-5
  critic_learning_rate: 2e-5
  max_steps: 12
  eval_interval: 6
