"""Advantages as plain array functions. Each array is one answer, with an entry per token and no padding."""

import numpy as np
from numpy.typing import NDArray

from tercet.utils.batch import Floats

Scores = NDArray[np.float64]
"""[prompts, answers], with NaN for an answer that has no score."""

ROUNDING = 1e-8  # of scores that are standardised: a group's deviation is taken to be at least this


def token_rewards(score: float, log_ratio: Floats, kl_coef: float) -> Floats:
    """A KL penalty on every token, and the score on the last."""
    rewards = (-kl_coef * log_ratio).astype(np.float32)
    rewards[-1] += score
    return rewards


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalised advantage estimation. `values[t]` is read before token t; nothing follows the last token."""
    errors = (rewards + gamma * np.append(values[1:], 0) - values).tolist()
    for step in reversed(range(len(errors) - 1)):
        errors[step] += gamma * lam * errors[step + 1]
    return np.array(errors, dtype=np.float32)


def policy_lambda(length: int) -> float:
    """It grows with an answer, so that the final reward reaches its first token with a weight of a third or more."""
    return max(0.95, 1 - 1 / length)


def group_relative(scores: Scores, scale: str) -> Scores:
    """GRPO: each score's distance from its group's mean, in deviations of its "group", the "batch" or "none"."""
    distances = _distances(scores)[0]
    if scale == "none":
        return distances
    spread, others = _distances(scores if scale == "group" else scores.reshape(1, -1))
    return distances / (np.sqrt(np.square(spread).sum(1, keepdims=True) / others) + ROUNDING)


def tied(scores: Scores) -> NDArray[np.bool_]:
    """[prompts] whether a group's scores are all alike, which teaches nothing."""
    return np.count_nonzero(_distances(scores)[0], axis=1) == 0


def leave_one_out(scores: Scores) -> Scores:
    """RLOO: each score less the mean of the others in its group."""
    distances, others = _distances(scores)
    return distances * (others + 1) / others


def amplification(advantages: Scores, scores: Scores) -> float:
    """How much more strongly these advantages follow the scores than RLOO's do. Penalties must grow by as much."""
    plain = leave_one_out(scores)
    return min(float((advantages * plain).sum() / np.square(plain).sum()), 10.0) if plain.any() else 1.0


def _distances(scores: Scores) -> tuple[Scores, Scores]:
    """From the group's mean, and exactly 0 in a tied group or for NaN. Also each answer's number of rivals, from 1."""
    scored = ~np.isnan(scores)
    counts = scored.sum(1, keepdims=True)
    shifted = np.where(scored, scores - np.fmax.reduce(scores, 1, keepdims=True), 0.0)
    distances = (shifted - shifted.sum(1, keepdims=True) / counts.clip(min=1)) * scored
    return distances, (counts - 1.0).clip(min=1)
