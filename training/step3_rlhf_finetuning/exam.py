"""A policy's answers to held-out prompts, and their scores."""

import math
import re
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
from tercet.training.step3_rlhf_finetuning.verdict import ACCURACIES, ACCURACY_REWARD, Outcome
from tercet.utils import log
from tercet.utils.data.records import Record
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
        if accuracy := self.rewards.scorers.accuracy:
            marks = scores.values[accuracy.name]
            if accuracy.name in self.rewards.scorers.functions and _are_marks(marks):
                columns |= self._accuracies(marks, accuracy.name, outcomes, progress)
            # Also beside those, since another policy may earn partial marks, and the two must have a measure in common.
            if accuracy.is_certain and len(self.rewards.scorers.weights) > 1:
                columns[ACCURACY_REWARD] = _means(marks, size)
        for place, outcome in enumerate(outcomes):
            outcome |= {name: float(values[place]) for name, values in columns.items()}
        named = [name for name in (*ACCURACIES, ACCURACY_REWARD) if name in columns]
        accuracies = {name: float(_means(columns[name], len(outcomes))[0]) for name in named}
        return rollout, {"reward": figures["reward"]} | accuracies | figures, outcomes

    def _accuracies(
        self, marks: Values, function: str, outcomes: list[Outcome], progress: TrainerState
    ) -> dict[str, Values]:
        """For each prompt, from a function that says right or wrong. The greedy answers are added to `outcomes`."""
        if self.flags.eval_temperature == 0:
            return {"greedy_accuracy": _right(marks)}
        size, greedy = self.flags.answers_per_held_out_prompt, self._answers(1, temperature=0)
        for outcome, other in zip(outcomes, _outcomes(greedy), strict=True):
            outcome |= {"greedy_answer": other["answer"], "k": size}
        share, greedy_marks = _means(_right(marks), size), self.rewards.marks(greedy, progress, function)
        return {"avg_at_k": share, "pass_at_k": np.ceil(share), "greedy_accuracy": _right(greedy_marks)}

    def _answers(self, copies: int, temperature: float | None) -> Rollout:
        count = len(self.prompts) * copies
        with (
            log.progress("Answering held-out prompts", count) as show,
            self.rollouts.actor.sampler.watched(lambda share: show(round(share * count), "")),
        ):
            return self.rollouts(self.prompts, copies, STREAM, temperature)


def _outcomes(rollout: Rollout) -> list[Outcome]:
    """Each shows its prompt's first answer. A checksum stands for the others."""
    own = [it.texts | {"length": len(it.log_probs), "source": _source(it.record)} for it in rollout.own]
    lines, size = rollout.collected(own), rollout.group_size
    if size == 1:
        return lines
    groups = [lines[start : start + size] for start in range(0, len(lines), size)]
    others = [zlib.crc32(repr([line["answer"] for line in group[1:]]).encode()) for group in groups]
    return [
        group[0] | {"length": sum(line["length"] for line in group) / size, "others": checksum}
        for group, checksum in zip(groups, others, strict=True)
    ]


def _source(record: Record) -> str:
    """A row's `data_source` column, or else the file that holds it."""
    return str(record.columns.get("data_source") or re.sub(r", (line|row) \d+.*", "", record.place))


def _are_marks(scores: Values) -> bool:
    known = scores[~np.isnan(scores)]
    return len(known) > 0 and bool(np.isin(known, (-1, 0, 1)).all())


def _right(marks: Values) -> Values:
    return np.where(np.isnan(marks), np.nan, marks >= 1)


def _means(values: Values, size: int) -> Values:
    """Of each group's known values."""
    return np.ma.masked_invalid(values.reshape(-1, size)).mean(1).filled(np.nan)
