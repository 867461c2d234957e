"""Puts rewards on a common scale, so that their level and units change no update."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tercet.utils.stats import RunningMoments

Values = NDArray[np.float64]


@dataclass
class RewardScale:
    """Standardises rewards, and clips a very low one if nothing like it has occurred before.

    Clipping changes which action is worth most. So a high reward is never clipped, and neither is a low one that
    recurs, such as a rare but costly failure.
    """

    moments: RunningMoments = field(default_factory=RunningMoments)
    largest_shortfalls: list[float] = field(default_factory=lambda: [0.0, 0.0])  # of the whole run, in rising order

    @property
    def has_seen_a_reward(self) -> bool:
        return bool(self.moments.count or self.moments.latest)

    def __call__(self, rewards: Values, group_size: int, clip: float) -> tuple[Values, float]:
        """The standardised rewards, and the share of them that was clipped. NaN stands for no reward, and stays."""
        known = ~np.isnan(rewards)
        if not known.any():
            return rewards, 0.0
        self.moments.add(rewards[known].tolist())
        shortfalls = np.where(known, _typical(rewards, group_size) - rewards, 0.0)
        self.largest_shortfalls = np.sort([*self.largest_shortfalls, *shortfalls])[-2:].tolist()
        limit = max(clip * self.moments.deviation, self.largest_shortfalls[0])
        clipped, rewards = shortfalls > limit, rewards.copy()
        # Towards twice the limit. A hard clip could tie this answer with a better one.
        rewards[clipped] += shortfalls[clipped] - limit * (2 - limit / shortfalls[clipped])
        return self.moments.standardise(rewards), float(clipped[known].mean())


def _typical(rewards: Values, group_size: int) -> Values:
    """For each answer, the median reward of its group or of the whole batch, whichever is lower.

    A hard prompt's answers then do not look like outliers, nor does a failure beside its group's one success.
    """
    in_batch = np.full_like(rewards, np.nanmedian(rewards))
    if group_size == 1:
        return in_batch
    groups = np.sort(rewards.reshape(-1, group_size))  # NaN comes last
    upper_middle = np.count_nonzero(~np.isnan(groups), axis=1) // 2
    return np.minimum(in_batch, groups[np.arange(len(groups)), upper_middle].repeat(group_size))
