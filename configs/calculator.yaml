model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

sft:
  data_path: data/calculator_sft.jsonl
  per_device_train_batch_size: 8
  learning_rate: 1e-4

rlhf:
  data_path: data/calculator_train.jsonl
  eval_data_path: data/calculator_tune.jsonl
  tools: calculator.py:calculator
  reward_function: calculator.py:right_result
  algorithm: dr_grpo
  max_turns: 2
  max_answer_seq_len: 80
  per_device_generation_batch_size: 6
  max_steps: 10
  eval_interval: 0
  eval_temperature: 0
