"""The updates of an iteration. Each rank trains on those of an update's answers that it sampled."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tercet.training.step3_rlhf_finetuning.advantages import Experience, Targets, ValueScale
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.planning import RLHFPlan
from tercet.training.step3_rlhf_finetuning.trajectory import token_mean
from tercet.utils import distributed
from tercet.utils.batch import Batch, Floats, Ints, upload
from tercet.utils.engine.trainer import Job, Loss, Trainer, Work, likelihood, update_together
from tercet.utils.models.head import Distribution
from tercet.utils.objectives import losses

NO_UPDATE = {"loss": 0.0, "grad_norm": 0.0, "learning_rate": 0.0, "clip_fraction": 0.0}


class Updates:
    def __init__(self, plan: RLHFPlan, actor: Trainer, critic: Trainer | None, value_scale: ValueScale) -> None:
        self.plan, self.flags, self.actor, self.critic, self.value_scale = plan, plan.flags, actor, critic, value_scale
        fresh = critic is not None and not critic.role.spec.has_scoring_head
        usual = min(math.ceil(plan.steps / 10), 10, plan.steps - 1) if fresh else 0
        self.critic_alone = usual if plan.flags.critic_warmup_steps is None else plan.flags.critic_warmup_steps

    def is_single(self, answers: int, number: int) -> bool:
        """Whether the actor takes exactly one step in this iteration."""
        return answers <= self.plan.sizes.update and self.flags.ppo_epochs == 1 and number > self.critic_alone

    def __call__(self, experience: Experience, targets: Targets, number: int) -> dict[str, float]:
        if not targets.scored:
            return NO_UPDATE
        generator, size = np.random.default_rng([self.flags.seed, number, 1]), self.plan.sizes.update
        objective, updates = Objective(experience, targets, self.flags), []
        skips = not self.actor.network.balancing_weight  # the routers learn from every answer
        for order in (generator.permutation(targets.scored) for _ in range(self.flags.ppo_epochs)):
            for chosen in np.array_split(order, math.ceil(len(order) / size)):
                jobs = []
                if number > self.critic_alone:
                    work = [objective.of_actor(chosen, skips), *self._pretraining(len(chosen), generator)]
                    jobs.append(Job(self.actor, work, self.plan.learning_rate_factor(number, self.critic_alone)))
                if self.critic:
                    work = [objective.of_critic(chosen, *self.value_scale.value_units)]
                    jobs.append(Job(self.critic, work, self.plan.learning_rate_factor(number), "critic_"))
                updates.append(update_together(jobs, all_or_none=self.flags.align_overflow))
        names = dict.fromkeys(name for update in updates for name in update)
        means = {name: float(np.mean([update.get(name, 0.0) for update in updates])) for name in names}
        means |= {"ratio": 1 + means.get("ratio", 0.0)} if number > self.critic_alone else {}
        return NO_UPDATE | means | {"sampler_mismatch": objective.sampler_mismatch()}

    def _pretraining(self, count: int, generator: np.random.Generator) -> list[Work]:
        if (blocks := self.plan.pretraining) is None:
            return []
        rows = blocks.take(generator.choice(len(blocks), min(count, len(blocks)), replace=False))
        return [likelihood(rows, self.flags.unsup_coef, "unsupervised_loss", (Distribution(),))]


class Objective:
    """The losses of one iteration. `chosen` are the places of an update's answers, and `own` numbers this rank's."""

    def __init__(self, experience: Experience, targets: Targets, flags: RLHFFlags) -> None:
        self.experience, self.targets, self.flags, self.rollout = experience, targets, flags, experience.rollout
        self._lengths = self.rollout.pooled([len(it.log_probs) for it in self.rollout.own])
        self._old = dict(enumerate(map(torch.from_numpy, experience.old or ())))  # a single update fills it
        # An answer without advantage, as in a group whose rewards are tied, has no gradient unless there is a KL term.
        self._idle = [] if targets.kl_weight else [at for at, it in enumerate(targets.advantages) if not it.any()]

    def of_actor(self, chosen: Ints, skips: bool) -> Work:
        experience, targets, flags = self.experience, self.targets, self.flags
        policy_loss, sampled = getattr(losses, flags.policy_loss), [it.log_probs for it in self.rollout.own]

        def per_token(log_probs: Tensor, batch: Batch, own: list[int]) -> dict[str, Tensor]:
            old = log_probs.detach() if experience.old is None else _joined(experience.old, own)
            if experience.old is None:
                self._old.update(zip(own, old.split(batch.answer_lengths), strict=True))
            ratios = losses.Ratios(log_probs, old, batch.answer_lengths, flags.ratio_bounds, flags.dual_clip_ratio)
            loss, clipped = policy_loss(ratios, _joined(targets.advantages, own))
            if flags.importance_cap:
                loss = loss * losses.importance_weights(old, _joined(sampled, own), flags.importance_cap)
            if targets.kl_weight:
                loss = loss + targets.kl_weight * losses.kl_loss(log_probs, _joined(experience.reference, own))
            return {"loss": loss, "clip_fraction": clipped, "ratio": (log_probs - old).expm1()}

        by_token = experience.old is None or flags.policy_loss != "sequence_clipped"
        return replace(self._averaged(chosen, per_token, self._idle if skips else ()), by_token=by_token)

    def of_critic(self, chosen: Ints, shift: float, scale: float) -> Work:
        def per_token(output: Tensor, _: Batch, own: list[int]) -> dict[str, Tensor]:
            old, returns = _joined(self.experience.values, own), _joined(self.targets.returns, own)
            return {"loss": losses.value_loss((output - shift) / scale, old, returns, self.flags.clip_range_value)}

        return self._averaged(chosen, per_token)

    def sampler_mismatch(self) -> float:
        trained = torch.cat(list(self._old.values()) or [torch.zeros(0)]).cpu().numpy()
        sampled = np.concatenate([self.rollout.own[at].log_probs for at in self._old] or [trained])
        return token_mean([np.abs(trained - sampled)])

    def _averaged(self, chosen: Ints, per_token: Loss, idle: Sequence[int] = ()) -> Work:
        weights = np.zeros(len(self.rollout), dtype=np.float32)
        prompts, limit = chosen // self.rollout.group_size, self.flags.max_answer_seq_len or 0
        weights[chosen] = losses.token_weights(self.flags.loss_aggregation, self._lengths[chosen], prompts, limit)
        weights = weights[self.rollout.places]
        members = np.setdiff1d(np.flatnonzero(weights), idle)

        def loss(output: Tensor, batch: Batch, picked: list[int]) -> dict[str, Tensor]:
            own = members[picked].tolist()
            weight = upload(weights[own].repeat(batch.answer_lengths), distributed.device())
            return {name: (values * weight).sum() for name, values in per_token(output, batch, own).items()}

        return Work([(self.rollout.own[at].sample,) for at in members], loss)


def _joined(arrays: Sequence[Floats], own: list[int]) -> Tensor:
    return upload(np.concatenate([arrays[at] for at in own]), distributed.device())
