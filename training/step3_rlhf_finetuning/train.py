"""Step 3: generate answers, score them, and train on them."""

import math
from collections.abc import Collection
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from tercet.training.step3_rlhf_finetuning.advantages import Experience, KLPrice, ValueScale, estimate
from tercet.training.step3_rlhf_finetuning.evaluation import Evaluation, Evaluations
from tercet.training.step3_rlhf_finetuning.exam import Exam
from tercet.training.step3_rlhf_finetuning.first_answers import check_answer_limit, require_some_reward
from tercet.training.step3_rlhf_finetuning.health import Health, describe_answers
from tercet.training.step3_rlhf_finetuning.mixed_groups import NO_MIXED_GROUP, with_mixed_groups
from tercet.training.step3_rlhf_finetuning.planning import RLHFPlan, make_plan
from tercet.training.step3_rlhf_finetuning.reward_scale import RewardScale
from tercet.training.step3_rlhf_finetuning.rewards import Rewards, Scores
from tercet.training.step3_rlhf_finetuning.rollouts import Rollouts
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.training.step3_rlhf_finetuning.update import Updates
from tercet.utils import distributed, hardware
from tercet.utils.batch import Floats, Ints, Row
from tercet.utils.engine.balancing import token_budget
from tercet.utils.engine.reference import reference_log_probs
from tercet.utils.engine.runner import Runner
from tercet.utils.engine.weight_copy import WeightCopy
from tercet.utils.files import link
from tercet.utils.generation.actor import Actor
from tercet.utils.generation.decoder import Size
from tercet.utils.generation.draw import Rule
from tercet.utils.generation.sampler import Sampler
from tercet.utils.log import say
from tercet.utils.models.head import Distribution
from tercet.utils.models.networks import Policy
from tercet.utils.models.tensor_parallel import Team
from tercet.utils.objectives.advantages import tied
from tercet.utils.run.memory.estimate import room
from tercet.utils.run.memory.load import Load
from tercet.utils.run.metrics import Step, finite
from tercet.utils.run.task import Task

LOGGED_ANSWERS, LOGGED_GROUPS = 8, 4  # at least
STREAMS_A_ROUND = 2**32  # the further rounds of dynamic sampling draw other noise than any step does


