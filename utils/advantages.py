"""Advantages as plain array functions. Each array is one answer, with an entry per token and no padding."""

from collections.abc import Sequence

import numpy as np

from tercet.utils.batch import Floats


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


def whiten(advantages: Sequence[Floats]) -> list[Floats]:
    """Mean 0 and deviation 1 over all tokens of all answers."""
    everything = np.concatenate(advantages).astype(np.float64)
    mean, deviation = everything.mean(), everything.std() + 1e-8
    return [((answer - mean) / deviation).astype(np.float32) for answer in advantages]


def group_normalised(scores: Floats) -> Floats:
    """GRPO, on [prompts, answers]: each score's distance from its group's mean, in the group's deviations."""
    return (scores - scores.mean(1, keepdims=True)) / (scores.std(1, ddof=1, keepdims=True) + 1e-4)


def leave_one_out(scores: Floats) -> Floats:
    """RLOO, on [prompts, answers]: each score less the mean of the others in its group."""
    return scores - (scores.sum(1, keepdims=True) - scores) / (scores.shape[1] - 1)
