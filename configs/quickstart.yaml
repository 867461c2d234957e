# Minutes on two CPU cores: a base model learns to answer, to stop, and to be friendly about it.
# quickstart_pairs.jsonl is model-written and model-labelled: 130 everyday tips, put into a friendly, a plain and
# a rude voice with stock phrases. Friendly beats plain, and plain beats rude.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
data_path: quickstart_pairs.jsonl
eval_fraction: 0.3
add_eot_token: true
eot_token: <|end|> # not in this model's vocabulary, so it is really added
keep_checkpoints: 0 # once a stage is finished. They would take 6 GB.

sft:
  learning_rate: 5e-5
  per_device_train_batch_size: 8

reward:
  learning_rate: 1e-4
  per_device_train_batch_size: 8

rlhf:
  max_answer_seq_len: 48
  temperature: 0.7
  kl_coef: 0.1
  max_steps: 10
  eval_interval: 5
  eval_temperature: 0.4 # so small a model makes most sense where it takes few chances
  eval_num_generations: 2
