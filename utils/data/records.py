"""A source's rows as conversations, with the checks that concern the source as a whole."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tercet.utils.data.conversation import Conversation, FieldError, UnusableError, is_blank, tidy_name
from tercet.utils.data.layouts import recognise
from tercet.utils.data.named import NAMED
from tercet.utils.data.readers import MAX_ROW_CHARACTERS, TOO_LONG
from tercet.utils.data.sources import Source
from tercet.utils.errors import UserError

ROWS_TO_RECOGNISE = 1000


@dataclass(frozen=True)
class Record:
    place: str
    columns: dict[str, Any]  # the row as the file has it
    conversation: Conversation
    problem: str = ""  # why no stage can use it

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"conversation": vars(self.conversation)}, default=str)

    @classmethod
    def from_json(cls, text: str) -> "Record":
        values = json.loads(text)
        return cls(**values | {"conversation": Conversation(**values["conversation"])})


def read_records(source: Source, columns: dict[str, str]) -> Iterator[Record]:
    """Every row that is not wholly blank. A broken field, an unknown layout or an empty source is an error."""
    found: dict[str, None] = {}
    count, recognised = 0, False
    for place, row in source.rows():
        if all(map(is_blank, row.values())):
            continue
        count += 1
        found |= dict.fromkeys(row if count <= ROWS_TO_RECOGNISE else ())
        record = _record(place, row, source.named, columns)
        recognised = recognised or record.problem != "no prompt"
        if not recognised and count == ROWS_TO_RECOGNISE:
            break
        yield record
    if not count:
        raise UserError(f"{source.name} is empty: it holds no rows.")
    missing = [name for name in columns.values() if tidy_name(name) not in map(tidy_name, found)]
    # Of blended sources, only some may need --columns. One that has a part of the mapping must have it all.
    if missing and (not recognised or len(missing) < len(columns)):
        raise UserError(f"--columns names {missing[0]!r}, but the columns of {source.name} are {_listed(list(found))}.")
    if not recognised:
        raise UserError(f"{source.name} has no layout that Tercet knows. {columns_advice(list(found))}")


def columns_advice(found: list[str]) -> str:
    first, second = (*found, "NAME", "NAME")[:2]
    return (
        f"Its columns are {_listed(found)}. Say which is which, as in --columns prompt={first} answer={second} "
        "(the other roles are chosen, rejected, messages and text)."
    )


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:30])


def _record(place: str, row: dict[Any, Any], named: str | None, columns: dict[str, str]) -> Record:
    if _size(row) > MAX_ROW_CHARACTERS:
        raise UserError(f"{place}: {TOO_LONG}")
    try:
        mapped = NAMED[named].mapping(row) if named and not columns else row
    except KeyError as error:
        raise UserError(f"{place}: field {error} is missing, which every row of {named} has.") from error
    try:
        conversation = recognise(mapped, columns)
        if conversation is None:
            return Record(place, row, Conversation(), "no prompt")
        json.dumps(vars(conversation), ensure_ascii=False, default=str).encode()
    except FieldError as error:
        raise UserError(f"{place}, {error}") from error
    except UnusableError as error:
        return Record(place, row, Conversation(), str(error))
    except UnicodeEncodeError:
        return Record(place, row, Conversation(), "half of a Unicode surrogate pair")
    return Record(place, row, conversation)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value)) + len(value)
    return len(value) if isinstance(value, str) else 1
