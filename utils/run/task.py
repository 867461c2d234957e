"""What a step gives the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from tercet.utils.batch import Ints
from tercet.utils.engine.runner import Runner
from tercet.utils.engine.trainer import Trainer
from tercet.utils.engine.weight_copy import WeightCopy
from tercet.utils.options.flags import TrainFlags
from tercet.utils.run.metrics import Clock, Step
from tercet.utils.run.plan import Plan


class Task(ABC):
    shown: tuple[str, ...] = ("loss", "accuracy")  # the metrics that lead a line of the log

    def __init__(self, plan: Plan[TrainFlags]) -> None:
        """Loads the models of the plan."""
        flags, rows = plan.flags, plan.micro_batch_rows
        self.runners: dict[str, Runner] = {
            name: Trainer(name, role, flags, rows) if role.options.trained else Runner(name, role, flags)
            for name, role in plan.roles.items()
            if name not in plan.visitors
        }
        self.weight_copies: dict[str, WeightCopy] = {}
        self.statistics: list[Any] = []  # dataclasses. A checkpoint keeps their fields, whose names are its format.
        self.clock = Clock()

    @property
    def trainers(self) -> dict[str, Trainer]:
        return {name: runner for name, runner in self.runners.items() if isinstance(runner, Trainer)}

    @property
    def applied_updates(self) -> int:
        return sum(trainer.applied for trainer in self.trainers.values())

    @property
    def skipped_updates(self) -> int:
        return sum(trainer.skipped for trainer in self.trainers.values())

    @property
    def is_sound(self) -> bool:
        """Whether no optimizer is in the middle of a step."""
        return not any(trainer.stepping for trainer in self.trainers.values())

    def state(self) -> dict[str, Any]:
        return {name: value for statistic in self.statistics for name, value in asdict(statistic).items()}

    def restore(self, state: dict[str, Any]) -> None:
        for statistic in self.statistics:
            for name in vars(statistic).keys() & state.keys():
                kind = type(getattr(statistic, name))
                setattr(statistic, name, kind(**state[name]) if is_dataclass(kind) else state[name])

    def carry_on(self, state: dict[str, Any], changed: Collection[str]) -> list[str]:
        """Take over what still holds of another run's state, and name the copies of weights that do.

        This run has just evaluated its starting model. `changed` are the parts of the identity that differ.
        """
        return []

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()

    @abstractmethod
    def step(self, number: int, indices: Ints) -> Step:
        """Train on these rows."""

    @abstractmethod
    def evaluate(self, step: int) -> dict[str, float]:
        """Measure on the held-out rows, of which there is at least one."""

    @abstractmethod
    def finish(self, folder: Path) -> dict[str, Any]:
        """Export the models into an empty folder, and return what the summary should add."""
