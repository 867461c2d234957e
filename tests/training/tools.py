"""Tools and environments for the tests, as people write them for TRL, and a small model that calls them."""

import random
import sqlite3

from transformers.utils import get_json_schema

from tests.support import save_model, tercet, write_rows


def look(key: str) -> str:
    """Looks.

    Args:
        key: What.
    """
    return key.upper() * 2


def asks_for_b(completions, **_):
    return [float(any(turn["content"] == "BB" for turn in turns)) for turns in completions]


class Shelf:
    """sqlite refuses a connection in any thread but the one that made it."""

    def __init__(self):
        self._database = sqlite3.connect(":memory:")
        self._database.execute("create table looks (key)")

    def reset(self, wanted, **_):
        self.wanted = wanted
        self._database.execute("delete from looks")
        return " Now." if wanted == "a" else None

    def look(self, key: str) -> str:
        """Looks.

        Args:
            key: What.
        """
        self._database.execute("insert into looks values (?)", [key])
        return look(key)

    def get_reward(self):
        return self._database.execute("select count(*) from looks where key = ?", [self.wanted]).fetchone()[0]


def demonstration(chance):
    messages = [{"role": "user", "content": f"Find {chance.randrange(40)}." + chance.choice(["", " Now."])}]
    for key in chance.choices("ab", k=chance.choice([0, 1, 1, 1, 2])):
        call = {"function": {"name": "look", "arguments": {"key": key}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": look(key)}]
    answer = {"role": "assistant", "content": chance.choice(["Here it is.", "Done."])}
    return {"messages": [*messages, answer], "tools": [get_json_schema(look)]}


def make_caller(folder):
    """It calls `look` with a or b, up to twice."""
    chance, base = random.Random(0), save_model(folder / "base", max_position_embeddings=1024)
    data = write_rows(folder / "calls.jsonl", [demonstration(chance) for _ in range(64)])
    steps = {"max_steps": 90, "per_device_train_batch_size": 4, "learning_rate": 2e-2, "eval_fraction": 0}
    tercet("sft", model_name_or_path=base, data_path=data, output_dir=folder / "sft", **steps)
    prompts = [{"prompt": f"Find {number}.", "wanted": "ab"[number % 2]} for number in range(40)]
    write_rows(folder / "prompts.jsonl", prompts)
    return caller_flags(folder)


def caller_flags(folder):
    """Step 3's."""
    return {
        "actor_model_name_or_path": folder / "sft",
        "data_path": folder / "prompts.jsonl",
        **{"tools": f"{__file__}:look", "reward_function": f"{__file__}:asks_for_b", "algorithm": "grpo"},
        **{"max_answer_seq_len": 160, "max_turns": 3, "per_device_generation_batch_size": 4, "max_steps": 2},
        **{"eval_fraction": 0, "actor_learning_rate": 1e-3, "dtype": "fp32"},
    }
