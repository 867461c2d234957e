"""Raw scores for episodes, from models and functions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from tercet.training.step3_rlhf_finetuning.experience import Episode
from tercet.training.step3_rlhf_finetuning.functions import RewardFunction
from tercet.training.step3_rlhf_finetuning.planning import JUDGE, RLHFPlan
from tercet.utils import distributed
from tercet.utils.batch import Sample
from tercet.utils.contract import shares_tokens
from tercet.utils.data.encoding import open_prompt
from tercet.utils.engine.runner import Runner
from tercet.utils.errors import UserError
from tercet.utils.judge import Judge
from tercet.utils.templates import turn

Scores = dict[str, NDArray[np.float64]]
"""A value for each episode under each name. "reward" is the weighted sum of the rewards."""


class Rewards:
    def __init__(self, plan: RLHFPlan, runners: Mapping[str, Runner]) -> None:
        self.plan, self.runners = plan, runners
        names = [name for name in plan.scorers if name != JUDGE]
        self.weights = dict(zip(names, plan.flags.reward_weights or [1.0] * len(names), strict=True))
        self._reads_actors_ids = {
            name
            for name, scorer in plan.scorers.items()
            if isinstance(scorer, Judge)
            and (own := scorer.role.contract)
            and own.template.source == plan.contract.template.source
            and shares_tokens(plan.contract, own)
        }

    def __call__(self, episodes: Sequence[Episode], step: int, group: int = 1, with_judge: bool = False) -> Scores:
        scores: Scores = {}
        for name, scorer in self.plan.scorers.items():
            if name == JUDGE and not with_judge:
                continue
            if isinstance(scorer, Judge):
                scores |= self._from_model(name, scorer, episodes)
            else:
                scores[name] = _from_function(scorer, episodes, step, group)
        parts = np.array([weight * scores[name] for name, weight in self.weights.items()])
        if unscored := np.flatnonzero(np.isnan(parts).all(0)).tolist():
            raise UserError(f"Every reward function returned None for {episodes[unscored[0]].record.place}.")
        return {"reward": np.nansum(parts, 0)} | scores

    def _from_model(self, name: str, judge: Judge, episodes: Sequence[Episode]) -> Scores:
        encode = self._actors_ids if name in self._reads_actors_ids else _encoded_anew
        logits = np.array(self.runners[name].map([(encode(judge, it),) for it in episodes]), dtype=np.float64)
        if broken := np.flatnonzero(~np.isfinite(logits).all(1)).tolist():
            raise UserError(f"{judge.role.spec.path} gave no finite score for {episodes[broken[0]].record.place}.")
        scores = {name: logits[:, judge.label]}
        if logits.shape[1] > 1:
            scores[f"{name}/probability"] = torch.from_numpy(logits).softmax(1)[:, judge.label].numpy()
        return scores

    def _actors_ids(self, judge: Judge, episode: Episode) -> Sample:
        """The score is read at the end token, also if the answer stopped on another id or not at all."""
        answer = episode.answer.ids[:-1] if episode.answer.stopped else episode.answer.ids
        return Sample.of([*episode.prompt, *answer, self.plan.contract.end_id][-judge.limit :])


def _encoded_anew(judge: Judge, episode: Episode) -> Sample:
    conversation = replace(episode.record.conversation, prompt=open_prompt(episode.record.conversation))
    return judge.encode(conversation, [turn("assistant", episode.text)])


def _from_function(function: RewardFunction, episodes: Sequence[Episode], step: int, group: int) -> NDArray[np.float64]:
    """Each rank scores a run of whole groups."""
    mine = np.array_split(np.arange(len(episodes)).reshape(-1, group), distributed.world_size())[distributed.rank()]
    cases = [
        (it.record, it.text, it.answer.ids.tolist()) for it in (episodes[index] for index in mine.ravel().tolist())
    ]
    return np.concatenate(distributed.gather(function(cases, step) if cases else []))


def means(scores: Scores) -> dict[str, float]:
    return {name: float(np.nanmean(values)) for name, values in scores.items() if not np.isnan(values).all()}