class Reinforcement(Task):
    shown = ("reward", "kl", "answer_length", "entropy", "stop_rate", "tied_groups", "teacher_kl", "tool_calls")

    def __init__(self, plan: RLHFPlan) -> None:
        super().__init__(plan)
        self.plan, self.flags = plan, plan.flags
        self.distribution = Distribution(self.flags.temperature, len(plan.contract.tokenizer))
        for runner in self.runners.values():
            self._attune(runner)
        self.actor, self.critic = self.trainers["actor"], self.trainers.get("critic")
        self.reward_scale, self.value_scale, self.price = RewardScale(), ValueScale(), KLPrice(self.flags.kl_coef)
        self.health, self.evaluations = Health(), Evaluations()
        self.statistics = [self.reward_scale, self.value_scale, self.price, self.health, self.evaluations]
        self.rollouts, self.rewards = self._rollouts(), Rewards(plan.scorers, self.runners)
        self.exam = Exam(self.rollouts, self.rewards, plan.splits.held_out, self.flags)
        self.updates = Updates(plan, self.actor, self.critic, self.value_scale)
        if self.flags.enable_ema:
            device = torch.device("cpu") if self.flags.offload_reference_model else distributed.device()
            self.weight_copies["ema"] = WeightCopy(self.actor, device, torch.float32)
        if len(plan.held_out):
            self.weight_copies["best"] = WeightCopy(self.actor, torch.device("cpu"), self.actor.role.dtype)
        self.latest: Evaluation | None = None

    def step(self, number: int, indices: Ints) -> Step:
        flags, accuracy = self.flags, self.plan.scorers.accuracy
        sampled, scores = self._scored(indices, number, stream=number)
        if number == 1 and (warning := check_answer_limit(sampled, self.plan)):
            self.health.warn("cut", number, warning)
        metrics = scores.figures() | describe_answers(sampled)
        rollout, rewards = sampled, scores.values["reward"]
        if sampled.group_size > 1:
            metrics["tied_groups"] = float(tied(scores.deciding_ties(accuracy, sampled.group_size)).mean())
        if flags.dynamic_sampling:
            more = partial(self._more, number)
            rollout, rewards, metrics["sampled_groups"] = with_mixed_groups(
                sampled, scores, more, flags.max_sampling_rounds, accuracy
            )
            if rollout is sampled:
                self.health.warn("tied", number, NO_MIXED_GROUP)
        with self.clock.phase("score"):
            standard, metrics["clipped_rewards"] = self.reward_scale(rewards, rollout.group_size, flags.clip_reward)
            if not self.reward_scale.has_seen_a_reward:
                require_some_reward(number * len(sampled), number == self.plan.steps, self.plan)
            self.health.watch_rewards(number, scores.figures(), number * len(sampled), self.plan)
            experience = self._experience(rollout, scores, knows_old=not self.updates.is_single(len(rollout), number))
            rewarded = standard if self.plan.scorers.weights else np.zeros_like(standard)  # a teacher's is only shown
            targets = estimate(experience, rewarded, self.price.kl_coef, flags)
        with self.clock.phase("train"):
            metrics |= self.updates(experience, targets, number)
            if flags.enable_ema and targets.scored:
                self.weight_copies["ema"].follow(flags.ema_decay)

        metrics |= {"kl": _kl(experience) if flags.kl_coef else math.nan, "kl_coef": self.price.kl_coef}
        if flags.mask_truncated_completions:
            metrics["masked"] = 1 - len(targets.scored) / len(rollout)
        metrics["reward_spread"] = float(standard[targets.scored].std()) if targets.scored else math.nan
        self.price.adapt(metrics["kl"], len(rollout), flags)
        self.health.watch(number, metrics, None, self.plan)
        tokens = int(distributed.total(sum(len(it.sample) for it in rollout.own)))
        return Step(metrics | {"tokens": tokens}, self._logged(sampled, scores, number))

    def _scored(self, indices: Ints, number: int, stream: int) -> tuple[Rollout, Scores]:
        with self.clock.phase("generate"):
            rollout = self.rollouts(self.plan.splits.train.subset(indices), self.flags.answers_per_prompt, stream)
            if not self.rollouts.actor.sampler.keep_cache:
                hardware.current().release_unused()  # ZeRO-3's streams could not use what the cache has left
        with self.clock.phase("score"):
            return rollout, self.rewards(rollout, self._progress(number))

    def _more(self, number: int, round_: int, count: int) -> tuple[Rollout, Scores]:
        """Prompts from anywhere in the data, so that the steps' own order stays as it is."""
        stream = number + round_ * STREAMS_A_ROUND
        indices = np.random.default_rng([self.flags.seed, stream, 2]).choice(len(self.plan.train), count, replace=False)
        return self._scored(indices, number, stream)

    def _progress(self, step: int) -> TrainerState:
        return TrainerState(epoch=step / self.plan.steps_per_epoch, global_step=step, max_steps=self.plan.steps)

    def _rollouts(self) -> Rollouts:
        plan, flags, generation = self.plan, self.flags, self.plan.generation
        given = room(load := Load.of(plan))
        if load.team_size != (flags.inference_tp_size or 1):
            say(f"Rollouts use teams of {load.team_size} rank(s), which suits this actor and the number of ranks.")
        tokens = None if given.tokens == given.rows * given.length else given.tokens
        size = Size(given.rows, token_budget(flags), given.length, tokens, generation.copies > 1)
        rule = Rule.of(plan.contract, self.distribution, flags.stop_strings)
        team = Team(load.team_size, self.actor.role.anatomy.split) if load.team_size > 1 else None
        sampler, probe = Sampler(rule, size, given.kept, generation.slots), plan.train.take([0])[0][0].ids
        actor = Actor(self.actor, sampler, probe, load.gathers_actor, team)
        return Rollouts(actor, plan.contract, generation.answer_tokens, flags.seed, plan.scorers.toolbox)

    def _attune(self, runner: Runner) -> Runner:
        if isinstance(network := runner.network, Policy):
            network.distribution, network.answer_room = self.distribution, self.plan.generation.answer_tokens
        return runner

    def _experience(self, rollout: Rollout, scores: Scores, knows_old: bool) -> Experience:
        rows = rollout.rows
        old = self.actor.map_own(rows) if knows_old else None
        values = self.value_scale(self.critic.map_own(rows)) if self.critic else []
        return Experience(rollout, old, self._reference(rows) if self.flags.kl_coef else [], values, scores.teacher)

    def _reference(self, rows: list[Row]) -> list[Floats]:
        if "reference" not in self.plan.visitors:
            return reference_log_probs(self.actor, self.runners.get("reference"), rows)
        with closing(Runner("reference", self.plan.roles["reference"], self.flags)) as visitor:
            return self._attune(visitor).map_own(rows)

    def _logged(self, rollout: Rollout, scores: Scores, number: int) -> list[dict[str, Any]]:
        shown = max(LOGGED_GROUPS, -(-LOGGED_ANSWERS // rollout.group_size)) * rollout.group_size
        lines: list[dict[str, Any]] = [
            {column: values[at] for column, values in scores.extras.items()}
            | {"group": place // rollout.group_size, **it.texts, "turns": it.messages, "columns": it.record.columns}
            | {"prompt_ids": it.sample.prompt.tolist(), "answer_ids": it.ids, "stopped": it.stopped}
            | ({"actions": it.sample.mask[len(it.sample.prompt) :].astype(int).tolist()} if it.use else {})
            | {name: float(values[place]) for name, values in scores.values.items()}
            for at, (place, it) in enumerate(zip(rollout.places, rollout.own, strict=True))
            if place < shown
        ]
        lines = rollout.collected(lines)
        prints = self.flags.print_answers and number % self.flags.print_answers_interval == 0
        for line in lines[: LOGGED_ANSWERS * prints]:
            say("--- step {}, reward {reward:.3g}\n{prompt}\n>>> {answer}".format(number, **line))
        return lines

    def evaluate(self, step: int) -> dict[str, float]:
        rollout, figures, outcomes = self.exam(self._progress(step))
        rows = rollout.rows  # before the first step, the actor is the reference
        kl = _kl(Experience(rollout, self.actor.map_own(rows), self._reference(rows), [])) if step else 0.0
        figures = {"reward": figures["reward"], "kl": kl} | figures
        sound = self.health.watch(step, figures, self.evaluations.start.figures or figures, self.plan)
        self.latest = Evaluation(figures, outcomes, sound)
        if self.evaluations.add(step, self.latest):
            self.weight_copies["best"].follow()
        return figures

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(_in_todays_form(state))

    def carry_on(self, state: dict[str, Any], changed: Collection[str]) -> list[str]:
        state = _in_todays_form(state)
        # The earlier evaluations stand if the starting policy has just got the scores that it got then.
        then, now = finite(state.get("start", {}).get("outcomes", [])), finite(self.evaluations.start.outcomes)
        comparable = 0 < len(now) == len(then) and all(
            old.items() <= new.items() for old, new in zip(then, now, strict=True)
        )
        kept = {"value_units"}
        if comparable:
            self.evaluations.best_scores = {}
            kept |= {"best", "best_scores", "evaluated"}
        if comparable or not any("reward" in name for name in changed):
            kept |= {"moments", "largest_shortfalls", "first_step"}
        if {"--kl_coef", "--kl_target"}.isdisjoint(changed):
            kept.add("kl_coef")
        self.restore({name: value for name, value in state.items() if name in kept})
        return [name for name in self.weight_copies if comparable or name != "best"]

    def finish(self, folder: Path) -> dict[str, Any]:
        self.actor.export(folder / "actor", self.plan.card())
        if self.critic:
            shift, scale = self.value_scale.value_units
            self.critic.export(folder / "critic", self.plan.card("critic", value_shift=shift, value_scale=scale))
        if self.flags.enable_ema:
            self.actor.export(folder / "actor_ema", self.plan.card(), self.weight_copies["ema"].shared)
        summary = {"algorithm": self.flags.algorithm, "warnings": list(self.health.warnings.values())}
        if self.latest is None:
            return summary
        concerns = [*self.plan.concerns, *self.plan.scorers.without_scores(self.latest.figures).values()]
        verdict = self.evaluations.verdict(self.latest, self.plan.steps, concerns)
        if (best := self.evaluations.best)["step"] != self.plan.steps:
            card = self.plan.card(step=best["step"])
            self.actor.export(folder / "actor_best", card, self.weight_copies["best"].shared)
        elif distributed.rank() == 0:
            link(folder / "actor_best", "actor")
        if distributed.rank() == 0:
            self.evaluations.write_comparison(self.latest, folder / "comparison.jsonl")
        say("\n".join(verdict["text"]))
        return summary | {"verdict": verdict, "best": best}


def _in_todays_form(state: dict[str, Any]) -> dict[str, Any]:
    """Version 0.2.0 stored only the best policy's summed rewards."""
    return {"best_scores": {"reward": state["best_rewards"]}} | state if state.get("best_rewards") else state


def _kl(experience: Experience) -> float:
    """Nats an answer."""
    return float(np.mean(experience.rollout.pooled([log_ratio.sum() for log_ratio in experience.log_ratios])))


MAKERS = make_plan, Reinforcement
