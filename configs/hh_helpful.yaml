# All three stages on the helpfulness part of Anthropic's HH dialogues.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
data_path: trl-lib/hh-rlhf-helpful-base
data_split: 2,4,4
add_eot_token: true
eot_token: <|end|>
max_seq_len: 512

sft:
  learning_rate: 1e-4

reward:
  learning_rate: 3e-5

rlhf:
  max_prompt_seq_len: 256
  max_answer_seq_len: 128
  actor_learning_rate: 1e-5
  critic_learning_rate: 1e-5
