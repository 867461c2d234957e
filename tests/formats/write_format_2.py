"""Writes format-2.tar.gz: small models, runs and answer files, as the release with format 2 stored them.

    mkdir /tmp/release && git archive 8ad0792 | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/.editable:/tmp/release python tests/formats/write_format_2.py

commands.json in the archive has each run's command. unbroken.json has the metrics and the answers that the
unfinished ones reach in that release.
"""

import contextlib
import json
import random
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

from tercet.training.cli import dispatch
from tercet.training.inference.answer_file import AnswerFile
from tercet.utils.errors import StoppedError
from tests.support import BUNDLED_PAIRS, read_rows, save_model, stop_at, train_tokenizer, write_rows
from tests.training.tools import demonstration

SHAPE = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
SHAPE |= {"num_key_value_heads": 1, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}

COMMON = "--data_path pairs.jsonl --eval_fraction 0.2 --max_steps 4 --dtype fp32"
FIRST = f"{COMMON} --model_name_or_path base --add_eot_token --eot_token <|end|> --per_device_train_batch_size 4"
LATER = f"{COMMON} --model_name_or_path sft --per_device_train_batch_size 4 --learning_rate 1e-2"
LENGTHS = "--max_prompt_seq_len 64 --max_answer_seq_len 8 --per_device_generation_batch_size 4"
ACTOR = f"{COMMON} {LENGTHS} --actor_model_name_or_path sft"
PPO = f"rlhf {ACTOR} --critic_model_name_or_path reward --actor_learning_rate 1e-2 --enable_ema --eval_interval 1"
CALLER = (
    "rlhf --actor_model_name_or_path caller --data_path prompts.jsonl --algorithm grpo --max_answer_seq_len 160 "
    "--max_turns 3 --per_device_generation_batch_size 2 --max_steps 4 --eval_fraction 0.1 --dtype fp32"
)
FINISHED = {
    "sft": f"sft {FIRST} --learning_rate 1e-2",
    "lora": f"sft {FIRST} --lora_dim 2 --lora_learning_rate 1e-2",
    "reward": f"reward {LATER}",
    "dpo": f"dpo {LATER}",
    "rlhf": PPO,
}
UNFINISHED = {  # each is stopped after step 2 of its last stage
    "sft-unfinished": f"sft {FIRST} --learning_rate 1e-2 --zero_stage 2",
    "lora-unfinished": f"sft {FIRST} --lora_dim 2 --lora_learning_rate 1e-2",
    "experts-unfinished": f"sft {FIRST} --model_name_or_path experts --lora_dim 2 --lora_learning_rate 1e-2",
    "dpo-unfinished": f"dpo {LATER} --lora_dim 2",
    "ppo-unfinished": PPO,
    "grpo-unfinished": f"rlhf {ACTOR} --algorithm grpo --reward_function rewards.py:variety rewards.py:is_short "
    "--lora_dim 2 --actor_lora_learning_rate 1e-2",
    # An iteration's 32 answers are trained in updates of 15, 15 and 2.
    "dapo-unfinished": f"rlhf {ACTOR} --algorithm dapo --reward_function rewards.py:variety --actor_learning_rate 1e-2 "
    "--per_device_training_batch_size 15 --mask_truncated_completions false",
    "tools-unfinished": f"{CALLER} --tools tools.py:look --reward_function rewards.py:asks_for_b --lora_dim 2",
    "environment-unfinished": f"{CALLER} --environment tools.py:Shelf --actor_learning_rate 1e-3",
    "run-unfinished": f"run {FIRST} {LENGTHS} --lora_dim 2",
}
GENERATE = (
    "generate --model_name_or_path sft --data_path pairs.jsonl --max_new_tokens 8 --num_generations 2 "
    "--reward_function rewards.py:variety --per_device_generation_batch_size 2 --dtype fp32"
)
EVALUATE = (
    "evaluate --model_name_or_path sft rlhf --data_path pairs.jsonl --max_answer_seq_len 8 "
    "--reward_model_name_or_path reward --dtype fp32"
)

REWARDS = """\
def variety(completions, **_):
    return [len(set(it)) for it in completions]


def is_short(completions, **_):
    return [float(len(it) < 10) for it in completions]


def asks_for_b(completions, **_):
    return [float(any(turn["content"] == "BB" for turn in turns)) for turns in completions]
"""
TOOLS = '''\
def look(key: str) -> str:
    """Looks.

    Args:
        key: What.
    """
    return key.upper() * 2


class Shelf:
    def reset(self, wanted, **_):
        self.wanted, self.found = wanted, 0

    def look(self, key: str) -> str:
        """Looks.

        Args:
            key: What.
        """
        self.found += key == self.wanted
        return look(key)

    def get_reward(self):
        return self.found
'''


def run(command, folder):
    dispatch([*command.split(), "--output_dir", folder])


def write_inputs():
    tokenizer = train_tokenizer(280)
    save_model("base", tokenizer=tokenizer, **SHAPE)
    save_model("experts", "qwen3_moe", tokenizer, max_position_embeddings=128, **SHAPE, **EXPERTS)
    pairs = [{name: " ".join(text.split()[:6]) for name, text in row.items()} for row in BUNDLED_PAIRS[::6]]
    write_rows(Path("pairs.jsonl"), [row for row in pairs if row["chosen"] != row["rejected"]])
    write_rows(Path("prompts.jsonl"), [{"prompt": f"Find {at}.", "wanted": "ab"[at % 2]} for at in range(20)])
    Path("rewards.py").write_text(REWARDS)
    Path("tools.py").write_text(TOOLS)


def write_caller():
    """A model that calls `look`."""
    chance = random.Random(0)
    save_model("untrained", max_position_embeddings=1024, tie_word_embeddings=True)
    write_rows(Path("calls.jsonl"), [demonstration(chance) for _ in range(64)])
    steps = "--max_steps 120 --per_device_train_batch_size 4 --learning_rate 2e-2 --eval_fraction 0"
    run(f"sft --model_name_or_path untrained --data_path calls.jsonl {steps} --keep_checkpoints 0", "caller")
    shutil.rmtree("untrained")
    Path("calls.jsonl").unlink()


def write_answers():
    """A finished file, and one that was interrupted after its first chunk. Returns the lines of the first."""
    add = AnswerFile.add

    def add_and_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    dispatch([*GENERATE.split(), "--output_path", "answers.jsonl"])
    with patch.object(AnswerFile, "add", add_and_stop), contextlib.suppress(KeyboardInterrupt):
        dispatch([*GENERATE.split(), "--output_path", "answers-unfinished.jsonl"])
    return read_rows("answers.jsonl")


def write_everything():
    write_inputs()
    write_caller()
    for name, command in (FINISHED | {"evaluation": EVALUATE}).items():
        run(command, name)
    unbroken = {"answers-unfinished.jsonl": write_answers()}
    for name, command in UNFINISHED.items():
        run(command, name)
        in_stages = command.startswith("run")
        unbroken[name] = read_rows(Path(name, "rlhf" if in_stages else "", "metrics.jsonl"))
        shutil.rmtree(name)
        with stop_at(2, stage="rlhf" if in_stages else None), contextlib.suppress(StoppedError):
            run(command, name)
    Path("unbroken.json").write_text(json.dumps(unbroken))
    Path("commands.json").write_text(json.dumps(FINISHED | UNFINISHED | {"answers": GENERATE, "evaluation": EVALUATE}))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("format-2.tar.gz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), patch("socket.gethostname", lambda: "host"):
        write_everything()
        shutil.rmtree("__pycache__", ignore_errors=True)
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(".")
