"""Dynamic sampling (Yu et al., 2025): other prompts take the place of those whose answers all get one reward."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.utils.objectives.advantages import tied

Values = NDArray[np.float64]


def with_mixed_groups(
    rollout: Rollout, rewards: Values, more: Callable[[int, int], tuple[Rollout, Values]], rounds: int
) -> tuple[Rollout, Values, int]:
    """At most as many groups, their rewards, and how many were sampled. `more` takes a round and a number of prompts.

    Rewards are by place, as everywhere. If no group is mixed, the first ones stay.
    """
    size, wanted = rollout.group_size, len(rollout) // rollout.group_size
    parts, kept, found, sampled = [], [], 0, 0
    for number in range(rounds):
        # A round costs as long as its longest answer, so ask for as many as the share so far suggests.
        count = min(math.ceil((wanted - found) * sampled / max(found, 1)), wanted)
        latest, scores = more(number, count) if number else (rollout, rewards)
        groups = scores.reshape(-1, size)
        mixed = np.flatnonzero(~tied(groups))[: wanted - found]
        parts.append(latest.only(mixed.tolist()))
        kept.append(groups[mixed].ravel())
        found, sampled = found + len(mixed), sampled + len(groups)
        if found == wanted:
            break
    return (Rollout.joined(parts), np.concatenate(kept), sampled) if found else (rollout, rewards, sampled)
