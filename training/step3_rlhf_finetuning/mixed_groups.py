"""Dynamic sampling (Yu et al., 2025): other prompts take the place of those whose answers are all equally right."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tercet.training.step3_rlhf_finetuning.accuracy import AccuracyReward
from tercet.training.step3_rlhf_finetuning.rewards import Scores
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.utils.objectives.advantages import tied

Values = NDArray[np.float64]

NO_MIXED_GROUP = (
    "Dynamic sampling found no group whose answers differ in accuracy, so the rewards made no update. If that goes on, "
    "check --accuracy_reward, raise --num_generations, or add prompts that the model sometimes gets right."
)


def with_mixed_groups(
    rollout: Rollout,
    first_scores: Scores,
    more: Callable[[int, int], tuple[Rollout, Scores]],
    rounds: int,
    accuracy: AccuracyReward | None,
) -> tuple[Rollout, Values, int]:
    """At most as many groups, their summed rewards, and how many groups were sampled.

    `more` takes a round and a number of prompts. If no group is mixed, the first ones stay, and all answers of a
    group get its highest reward. Otherwise the other rewards alone would decide the update.
    """
    size, wanted = rollout.group_size, len(rollout) // rollout.group_size
    parts, kept, found, sampled = [], [], 0, 0
    for number in range(rounds):
        # A round costs as long as its longest answer, so ask for as many as the share so far suggests.
        count = min(math.ceil((wanted - found) * sampled / max(found, 1)), wanted)
        latest, scores = more(number, count) if number else (rollout, first_scores)
        groups = scores.values["reward"].reshape(-1, size)
        mixed = np.flatnonzero(~tied(scores.deciding_ties(accuracy, size)))[: wanted - found]
        parts.append(latest.only(mixed.tolist()))
        kept.append(groups[mixed].ravel())
        found, sampled = found + len(mixed), sampled + len(groups)
        if found == wanted:
            break
    if not found:
        groups = first_scores.values["reward"].reshape(-1, size)
        levelled = np.where(np.isnan(groups), np.nan, np.fmax.reduce(groups, axis=1, keepdims=True))
        return rollout, levelled.ravel(), sampled
    return Rollout.joined(parts), np.concatenate(kept), sampled
