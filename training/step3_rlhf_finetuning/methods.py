"""PPO, GRPO and RLOO. They differ in how scores become advantages, and in where the KL penalty goes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tercet.training.step3_rlhf_finetuning.config import RLHFFlags
from tercet.utils import advantages as estimators
from tercet.utils.batch import Batch, Floats, Row
from tercet.utils.engine.trainer import Work
from tercet.utils.losses import kl_loss, policy_loss, value_loss


@dataclass(frozen=True)
class Experience:
    """An iteration's answers. Each list has an array for each answer, with an entry for each of its tokens."""

    rows: list[Row]
    scores: Floats  # [answers] standardised, clipped and penalised
    sampled: list[Floats]  # log-probabilities from the sampler
    old: list[Floats] | None  # from the trainer; None if the answers serve one update, which computes them anyway
    reference: list[Floats]
    values: list[Floats]  # empty without a critic
    kl_coef: float

    @property
    def log_ratios(self) -> list[Floats]:
        return [mine - theirs for mine, theirs in zip(self.old or self.sampled, self.reference, strict=True)]


def estimate(experience: Experience, flags: RLHFFlags) -> tuple[list[Floats], list[Floats]]:
    """Advantages, and for PPO the returns that its critic learns."""
    scores, log_ratios = experience.scores, experience.log_ratios
    if flags.algorithm == "ppo":
        raw = [
            estimators.gae(estimators.token_rewards(score, ratio, experience.kl_coef), values, flags.gamma, flags.lam)
            for score, ratio, values in zip(scores, log_ratios, experience.values, strict=True)
        ]
        return estimators.whiten(raw), [it + values for it, values in zip(raw, experience.values, strict=True)]
    if flags.algorithm == "grpo":  # its KL term is in the loss
        each = estimators.group_normalised(scores.reshape(-1, flags.answers_per_prompt))
    else:
        penalised = scores - experience.kl_coef * np.array([ratio.sum() for ratio in log_ratios])
        each = estimators.leave_one_out(penalised.reshape(-1, flags.answers_per_prompt))
    return [np.full_like(ratio, value) for value, ratio in zip(each.ravel(), log_ratios, strict=True)], []


def actor_work(experience: Experience, advantages: list[Floats], chosen: Sequence[int], flags: RLHFFlags) -> Work:
    tokens = sum(len(advantages[index]) for index in chosen)

    def loss(log_probs: Tensor, _: Batch, picked: list[int]) -> dict[str, Tensor]:
        def joined(arrays: list[Floats]) -> Tensor:
            return _joined(arrays, chosen, picked, log_probs.device)

        old = log_probs.detach() if experience.old is None else joined(experience.old)
        losses, clipped = policy_loss(log_probs, old, joined(advantages), flags.clip_range)
        if flags.algorithm == "grpo":
            losses = losses + experience.kl_coef * kl_loss(log_probs, joined(experience.reference))
        shares = {
            "loss": losses,
            "clip_fraction": clipped,
            "ratio": (log_probs - old).exp(),
            "sampler_mismatch": (old - joined(experience.sampled)).abs(),
        }
        return {name: values.sum() / tokens for name, values in shares.items()}

    return Work([experience.rows[index] for index in chosen], loss)


def critic_work(
    experience: Experience, returns: list[Floats], chosen: Sequence[int], flags: RLHFFlags, units: Sequence[float]
) -> Work:
    """`units` are the shift and scale that put the critic's output into the rewards' units."""
    tokens = sum(len(returns[index]) for index in chosen)

    def loss(output: Tensor, _: Batch, picked: list[int]) -> dict[str, Tensor]:
        old, targets = (_joined(arrays, chosen, picked, output.device) for arrays in (experience.values, returns))
        return {"loss": value_loss((output - units[0]) / units[1], old, targets, flags.clip_range_value).sum() / tokens}

    return Work([experience.rows[index] for index in chosen], loss)


def adapted_kl_coef(coefficient: float, kl: float, answers: int, flags: RLHFFlags) -> float:
    """Ziegler et al.'s (2019) proportional controller."""
    if flags.kl_target is None:
        return coefficient
    error = min(max(kl / flags.kl_target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(answers / flags.kl_horizon, 1.0))


def _joined(arrays: list[Floats], chosen: Sequence[int], picked: list[int], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([arrays[chosen[index]] for index in picked])).to(device, non_blocking=True)
