"""Tercet from Python. Each function takes its command's flags as keywords, and raises where that would exit.

`data_path` may also be a list of rows or a `Dataset`, and rewards, tools and environments may be callables.
"""

import os
from typing import Any

from tercet.training.api import Result, call
from tercet.utils import __version__
from tercet.utils.errors import StoppedError, TercetError, UserError

__all__ = [
    "Result",
    "StoppedError",
    "TercetError",
    "UserError",
    "__version__",
    "dpo",
    "evaluate",
    "generate",
    "reward",
    "rlhf",
    "run",
    "sft",
]


def sft(**flags: Any) -> Result:
    """Step 1: fine-tune a model on answers, or on plain text."""
    return call("sft", flags)


def reward(**flags: Any) -> Result:
    """Step 2: train a reward model on preference pairs."""
    return call("reward", flags)


def dpo(**flags: Any) -> Result:
    """Train a policy on preference pairs, with no reward model."""
    return call("dpo", flags)


def rlhf(**flags: Any) -> Result:
    """Step 3: optimise a policy against rewards, or towards a teacher."""
    return call("rlhf", flags)


def run(recipe: str | os.PathLike[str] | None = None, **flags: Any) -> Result:
    """All stages. One stage's own flags go in a dict, as in `sft={"learning_rate": 2e-5}`."""
    return call("run", flags, recipe)


def generate(**flags: Any) -> Result:
    """Answer every row's prompt, into a JSON Lines file."""
    return call("generate", flags)


def evaluate(**flags: Any) -> Result:
    """Score models' answers to the same prompts, and give a verdict on each against the first."""
    return call("evaluate", flags)
