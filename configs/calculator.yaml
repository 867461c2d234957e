# Tools on a CPU: step 1 shows SmolLM2 how to call a calculator, and step 3 teaches it to do so for other wordings.
#   python configs/calculator.py
#   tercet run calculator --output_dir output/calculator
# docs/recipes.md has the results.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

sft:
  data_path: data/calculator_sft.jsonl
  per_device_train_batch_size: 8
  learning_rate: 1e-4

rlhf:
  data_path: data/calculator_train.jsonl
  eval_data_path: data/calculator_test.jsonl # the settings were chosen on calculator_tune.jsonl
  tools: calculator.py:calculator
  reward_function: calculator.py:right_result
  max_turns: 2
  max_answer_seq_len: 80
  algorithm: dr_grpo
  num_generations: 6
  per_device_generation_batch_size: 8
  temperature: 1.3 # after step 1 it is so sure of itself that it would try nothing new
  max_steps: 26
  actor_learning_rate: 4e-5
  lr_scheduler_type: linear
  eval_temperature: 0
  eval_interval: 0
