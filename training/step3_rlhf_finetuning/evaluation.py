"""What the policy has done on held-out prompts so far, and which of its states was the best."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tercet.training.step3_rlhf_finetuning import verdict
from tercet.training.step3_rlhf_finetuning.verdict import Outcome
from tercet.utils.run.metrics import finite


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    outcomes: list[Outcome]
    sound: bool


@dataclass
class Evaluations:
    start: Evaluation = field(default_factory=lambda: Evaluation({}, [], True))
    evaluated: list[int] = field(default_factory=list)  # steps
    best: dict[str, float] = field(default_factory=dict)  # its step and figures
    best_rewards: list[float] = field(default_factory=list)  # format 1 has none

    def add(self, step: int, latest: Evaluation) -> bool:
        """Whether it is the best so far."""
        self.start = latest if step == 0 else self.start
        self.evaluated = sorted({*self.evaluated, step})
        if step and not (latest.sound and latest.figures["reward"] >= np.nan_to_num(self.best["reward"], nan=-np.inf)):
            return False
        self.best, self.best_rewards = {"step": step, **latest.figures}, [it["reward"] for it in latest.outcomes]
        return True

    def verdict(self, final: Evaluation, step: int, concerns: Sequence[str]) -> dict[str, Any]:
        found = verdict.compare(self.start.outcomes, final.outcomes)
        found["text"] = [*concerns, *verdict.in_words(found, self.start.figures, final.figures)]
        if self.best["step"] != step:
            rewards = np.array([outcome["reward"] for outcome in final.outcomes])
            lead = verdict.contest(np.array(self.best_rewards or rewards) - rewards, max(len(self.evaluated) - 1, 1))
            found["advised"], reason = verdict.advice(self.best, lead, final.sound)
            found["text"].append(reason)
        return {"advised": "actor"} | found

    def write_comparison(self, final: Evaluation, file: Path) -> None:
        pairs = zip(self.start.outcomes, final.outcomes, strict=True)
        lines = (json.dumps(finite({"before": before, "after": after})) + "\n" for before, after in pairs)
        file.write_text("".join(lines), encoding="utf-8")
