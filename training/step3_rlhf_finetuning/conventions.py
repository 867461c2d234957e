"""What a reward function is called with: a batch, as in TRL, or one row, as in verl."""

import asyncio
import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from transformers import TrainerState

from tercet.training.step3_rlhf_finetuning.references import reference
from tercet.training.step3_rlhf_finetuning.trajectory import ToolUse
from tercet.utils.data.records import Record
from tercet.utils.data.rows import column
from tercet.utils.data.splits import Splits
from tercet.utils.options.flags import DataFlags
from tercet.utils.tokens.templates import Message


class Case(NamedTuple):
    """A row, and an answer to it."""

    record: Record
    messages: list[Message]
    ids: list[int]
    use: ToolUse | None = None
    in_opened_reasoning: bool = False

    def __str__(self) -> str:
        return f"{self.record.place} (answer {self.messages[-1]['content'][:80]!r})"


@dataclass(frozen=True)
class RowForm:
    """How a run presents its rows to reward functions. It is settled once, so every call gets the same form."""

    as_messages: bool = False  # whether any row of the data has messages; otherwise prompts and answers are strings
    flags: DataFlags | None = None  # they may name the column of the right answer, or hide one

    @classmethod
    def of(cls, splits: Splits, flags: DataFlags) -> Self:
        """Every row of the sources counts, so neither the split nor a model's length limit changes the form."""
        tables = (splits.train.table, splits.held_out.table)
        return cls(any(column(table, "has_messages").any() for table in tables), flags)


@dataclass
class Returned:
    """What a function gave and logged for some answers."""

    values: list[float] = field(default_factory=list)  # NaN where it does not apply
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))


def call(
    function: Callable[..., Any], cases: Sequence[Case], form: RowForm, progress: TrainerState, returned: Returned
) -> Any:
    """The scores, or something to await for them. The function gets copies, whatever it does to them."""
    cases = [it._replace(record=copy.deepcopy(it.record), messages=copy.deepcopy(it.messages)) for it in cases]
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def called(arguments: dict[str, Any]) -> Any:
        return function(**{name: it for name, it in arguments.items() if takes_all or name in parameters})

    if "solution_str" not in parameters:
        return called(_batch(parameters, cases, form, progress, returned))
    results = [called(_row(case, form)) for case in cases]

    async def awaited() -> list[Any]:
        return [_score(result, returned) for result in await asyncio.gather(*results)]

    return awaited() if inspect.isawaitable(results[0]) else [_score(result, returned) for result in results]


def _batch(
    parameters: Mapping[str, inspect.Parameter],
    cases: Sequence[Case],
    form: RowForm,
    progress: TrainerState,
    returned: Returned,
) -> dict[str, Any]:
    records = [case.record for case in cases]
    names = {name: None for record in records for name in record.columns}
    arguments: dict[str, Any] = {name: [record.columns.get(name) for record in records] for name in names}
    for name in ("solution", "ground_truth"):
        if name in parameters and name not in names:
            references = (reference(record, form.flags) for record in records)
            arguments[name] = [None if it is None else str(it) for it in references]
    if "in_opened_reasoning" in parameters:
        arguments["in_opened_reasoning"] = [case.in_opened_reasoning for case in cases]
    # Prompts and completions are messages where the data has messages, there are tools, or the function says so.
    annotation = str(parameters["completions"].annotation).lower() if "completions" in parameters else ""
    typed = "dict" in annotation and not re.search(r"\[str[\] ]|union", annotation)
    as_messages = typed or form.as_messages or any(case.use for case in cases)
    prompts = [record.conversation.open_prompt for record in records]
    if environments := [case.use.environment for case in cases if case.use and case.use.environment is not None]:
        arguments["environments"] = environments
    return arguments | {
        "prompts": prompts if as_messages else [prompt[-1]["content"] for prompt in prompts],
        "completions": [case.messages if as_messages else case.messages[0]["content"] for case in cases],
        "completion_ids": [list(case.ids) for case in cases],
        "trainer_state": copy.copy(progress),
        "log_metric": lambda name, value: returned.metrics[str(name)].append(float(value)),
        "log_extra": lambda column, values: returned.extras[str(column)].extend(values),
    }


def _row(case: Case, form: RowForm) -> dict[str, Any]:
    columns, text = case.record.columns, "\n".join(message["content"] for message in case.messages)
    given = {"data_source": columns.get("data_source"), "extra_info": columns.get("extra_info") or {}}
    return given | {"solution_str": text, "ground_truth": reference(case.record, form.flags)}


def _score(result: Any, returned: Returned) -> Any:
    """In verl, a function may return further figures beside its score."""
    if not isinstance(result, Mapping):
        return result
    for name, value in result.items():
        if name != "score" and isinstance(value, int | float):
            returned.metrics[str(name)].append(float(value))
    return result["score"]
