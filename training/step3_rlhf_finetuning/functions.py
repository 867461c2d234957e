"""Users' reward functions: run within a time limit, with their results checked and their faults traced to a row."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerState

from tercet.training.step3_rlhf_finetuning import conventions, user_code
from tercet.training.step3_rlhf_finetuning.conventions import Case, Returned, RowForm
from tercet.training.step3_rlhf_finetuning.time_limit import time_limit
from tercet.utils.errors import UserError

FAILURES = (Exception, SystemExit, asyncio.CancelledError)


@dataclass(frozen=True)
class RewardFunction:
    entry: str
    function: Callable[..., Any]
    timeout: float
    form: RowForm = field(default_factory=RowForm)

    def try_on(self, case: Case) -> None:
        self.start([case], TrainerState(max_steps=1, epoch=0.0))()

    def start(self, cases: Sequence[Case], progress: TrainerState) -> Callable[[], Returned]:
        """Returns what waits for the result, so that `async` functions run side by side."""
        returned = Returned()
        pending = self._guarded(lambda: self._call(cases, progress, returned), cases, progress)

        def finish() -> Returned:
            returned.values = self._numbers(self._guarded(pending, cases, progress), cases)
            for column, values in returned.extras.items():
                if len(values) != len(cases):
                    raise UserError(f"{self.entry} gave log_extra {len(values)} {column!r} for {len(cases)} answers.")
            return returned

        return finish

    def _guarded(self, action: Callable[[], Any], cases: Sequence[Case], progress: TrainerState) -> Any:
        with time_limit(f"The reward function {self.entry}", self.timeout):
            try:
                return action()
            except FAILURES as error:
                message = f"{self.entry} failed on {self._culprit(cases, progress)}: {error!r}"
                if self.form.as_messages and "list" in str(error):
                    message += (
                        ". It gets prompts and completions as lists of messages, since some row of the data has "
                        "messages, a system prompt or earlier turns."
                    )
                raise UserError(message) from error

    def _call(self, cases: Sequence[Case], progress: TrainerState, returned: Returned) -> Callable[[], Any]:
        result = conventions.call(self.function, cases, self.form, progress, returned)
        if inspect.isawaitable(result):
            return user_code.start(result).result
        return lambda: list(result) if inspect.isgenerator(result) else result

    def _culprit(self, cases: Sequence[Case], progress: TrainerState) -> str:
        for case in cases:
            try:
                self._call([case], progress, Returned())()
            except FAILURES:
                return str(case)
        return f"the batch that starts with {cases[0]}"

    def _numbers(self, result: Any, cases: Sequence[Case]) -> list[float]:
        values = None
        with suppress(TypeError):
            values = None if isinstance(result, Mapping | set | str | bytes) else list(result)
        if values is None:
            raise UserError(
                f"{self.entry} returned a {type(result).__name__}, not a list with a number for each answer."
            )
        if len(values) != len(cases):
            raise UserError(
                f"{self.entry} returned {len(values)} values for {len(cases)} answers, from {cases[0].record.place} on."
            )
        return [self._number(value, case) for value, case in zip(values, cases, strict=True)]

    def _number(self, value: Any, case: Case) -> float:
        """None means that the function does not apply to the row. It comes back as NaN."""
        if value is None:
            return math.nan
        try:
            number = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise UserError(f"{self.entry} returned {value!r}, not a finite number, for {case}.")
        return number
