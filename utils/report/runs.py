"""What a run has left in its folder."""

from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tercet.utils.errors import UserError
from tercet.utils.files import read_json, read_lines
from tercet.utils.options.stored import EVALUATION, SUMMARY, read_evaluation, read_run, stage_folders
from tercet.utils.storage.names import OUTCOMES


@dataclass(frozen=True)
class StageRun:
    stage: str
    id: str
    flags: dict[str, Any]
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]  # empty until the stage finishes
    comparison: list[dict[str, Any]]

    def series(self, name: str) -> tuple[list[int], list[float]]:
        points = [(line["step"], line[name]) for line in self.metrics if line.get(name) is not None]
        return [step for step, _ in points], [value for _, value in points]

    def held_out_series(self, name: str) -> tuple[list[int], list[float]]:
        steps, values = self.series(f"eval/{name}")
        before, after = (self.summary.get(when, {}).get(name) for when in ("before", "after"))
        if before is None or after is None:
            return steps, values
        return [0, *steps, self.summary["steps"]], [before, *values, after]


@dataclass(frozen=True)
class Folder:
    path: Path
    runs: list[StageRun]  # its own stage, or those in its subfolders
    evaluation: dict[str, Any]  # its own, or that of `tercet run` against the model that it was given
    outcomes: list[dict[str, Any]]  # of that

    @classmethod
    def at(cls, path: Path) -> Self:
        runs = list(map(_read, stage_folders(path)))
        place = path / EVALUATION if runs else path
        evaluation = read_evaluation(place)
        if runs and evaluation.get("run") != runs[-1].id:  # it has been trained again since
            evaluation = {}
        if not runs and not evaluation:
            raise UserError(f"{path} holds no run. Give the --output_dir of `tercet run` or of a stage.")
        return cls(path, runs, evaluation, read_lines(place / OUTCOMES) if evaluation else [])

    def answers(self) -> tuple[list[str], list[list[dict[str, Any]]]]:
        """Whose they are, and for each held-out prompt their outcomes."""
        if not self.runs:
            return [model["path"] for model in self.evaluation["models"]], [it["models"] for it in self.outcomes]
        headings, rows = (
            ["before step 3", "after step 3"],
            [[it["before"], it["after"]] for it in self.runs[-1].comparison],
        )
        supplied: dict[str, deque[dict[str, Any]]] = defaultdict(deque)  # several tasks may share a prompt
        for outcome in (it["models"][0] for it in self.outcomes):
            supplied[outcome["prompt"]].append(outcome)
        if joined := [[supplied[row[0]["prompt"]].popleft(), *row] for row in rows if supplied[row[0]["prompt"]]]:
            return ["as supplied", *headings], joined
        return headings, rows


def _read(folder: Path) -> StageRun:
    run, summary = read_run(folder), folder / SUMMARY
    return StageRun(
        run["identity"]["stage"],
        run.get("id", ""),
        run["flags"],
        read_lines(folder / "metrics.jsonl"),
        read_json(summary) if summary.is_file() else {},
        read_lines(folder / "comparison.jsonl"),
    )
