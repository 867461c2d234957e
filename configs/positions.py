"""The task of positions.yaml: name the number at a place in a list. Run this file to write its data into data/."""

import json
import random
import re
from pathlib import Path
from typing import Any

PLACES = ("first", "second", "third", "fourth", "fifth")
SPLITS = {"train": 2000, "tune": 200, "test": 256}


def right_number(completions: list[str], answer: list[str], log_metric: Any, **_: Any) -> list[float]:
    """Any wording will do, but only one number, or a copy of the list would count."""
    named = [re.findall(r"\d+", re.sub(r"\[.*?\]", "", text)) for text in completions]
    log_metric("one_number", sum(len(numbers) == 1 for numbers in named) / len(named))
    return [float(numbers == [expected]) for numbers, expected in zip(named, answer, strict=True)]


def problem(chance: random.Random) -> dict[str, str]:
    numbers, place = chance.sample(range(10, 100), len(PLACES)), chance.randrange(len(PLACES))
    return {"prompt": f"What is the {PLACES[place]} number in the list {numbers}?", "answer": str(numbers[place])}


if __name__ == "__main__":
    Path("data").mkdir(exist_ok=True)
    for split, count in SPLITS.items():
        chance, file = random.Random(split), Path(f"data/positions_{split}.jsonl")
        file.write_text("".join(json.dumps(problem(chance)) + "\n" for _ in range(count)))
        print(f"{file}: {count} problems")
