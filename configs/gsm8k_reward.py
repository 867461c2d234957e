"""The reward of gsm8k.yaml."""

import re
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"(?<![\d.])-?\d[\d,]*(?:\.\d+)?")


def final_number(text: str) -> Decimal | None:
    """The first number after "####", as GSM8K writes it, or else the last number."""
    _, marker, rest = text.rpartition("####")
    numbers = NUMBER.findall(rest)
    return Decimal(numbers[0 if marker else -1].replace(",", "")) if numbers else None


def exact_match(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    pairs = zip(map(final_number, completions), map(final_number, answer), strict=True)
    return [float(found is not None and found == expected) for found, expected in pairs]
