"""A source's rows as conversations, with the checks that concern the source as a whole."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tercet.utils.data.cells import decoded, excerpt, tidy, tidy_name, without_nulls
from tercet.utils.data.columns import Casting, Layout, Use, format_columns, listed, new_survey
from tercet.utils.data.conversation import Conversation, FieldError, UnusableError
from tercet.utils.data.doubts import require_clear, require_whole_conversations
from tercet.utils.data.layouts import read_row
from tercet.utils.data.left_out import left_out_prose
from tercet.utils.data.messages import holds_messages, is_conversation, is_message
from tercet.utils.data.named import NAMED
from tercet.utils.data.readers import MAX_ROW_CHARACTERS, TOO_LONG
from tercet.utils.data.sources import Part, Source
from tercet.utils.data.survey import Column, Survey
from tercet.utils.errors import UserError
from tercet.utils.options.flags import DataFlags
from tercet.utils.tokens.templates import Message

SHOWN_COLUMNS = 40

_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE)
_PROMPT_ROLES = ("prompt", "prompt_format", "messages", "chosen", "text", "candidates")


@dataclass(frozen=True)
class Record:
    place: str
    columns: dict[str, Any]  # the row as the file has it
    conversation: Conversation
    problem: tuple[str, ...] = ()  # if no stage can use it: the outcome, and why
    seen: list[Message] = field(default_factory=list)  # of a prompt that was cut, what the model gets

    @property
    def asked(self) -> Conversation:
        """What a policy sees of the row."""
        return replace(self.conversation, prompt=self.seen or self.conversation.open_prompt)

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"conversation": vars(self.conversation)}, default=str)

    @classmethod
    def from_json(cls, text: str) -> "Record":
        values = json.loads(text)
        return cls(**values | {"conversation": Conversation(**values["conversation"])})


class Records:
    """Every row that is not wholly blank. A broken field, an unknown layout or an empty source is an error."""

    def __init__(self, source: Source, flags: DataFlags, use: Use, keeps_empty_prompts: bool = False) -> None:
        self.source, self.flags, self.keeps_empty_prompts = source, flags, keeps_empty_prompts
        surveys = [self._survey(part) for part in source.parts]
        self.layouts = [Casting(survey, flags).settle() for survey in surveys]
        filled = [
            (part, it) for part, it, survey in zip(source.parts, self.layouts, surveys, strict=True) if survey.rows
        ]
        if not filled:
            raise UserError(f"{source.name} is empty: it holds no rows.")
        columns: dict[str, Column] = {}
        for column in (it for _, layout in filled for it in layout.columns.values()):
            if column.name not in columns or not columns[column.name].filled:
                columns[column.name] = column
        self.column_names = list(columns)
        self.column_examples = [f"{name[:60]!r}: {excerpt(column.first)}" for name, column in columns.items()]
        for part, layout in filled:
            require_whole_conversations(layout, part.name)
        self._require_layout([layout for _, layout in filled])
        for part, layout in filled:
            require_clear(layout, use, part.name)
        left_out = {name: it for _, layout in filled for name, it in left_out_prose(layout, use).items()}
        self.warnings = [f"{source.name}: {warning}" for warning in left_out.values()]

    def __iter__(self) -> Iterator[Record]:
        settings = self.flags.template_kwargs
        for part, layout in zip(self.source.parts, self.layouts, strict=True):
            for place, row, fields in self._rows(part):
                if fields:
                    yield self._record(place, row, fields, layout, settings)

    def described(self) -> list[str]:
        """Which column plays which role: one line, or one for each group of files that differ in that."""
        files: dict[str, list[str]] = {}
        for part, layout in zip(self.source.parts, self.layouts, strict=True):
            files.setdefault(str(layout), []).append(part.name)
        if len(self.source.parts) == 1:
            return [f"Columns: {roles}" for roles in files]
        return [f"Columns of {listed(names)}: {roles}" for roles, names in files.items()]

    def _survey(self, part: Part) -> Survey:
        survey = new_survey(self.flags)
        for place, row, fields in self._rows(part):
            if _size(row) > MAX_ROW_CHARACTERS:
                raise UserError(f"{place}: {TOO_LONG}")
            names = fields if self._is_named else row
            survey.add(((tidy_name(name), name) for name in names), fields)
        return survey

    @property
    def _is_named(self) -> bool:
        return bool(self.source.named) and not self.flags.columns and not self.flags.prompt_format

    def _rows(self, part: Part) -> Iterator[tuple[str, dict[Any, Any], dict[str, Any]]]:
        """Each row's place, the row, and its filled fields."""
        for place, row in part.rows():
            try:
                fields = tidy(NAMED[str(self.source.named)].mapping(row) if self._is_named else row)
                if part.kind == "table":
                    fields = {name: _with_structure(cell, name) for name, cell in fields.items()}
            except KeyError as error:
                raise UserError(
                    f"{place}: field {error} is missing, which every row of {self.source.named} has."
                ) from error
            except FieldError as error:
                raise UserError(f"{place}, {error}") from error
            yield place, row, without_nulls(fields) if part.kind == "typed" else fields

    def _require_layout(self, layouts: list[Layout]) -> None:
        known = any(role in layout.roles for layout in layouts for role in _PROMPT_ROLES)
        found = set(map(tidy_name, self.column_names))
        known |= self.keeps_empty_prompts and not found.isdisjoint(("prompt", "messages"))
        asked = {
            "--columns": self.flags.column_names.values(),
            "--prompt_format": format_columns(self.flags.prompt_format),
        }
        for flag, names in asked.items():
            missing = [name for name in names if tidy_name(name) not in found]
            # Of blended sources, only some may need the flag. One that has a part of its names must have them all.
            if missing and (not known or len(missing) < len(names) or self._is_only_source):
                raise UserError(
                    f"{flag} names {missing[0]!r}, but the columns of {self.source.name} are "
                    f"{listed(self.column_names)}."
                )
        if not known:
            advice = columns_advice(self.column_examples)
            raise UserError(f"{self.source.name} has no layout that Tercet knows. {advice}")

    @property
    def _is_only_source(self) -> bool:
        given = (getattr(self.flags, name, ()) for name in ("data_path", "eval_data_path", "sft_only_data_path"))
        return sum(map(len, given)) == 1

    def _record(
        self, place: str, row: dict[Any, Any], fields: dict[str, Any], layout: Layout, settings: dict[str, Any]
    ) -> Record:
        try:
            conversation = read_row(fields, layout)
            json.dumps(vars(conversation), ensure_ascii=False, default=str).encode()
        except FieldError as error:
            raise UserError(f"{place}, {error}") from error
        except UnusableError as error:
            return Record(place, row, Conversation(), (error.outcome, str(error)))
        except UnicodeEncodeError:
            return Record(place, row, Conversation(), (UnusableError.outcome, "half of a Unicode surrogate pair"))
        conversation.template_kwargs = settings | conversation.template_kwargs
        conversation.system_prompt = self.flags.system_prompt
        return Record(place, row, conversation)


def columns_advice(examples: list[str]) -> str:
    """List the columns, and leave it to the user to say which is which."""
    lines = examples[:SHOWN_COLUMNS]
    if len(examples) > SHOWN_COLUMNS:
        lines.append(f"and {len(examples) - SHOWN_COLUMNS} more")
    return (
        "Say which column plays which role with --columns ROLE=NAME, where ROLE is prompt, answer, chosen, rejected, "
        "messages or text. To join several columns into the prompt, use --prompt_format. "
        "These are the columns, each with an example:\n  " + "\n  ".join(lines)
    )


def _with_structure(cell: Any, name: str) -> Any:
    """A table can hold messages only as text. Any other JSON may well be what the model is to write."""
    if isinstance(cell, str) and cell.lstrip()[0] in "[{" and _SPEAKER.search(cell):
        try:
            value = decoded(cell, name)
        except FieldError:
            if _SPEAKER.match(cell.lstrip("[{ \n")):
                raise
            return cell
        items = value if isinstance(value, list) else [value]
        if all(map(is_conversation, items)) or (any(map(is_message, items)) and all(map(holds_messages, items))):
            return value
    return cell


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value)) + len(value)
    return len(value) if isinstance(value, str) else 1
