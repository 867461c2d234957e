"""Reward functions for the tests, in the styles in which people write them for TRL."""

import math
import random
import zlib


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


def letter_with_a_failure(completions, **_):
    """The first answer of every call gets far less."""
    first, *others = letter(completions)
    return [first - 4, *others]


def never(completions, **_):
    return [None] * len(completions)


def gamble(completion_ids, trainer_state, log_metric, **_):
    """Trying, which is a low first id, costs 0.01 and wins 1 in 4% of cases. Not trying is worth 0."""
    chance, tries = random.Random(trainer_state.global_step), [ids[0] < 200 for ids in completion_ids]
    log_metric("tries", sum(tries) / len(tries))
    return [(chance.random() < 0.04) - 0.01 if tried else 0.0 for tried in tries]


def two_scales(prompts, completion_ids, log_metric, **_):
    """One prompt in 33 gets 9 for a low first id, and otherwise 6. The others get 0 or 1, tied within their groups."""
    keys, good = [zlib.crc32(prompt.encode()) for prompt in prompts], [ids[0] < 200 for ids in completion_ids]
    log_metric("good", sum(good) / len(good))
    return [6.0 + 3 * is_good if key % 33 == 0 else key % 2 for key, is_good in zip(keys, good, strict=True)]


def information_correct(completions, **_):
    return [0.0] * len(completions)


def is_short(completions, **_):
    return [1.0] * len(completions)


def length_penalty(completion_ids, **_):
    return [-0.001 * len(ids) - 1e-6 * ids[0] for ids in completion_ids]
