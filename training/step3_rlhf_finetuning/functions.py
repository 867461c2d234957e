"""Users' reward functions, called as TRL calls them."""

import asyncio
import copy
import hashlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tercet.utils.contract import Contract
from tercet.utils.data.encoding import open_prompt
from tercet.utils.data.records import Record
from tercet.utils.errors import UserError
from tercet.utils.templates import turn

Case = tuple[Record, str, list[int]]  # a row, and an answer to it as text and as ids


class RewardFunction:
    def __init__(self, entry: str) -> None:
        file, _, self.name = entry.rpartition(":")
        self.entry, path = entry, Path(file)
        if not file or not path.is_file():
            raise UserError(f"A reward function is given as FILE:NAME, and {file or entry} is not a file.")
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        self.function = getattr(_import(path, f"tercet_reward_{self.fingerprint}"), self.name, None)
        if not callable(self.function):
            raise UserError(f"{file} has no function {self.name!r}.")

    def try_on(self, record: Record, contract: Contract) -> None:
        answer = next((answer[-1]["content"] for answer in record.conversation.answers if answer), "An answer.")
        self([(record, answer, contract.tokenizer.encode(answer, add_special_tokens=False))], step=0)

    def __call__(self, cases: Sequence[Case], step: int) -> list[float]:
        try:
            values = self._call(cases, step)
        except Exception as error:
            raise UserError(f"{self.entry} failed on {self._culprit(cases, step)}: {error!r}") from error
        if len(values) != len(cases):
            raise UserError(
                f"{self.entry} returned {len(values)} values for {len(cases)} answers, from {cases[0][0].place} on."
            )
        return [self._number(value, case) for value, case in zip(values, cases, strict=True)]

    def _call(self, cases: Sequence[Case], step: int) -> list[Any]:
        assert self.function is not None
        records = copy.deepcopy([record for record, _, _ in cases])  # whatever the function does to them
        names = {name: None for record in records for name in record.columns}
        arguments: dict[str, Any] = {name: [record.columns.get(name) for record in records] for name in names}
        # Where the data has messages, prompts and completions are messages too.
        listed = [record.conversation.listed or len(record.conversation.prompt) > 1 for record in records]
        prompts = [open_prompt(record.conversation) for record in records]
        arguments |= {
            "prompts": [it if chat else it[0]["content"] for it, chat in zip(prompts, listed, strict=True)],
            "completions": [
                [turn("assistant", text)] if chat else text for (_, text, _), chat in zip(cases, listed, strict=True)
            ],
            "completion_ids": [ids for _, _, ids in cases],
            "trainer_state": SimpleNamespace(global_step=step),
        }
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        result = self.function(**arguments)
        return list(asyncio.run(result) if inspect.iscoroutine(result) else result)

    def _culprit(self, cases: Sequence[Case], step: int) -> str:
        for case in cases:
            try:
                self._call([case], step)
            except Exception:
                return _described(case)
        return f"the batch that starts with {_described(cases[0])}"

    def _number(self, value: Any, case: Case) -> float:
        """None means that the function does not apply to the row. It comes back as NaN."""
        if value is None:
            return math.nan
        try:
            number = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise UserError(f"{self.entry} returned {value!r}, not a finite number, for {_described(case)}.")
        return number


def _described(case: Case) -> str:
    return f"{case[0].place} (answer {case[1][:80]!r})"


def _import(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"Importing {path} failed: {error!r}") from error
    return module
