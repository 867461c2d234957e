"""The task of calculator.yaml: arithmetic on large numbers. Run this file to write its data into data/."""

import json
import operator
import random
import re
from pathlib import Path
from typing import Any

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# Step 1 sees only the first wording of each, so the others are left for step 3 to learn.
WORDINGS = {
    "+": ("What is {a} + {b}?", "What is the sum of {a} and {b}?", "Increase {a} by {b}."),
    "-": ("What is {a} - {b}?", "Take {b} away from {a}.", "Decrease {a} by {b}."),
    "*": ("What is {a} * {b}?", "What is the product of {a} and {b}?", "How many eggs are in {a} boxes of {b}?"),
}
SPLITS = {"train": 1000, "tune": 100, "test": 256}
DEMONSTRATIONS = 80


def calculator(expression: str) -> int:
    """Works out one operation.

    Args:
        expression: Such as 12 * 34.
    """
    if not (parts := re.fullmatch(r"\s*(\d{1,20})\s*([-+*])\s*(\d{1,20})\s*", expression)):
        raise ValueError("Give two whole numbers, joined by +, - or *.")
    return int(OPERATORS[parts[2]](int(parts[1]), int(parts[3])))


def right_result(completions: list[list[dict[str, Any]]], answer: list[str], **_: Any) -> list[float]:
    """Whether the last number of the last turn is the result."""
    lasts = [re.findall(r"-?\d+", turns[-1]["content"].replace(",", ""))[-1:] for turns in completions]
    return [float(last == [expected]) for last, expected in zip(lasts, answer, strict=True)]


def problem(chance: random.Random, wordings: int = 3) -> dict[str, str]:
    a, b, sign = chance.randrange(1000, 10000), chance.randrange(100, 1000), chance.choice(list(OPERATORS))
    prompt, expression = chance.choice(WORDINGS[sign][:wordings]).format(a=a, b=b), f"{a} {sign} {b}"
    return {"prompt": prompt, "answer": str(calculator(expression)), "expression": expression}


def demonstration(chance: random.Random, schema: dict[str, Any]) -> dict[str, Any]:
    row = problem(chance, wordings=1)
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": row["expression"]}}}
    messages = [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": row["answer"]},
        {"role": "assistant", "content": f"It is {row['answer']}."},
    ]
    return {"messages": messages, "tools": [schema]}


def write(split: str, rows: list[dict[str, Any]]) -> None:
    (file := Path(f"data/calculator_{split}.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{file}: {len(rows)} rows")


if __name__ == "__main__":
    from transformers.utils import get_json_schema

    Path("data").mkdir(exist_ok=True)
    chance = random.Random(0)
    write("sft", [demonstration(chance, get_json_schema(calculator)) for _ in range(DEMONSTRATIONS)])
    for split, count in SPLITS.items():
        write(split, [problem(chance) for _ in range(count)])
