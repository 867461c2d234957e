"""What the policy has done on held-out prompts so far, and which of its states was the best."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tercet.training.step3_rlhf_finetuning import verdict
from tercet.training.step3_rlhf_finetuning.verdict import MEASURES, Contest, Outcome
from tercet.utils.run.metrics import finite


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    outcomes: list[Outcome]
    sound: bool  # whether its answers show no collapse


@dataclass
class Evaluations:
    start: Evaluation = field(default_factory=lambda: Evaluation({}, [], True))
    evaluated: list[int] = field(default_factory=list)  # steps
    best: dict[str, float] = field(default_factory=dict)  # its step and figures
    # Its score on each prompt, by each measure that ranks policies. Runs of earlier releases may have stored none.
    best_scores: dict[str, list[float]] = field(default_factory=dict)

    def add(self, step: int, latest: Evaluation) -> bool:
        """Record an evaluation, and return whether its policy is the best so far."""
        self.start = latest if step == 0 else self.start
        self.evaluated = sorted({*self.evaluated, step})
        measures = [name for name in MEASURES if name in latest.figures and name in latest.outcomes[0]]
        if step:
            shared = [name for name in measures if name in self.best]
            regressed = verdict.compare(self.start.outcomes, latest.outcomes)["regressions"]
            if regressed or not latest.sound or _ranking(latest.figures, shared) < _ranking(self.best, shared):
                return False
        self.best = {"step": step, **latest.figures}
        self.best_scores = {name: [outcome[name] for outcome in latest.outcomes] for name in measures}
        return True

    def verdict(self, final: Evaluation, step: int, concerns: Sequence[str]) -> dict[str, Any]:
        found = verdict.compare(self.start.outcomes, final.outcomes)
        found["text"] = verdict.in_words(found, self.start.figures, final.figures, concerns=concerns)
        if self.best["step"] != step:
            went_wrong = bool(found["regressions"]) or not final.sound
            found["advised"], reason = verdict.advice(int(self.best["step"]), self._leads(final), went_wrong)
            found["text"].append(reason)
        return {"advised": "actor"} | found

    def write_comparison(self, final: Evaluation, file: Path) -> None:
        pairs = zip(self.start.outcomes, final.outcomes, strict=True)
        lines = (json.dumps(finite({"before": before, "after": after})) + "\n" for before, after in pairs)
        file.write_text("".join(lines), encoding="utf-8")

    def _leads(self, final: Evaluation) -> dict[str, Contest | None]:
        """The best policy's contests with the final one, by each measure."""
        rivals = max(len(self.evaluated) - 1, 1)
        return {
            name: verdict.contest(np.array(scores, dtype=float) - verdict.column(final.outcomes, name), rivals)
            for name, scores in self.best_scores.items()
            if name in final.outcomes[0]
        }


def _ranking(figures: Mapping[str, float], measures: Sequence[str]) -> list[float]:
    """Lists compare by their first difference, so a later measure only breaks ties."""
    return np.nan_to_num(np.array([figures[name] for name in measures], dtype=float), nan=-np.inf).tolist()
