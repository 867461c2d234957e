"""Reward functions for the tests, in the styles in which people write them for TRL."""

import math


def letter(completions, **_):
    return [text.count("e") / max(len(text), 1) for text in completions]


def capitals(completions, **_):
    return [sum(map(str.isupper, text)) / max(len(text), 1) for text in completions]


def shifted(completions):
    return [1000 + 500 * value for value in letter(completions)]


def brevity(completion_ids, **_):
    return [-len(ids) for ids in completion_ids]


def constant(prompts, completions):
    return [1.0] * len(prompts)


async def column(prompts, completions, rejected, **_):
    assert all(isinstance(text, str) for text in prompts + completions)
    return [float(text[4:-1]) if int(text[4:-1]) % 2 else None for text in rejected]


def conversational(prompts, completions, extra, **_):
    assert prompts[0][0]["role"] == "user" and completions[0][0]["role"] == "assistant"
    return [row["value"] for row in extra]


def raises(completions, rejected, trainer_state, **_):
    return [1 / (trainer_state.global_step < 2 or text != "No, 7.") for text in rejected]


def infinite(completions, trainer_state, **_):
    return [math.inf if trainer_state.global_step == 2 else 0.0 for _ in completions]


def too_few(completions, **_):
    return [0.0]


def even(completion_ids, **_):
    return [len(ids) % 2 == 0 for ids in completion_ids]
