"""Raw scores, from models, functions and a teacher. Each rank scores its own answers."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import TrainerState

from tercet.training.step3_rlhf_finetuning.accuracy import AccuracyReward
from tercet.training.step3_rlhf_finetuning.conventions import Case, Returned
from tercet.training.step3_rlhf_finetuning.functions import RewardFunction
from tercet.training.step3_rlhf_finetuning.scorers import JUDGE, Scorers
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout, Trajectory, token_mean
from tercet.utils import distributed
from tercet.utils.batch import Floats, Sample
from tercet.utils.engine.reward_model import Reading, RewardModel
from tercet.utils.engine.runner import Runner
from tercet.utils.errors import UserError
from tercet.utils.tokens.contract import shares_tokens


@dataclass
class Scores:
    """Of all ranks' answers, by place. "reward" is the rewards' weighted sum, and NaN where none of them applies."""

    values: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # counts, and what functions gave `log_metric`
    extras: dict[str, list[Any]] = field(default_factory=dict)  # what they gave `log_extra`, for this rank's answers
    teacher: list[Floats] = field(default_factory=list)  # its log-probabilities less the actor's, for the same

    def deciding_ties(self, accuracy: AccuracyReward | None, group_size: int) -> NDArray[np.float64]:
        """[prompts, answers]: the accuracy reward, or the summed one in a group to which that does not apply."""
        summed = self.values["reward"].reshape(-1, group_size)
        if accuracy is None:
            return summed
        marks = self.values[accuracy.name].reshape(-1, group_size)
        return np.where(np.isnan(marks).all(1, keepdims=True), summed, marks)

    def figures(self) -> dict[str, float]:
        known = {name: values[~np.isnan(values)] for name, values in self.values.items()}
        return {name: float(values.mean()) for name, values in known.items() if len(values)} | self.metrics


class Rewards:
    def __init__(self, scorers: Scorers, runners: Mapping[str, Runner]) -> None:
        self.scorers, self.runners, self.contract = scorers, runners, scorers.contract
        self._reads_actors_ids = {
            name
            for name, role in scorers.roles.items()
            if (own := role.contract)
            and own.template.source == self.contract.template.source
            and shares_tokens(self.contract, own)
        }

    def __call__(self, rollout: Rollout, progress: TrainerState, held_out: bool = False) -> Scores:
        scorers, scores = {name: it for name, it in self.scorers.by_name.items() if held_out or name != JUDGE}, Scores()
        for name, scorer in scorers.items():
            if isinstance(scorer, RewardModel):
                self._add_model(scores, name, scorer, rollout)
        if functions := {name: it for name, it in scorers.items() if isinstance(it, RewardFunction)}:
            _add_functions(scores, functions, self._cases(rollout), rollout, progress)
        if "teacher" in self.runners:
            self._add_teacher(scores, rollout, held_out)
        if parts := [weight * scores.values[name] for name, weight in self.scorers.weights.items()]:
            unscored = np.isnan(parts).all(0)
            scores.values = {"reward": np.where(unscored, np.nan, np.nansum(parts, 0))} | scores.values
            scores.metrics |= {"unscored": int(unscored.sum())} if unscored.any() else {}
        return scores

    def marks(self, rollout: Rollout, progress: TrainerState, name: str) -> NDArray[np.float64]:
        """One function's scores."""
        function, scores = self.scorers.by_name[name], Scores()
        assert isinstance(function, RewardFunction)
        _add_functions(scores, {name: function}, self._cases(rollout), rollout, progress)
        return scores.values[name]

    def _cases(self, rollout: Rollout) -> list[Case]:
        return [Case(it.record, it.messages, it.ids, it.use, it.in_opened_reasoning) for it in rollout.own]

    def _add_teacher(self, scores: Scores, rollout: Rollout, held_out: bool) -> None:
        """Held-out answers may have been sampled at another temperature."""
        own = self.runners["actor"].map_own(rollout.rows) if held_out else [it.log_probs for it in rollout.own]
        taught = self.runners["teacher"].map_own(rollout.rows)
        scores.teacher = [theirs - mine for theirs, mine in zip(taught, own, strict=True)]
        scores.metrics["teacher_kl"] = -token_mean(scores.teacher)
        if not self.scorers.weights:
            scores.values["reward"] = rollout.pooled([gaps.mean() for gaps in scores.teacher])

    def _add_model(self, scores: Scores, name: str, model: RewardModel, rollout: Rollout) -> None:
        if name in self._reads_actors_ids:
            readings = [self._actors_ids(model, it) for it in rollout.own]
        else:
            readings = [model.encode(it.record.asked, it.messages) for it in rollout.own]
        outputs = self.runners[name].map_own([(it.sample,) for it in readings])
        logits = torch.tensor(np.array(outputs), dtype=torch.float64).reshape(-1, model.labels)

        def require_finite() -> None:
            for trajectory in compress(rollout.own, ~np.isfinite(logits.numpy()).all(1)):
                raise UserError(f"{model.role.spec.path} gave no finite score for {trajectory.record.place}.")

        distributed.together(require_finite)
        scores.values[name] = rollout.pooled(logits[:, model.label].numpy())
        if model.labels > 1:
            scores.values[f"{name}/probability"] = rollout.pooled(logits.softmax(1)[:, model.label].numpy())
        if cut := int(distributed.total(sum(reading.cut for reading in readings))):
            scores.metrics[f"{name}/cut"] = cut

    def _actors_ids(self, model: RewardModel, trajectory: Trajectory) -> Reading:
        """The score is read at the end token, also if the answer stopped on another id or not at all."""
        ids = trajectory.sample.ids
        ids = np.append(ids[:-1] if ids[-1] in self.contract.stop_ids else ids, self.contract.end_id)
        return Reading(Sample.of(ids[-model.limit :]), cut=len(ids) > model.limit)


def _add_functions(
    scores: Scores, functions: Mapping[str, RewardFunction], cases: list[Case], rollout: Rollout, progress: TrainerState
) -> None:
    """A failure on one rank is raised on all, so that they can save."""

    def call() -> dict[str, Returned]:
        pending = {name: it.start(cases, progress) if cases else Returned for name, it in functions.items()}
        returned = {name: finish() for name, finish in pending.items()}
        extras = {column: values for it in returned.values() for column, values in it.extras.items()}
        scores.extras = json.loads(json.dumps(extras, default=lambda it: getattr(it, "tolist", it.__str__)()))
        return {name: replace(it, extras={}) for name, it in returned.items()}

    shares = distributed.together(call)
    logged: dict[str, list[float]] = defaultdict(list)
    for name in functions:
        scores.values[name] = rollout.by_place([share[name].values for share in shares])
        for metric, values in (item for share in shares for item in share[name].metrics.items()):
            logged[metric] += values
    scores.metrics |= {f"logged/{metric}": float(np.mean(values)) for metric, values in logged.items()}
