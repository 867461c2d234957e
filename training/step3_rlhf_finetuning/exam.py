"""A policy's answers to held-out prompts, and their scores."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from transformers import TrainerState

from tercet.training.step3_rlhf_finetuning.answer_flags import ExamFlags
from tercet.training.step3_rlhf_finetuning.health import describe_answers
from tercet.training.step3_rlhf_finetuning.rewards import Rewards
from tercet.training.step3_rlhf_finetuning.rollouts import Rollouts
from tercet.training.step3_rlhf_finetuning.scorers import JUDGE
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.training.step3_rlhf_finetuning.verdict import ACCURACIES, Outcome
from tercet.utils import log
from tercet.utils.data.rows import Selection

STREAM = 0  # every exam draws the same noise, so only the policy differs between two

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Exam:
    rollouts: Rollouts
    rewards: Rewards
    prompts: Selection
    flags: ExamFlags

    def __call__(self, progress: TrainerState) -> tuple[Rollout, dict[str, float], list[Outcome]]:
        """The answers, their figures, and an outcome for each prompt."""
        size = self.flags.answers_per_held_out_prompt
        rollout = self._answers(size, self.flags.eval_temperature)
        scores = self.rewards(rollout, progress, held_out=True)
        figures = {"reward": math.nan} | scores.figures() | describe_answers(rollout)
        outcomes = _outcomes(rollout)
        columns = {name: _means(scores.values[name], size) for name in ("reward", JUDGE) if name in scores.values}
        if (check := self.rewards.scorers.check) and _are_marks(marks := scores.values[check]):
            if self.flags.eval_temperature != 0:
                share = _means(_right(marks), size)
                columns |= {"avg_at_k": share, "pass_at_k": np.ceil(share)}
                greedy = self._answers(1, temperature=0)
                marks = self.rewards.marks(greedy, progress, check)
                for outcome, other in zip(outcomes, _outcomes(greedy), strict=True):
                    outcome |= {"greedy_answer": other["answer"], "k": size}
            columns["greedy_accuracy"] = _right(marks)
        for place, outcome in enumerate(outcomes):
            outcome |= {name: float(values[place]) for name, values in columns.items()}
        accuracies = {name: float(_means(columns[name], len(outcomes))[0]) for name in ACCURACIES if name in columns}
        return rollout, {"reward": figures["reward"]} | accuracies | figures, outcomes

    def _answers(self, copies: int, temperature: float | None) -> Rollout:
        count = len(self.prompts) * copies
        with (
            log.progress("Answering held-out prompts", count) as show,
            self.rollouts.actor.sampler.watched(lambda share: show(round(share * count), "")),
        ):
            return self.rollouts(self.prompts, copies, STREAM, temperature)


def _outcomes(rollout: Rollout) -> list[Outcome]:
    """Each shows its prompt's first answer. A checksum stands for the others."""
    lines, size = (
        rollout.collected([it.texts | {"length": len(it.log_probs)} for it in rollout.own]),
        rollout.group_size,
    )
    if size == 1:
        return lines
    groups = [lines[start : start + size] for start in range(0, len(lines), size)]
    others = [zlib.crc32(repr([line["answer"] for line in group[1:]]).encode()) for group in groups]
    return [
        group[0] | {"length": sum(line["length"] for line in group) / size, "others": checksum}
        for group, checksum in zip(groups, others, strict=True)
    ]


def _are_marks(scores: Values) -> bool:
    known = scores[~np.isnan(scores)]
    return len(known) > 0 and bool(np.isin(known, (-1, 0, 1)).all())


def _right(marks: Values) -> Values:
    return np.where(np.isnan(marks), np.nan, marks >= 1)


def _means(values: Values, size: int) -> Values:
    """Of each group's known values."""
    return np.ma.masked_invalid(values.reshape(-1, size)).mean(1).filled(np.nan)
