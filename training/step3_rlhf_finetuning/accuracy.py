"""Which of several rewards says whether an answer is right."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tercet.utils.errors import UserError

NONE = "none"
CORRECTNESS_WORDS = {"accuracy", "accurate", "acc", "correct", "correctness", "right", "answer", "match", "solved"}
SHAPING_WORDS = {"format", "formatted", "formatting", "length", "len", "penalty", "overlong", "repetition"}


@dataclass(frozen=True)
class AccuracyReward:
    name: str  # as it is logged, such as "reward/exact_match"
    is_certain: bool  # if not, it is only the first function whose name does not suggest another purpose


def choose_accuracy_reward(
    asked: str | None, rewards: Sequence[str], functions: Sequence[str], environment: str | None
) -> AccuracyReward | None:
    """`asked` is --accuracy_reward. The others are logged names: of all rewards, and of candidate functions."""
    if asked is not None:
        return _named(asked, rewards)
    if environment:
        return AccuracyReward(environment, is_certain=True)
    candidates = [name for name in functions if not _words(name) & SHAPING_WORDS]
    if about_correctness := [name for name in candidates if _words(name) & CORRECTNESS_WORDS]:
        return AccuracyReward(about_correctness[0], is_certain=True)
    return AccuracyReward(candidates[0], is_certain=False) if candidates else None


def _named(asked: str, rewards: Sequence[str]) -> AccuracyReward | None:
    """A function may also be named as --reward_function names it."""
    name = f"reward/{asked.rpartition(':')[2].removeprefix('reward/')}"
    if name in rewards:
        return AccuracyReward(name, is_certain=True)
    if asked.lower() == NONE:
        return None
    choices = ", ".join([*(it.removeprefix("reward/") for it in rewards), NONE])
    raise UserError(f"--accuracy_reward {asked} is not one of the rewards. Choose from: {choices}.")


def _words(name: str) -> set[str]:
    """Those of a name in snake case or camel case."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
