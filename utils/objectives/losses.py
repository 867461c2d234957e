"""Losses as plain tensor functions. Each returns one value per pair or token; the caller averages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from tercet.utils.batch import Ints


def preference_loss(margins: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Bradley-Terry loss of chosen minus rejected, with labels assumed flipped at the given rate."""
    return -(1 - label_smoothing) * logsigmoid(margins) - label_smoothing * logsigmoid(-margins)


def reward_loss(chosen: Tensor, rejected: Tensor, centring: float) -> Tensor:
    """The preference loss leaves the scores' level free. The second term pins it near zero."""
    return preference_loss(chosen - rejected) + centring * (chosen + rejected).square()


def dpo_margins(log_probs: Tensor, reference: Tensor, beta: float) -> Tensor:
    """[2 * pairs] answer log-probabilities, chosen and rejected in turn -> [pairs] implicit reward margins."""
    rewards = beta * (log_probs - reference)
    return rewards[0::2] - rewards[1::2]


class Ratios(NamedTuple):
    """Of the M actions of some answers, laid end to end."""

    log_probs: Tensor  # [M]
    old_log_probs: Tensor  # [M]
    lengths: Sequence[int]  # of the answers
    bounds: tuple[float, float]
    dual_clip: float = math.inf  # the highest ratio at which a negative advantage still has a gradient


def clipped(ratios: Ratios, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """PPO's policy loss, and where the clip was in force."""
    return _pessimistic((ratios.log_probs - ratios.old_log_probs).exp(), advantages, ratios)


def sequence_clipped(ratios: Ratios, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """GSPO (Zheng et al., 2025): each token has its answer's ratio, the geometric mean, but its own gradient."""
    log_ratios = ratios.log_probs - ratios.old_log_probs
    means = torch.cat([answer.mean().expand_as(answer) for answer in log_ratios.detach().split(list(ratios.lengths))])
    return _pessimistic((means + (log_ratios - log_ratios.detach())).exp(), advantages, ratios)


def capped_weight(ratios: Ratios, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """CISPO (MiniMax, 2025): the ratio only weighs a token, so that no clip takes its gradient away."""
    ratio = (ratios.log_probs - ratios.old_log_probs).detach().exp()
    return -ratio.clamp(max=ratios.bounds[1]) * advantages * ratios.log_probs, ratio > ratios.bounds[1]


def _pessimistic(ratio: Tensor, advantages: Tensor, settings: Ratios) -> tuple[Tensor, Tensor]:
    """PPO's clip leaves a negative advantage's ratio unbounded. The dual clip (Ye et al., 2020) bounds that too."""
    most = max(settings.dual_clip, settings.bounds[1])
    plain, bounded = -advantages * ratio.clamp(max=most), -advantages * ratio.clamp(*settings.bounds)
    return torch.maximum(plain, bounded), (bounded > plain) | ((ratio > most) & (advantages != 0))


def importance_weights(old_log_probs: Tensor, sampled_log_probs: Tensor, cap: float) -> Tensor:
    """The sampler rounds differently, so it is not quite the policy that is trained (Yao et al., 2025)."""
    return (old_log_probs - sampled_log_probs).exp().clamp(max=cap)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def kl_loss(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Half the squared log-ratio: on the policy's own samples, its gradient is that of the KL divergence."""
    return 0.5 * (log_probs - reference).square()


def token_weights(aggregation: str, lengths: NDArray[np.float64], prompts: Ints, limit: int) -> NDArray[np.float64]:
    """From the lengths of an update's answers, and the prompt that each is to, the weight of each one's tokens."""
    if aggregation == "limit":
        return np.full_like(lengths, 1 / (len(lengths) * limit))
    units = {"token": np.zeros_like(prompts), "prompt": prompts, "answer": np.arange(len(prompts))}[aggregation]
    tokens = np.bincount(units, lengths)
    return 1 / (tokens[units] * np.count_nonzero(tokens))
