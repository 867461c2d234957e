"""From scores to an advantage for every action."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout, token_mean
from tercet.utils.batch import Floats
from tercet.utils.objectives import advantages as estimators


@dataclass
class ValueScale:
    """A critic that was a reward model speaks in its own units, so it is standardised too, once."""

    value_units: tuple[float, ...] = ()  # the shift and the scale

    def __call__(self, outputs: list[Floats]) -> list[Floats]:
        if not self.value_units:
            mean = token_mean(outputs)
            self.value_units = (mean, token_mean([np.square(it - mean) for it in outputs]) ** 0.5 or 1.0)
        return [(output - self.value_units[0]) / self.value_units[1] for output in outputs]


@dataclass
class KLPrice:
    kl_coef: float

    def adapt(self, kl: float, answers: int, flags: RLHFFlags) -> None:
        """Ziegler et al.'s (2019) proportional controller."""
        if flags.kl_target is not None and self.kl_coef:
            error = min(max(kl / flags.kl_target - 1, -0.2), 0.2)
            self.kl_coef *= 1 + error * min(answers / flags.kl_horizon, 1.0)


@dataclass(frozen=True)
class Experience:
    """What the models make of a rollout: for each of this rank's answers, an array with an entry for each action."""

    rollout: Rollout
    old: list[Floats] | None  # the actor's log-probabilities; None if there is one update, which computes them anyway
    reference: list[Floats]  # empty where KL costs nothing
    values: list[Floats]  # empty without a critic
    teacher: Sequence[Floats] = ()  # its log-probabilities less the actor's

    @property
    def log_ratios(self) -> list[Floats]:
        own = self.old or [trajectory.log_probs for trajectory in self.rollout.own]
        return [mine - theirs for mine, theirs in zip(own, self.reference or own, strict=True)]


@dataclass(frozen=True)
class Targets:
    advantages: list[Floats]  # as in `Experience`
    returns: list[Floats]  # what a critic learns
    kl_weight: float = 1.0  # of the KL term in the loss
    scored: Sequence[int] = ()  # the places of all ranks' answers that are not left out


def estimate(experience: Experience, scores: NDArray[np.float64], kl_coef: float, flags: RLHFFlags) -> Targets:
    """`scores` are standardised, by place, and NaN for an answer that is left out.

    In every method, a nat of KL costs `kl_coef` deviations of the reward, and a penalty as many as it says.
    """
    rollout = experience.rollout
    in_reward, in_loss = (kl_coef * (flags.method.kl_in == place) for place in ("reward", "loss"))
    cut = np.array([not it.stopped for it in rollout.own], dtype=float)
    by_method = _from_critic if flags.method.has_critic else _from_groups
    targets = by_method(experience, scores, flags.missing_eos_penalty * cut, in_reward, flags)
    if experience.teacher:
        pairs = zip(targets.advantages, experience.teacher, strict=True)
        targets = replace(targets, advantages=[own + flags.distill_coef * gaps for own, gaps in pairs])
    masked = rollout.pooled(cut) > 0 if flags.mask_truncated_completions else False
    scored = np.flatnonzero(~(np.isnan(scores) | masked)).tolist()
    return replace(targets, kl_weight=targets.kl_weight * in_loss, scored=scored)


def _from_critic(
    experience: Experience, scores: NDArray[np.float64], penalties: NDArray[np.float64], kl: float, flags: RLHFFlags
) -> Targets:
    """The critic learns the plain returns, and only the policy trades bias for variance (Yue et al., 2025)."""
    finals, raw, returns = scores[experience.rollout.places] - penalties, [], []
    for final, log_ratio, values in zip(finals, experience.log_ratios, experience.values, strict=True):
        rewards = estimators.token_rewards(final, log_ratio, kl)
        gae = partial(estimators.gae, rewards, values, flags.gamma)
        raw.append(gae(estimators.policy_lambda(len(values)) if flags.lam is None else flags.lam))
        returns.append((gae(1.0) if flags.lam is None else raw[-1]) + values)
    # Centred, but not rescaled, or a small penalty would act like a large one.
    mean = token_mean([it for it, final in zip(raw, finals, strict=True) if not np.isnan(final)])
    return Targets([advantages - mean for advantages in raw], returns)


def _from_groups(
    experience: Experience, scores: NDArray[np.float64], penalties: NDArray[np.float64], kl: float, flags: RLHFFlags
) -> Targets:
    """Costs stay out of the estimator, which might blow them up in a group whose rewards are tied."""
    rollout, log_ratios = experience.rollout, experience.log_ratios
    costs = rollout.pooled(penalties + kl * np.array([log_ratio.sum() for log_ratio in log_ratios]))
    size = rollout.group_size if rollout.group_size > 1 else len(rollout)  # under a teacher alone, all are one group
    groups, costs = (np.where(np.isnan(scores), np.nan, it).reshape(-1, size) for it in (scores, costs))
    if flags.method.estimator == "leave_one_out":
        relative = estimators.leave_one_out(groups)
    else:
        relative = estimators.group_relative(groups, flags.scale_rewards)
    gain = estimators.amplification(relative, groups)
    each = (relative - gain * estimators.leave_one_out(costs)).ravel()[rollout.places]
    spread = [np.full_like(log_ratio, advantage) for log_ratio, advantage in zip(log_ratios, each, strict=True)]
    return Targets(spread, [], gain)
