"""Names and values as files have them."""

import ast
import json
import math
import re
from functools import lru_cache
from typing import Any

from tercet.utils.data.conversation import FieldError

EXCERPT_CHARACTERS = 70

_TRUTHS = {"true": True, "false": False, "yes": True, "no": False}


class Spelt(float):
    """A JSON number that remembers how it was written, in case it stands where text belongs."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


@lru_cache(4096)
def tidy_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {} or (isinstance(value, float) and math.isnan(value))


def tidy(record: dict[Any, Any]) -> dict[str, Any]:
    """A record's filled fields, under tidy names."""
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if not is_blank(value):
            if (key := tidy_name(name)) in fields:
                raise FieldError(name, "two fields have this name, apart from case or spaces. Rename one.")
            fields[key] = value
    return fields


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, dict | list | bytes):
        kind = {dict: "an object", list: "a list", bytes: "bytes"}[type(value)]
        raise FieldError(name, f"expected text, found {kind}. Save it as a string, or pick a column with --columns.")
    return getattr(value, "spelling", str(value))


def as_list(value: Any, name: str) -> list[Any]:
    """A list, also where a table holds it as text."""
    value = decoded(value, name)
    if not isinstance(value, list | None):
        raise FieldError(name, "expected a list.")
    return value or []


def as_number(value: Any) -> float | None:
    """True is 1. None for what is no finite number."""
    try:
        number = float(_TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def is_truth(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and value.strip().lower() in ("true", "false"))


def decoded(value: Any, name: str) -> Any:
    """What a text spells in JSON, or as pandas writes lists and objects. Any other value stays."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        try:
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
            raise FieldError(name, f"expected JSON, found {value[:40]!r}.") from error


def excerpt(value: Any) -> str:
    """The start of a value, on one line, to show in a message."""
    if is_blank(value):
        return "(blank)"
    if isinstance(value, str):
        return repr(value if len(value) <= EXCERPT_CHARACTERS else value[:EXCERPT_CHARACTERS] + "...")
    shown = repr(value) if isinstance(value, dict | list) else str(value)
    return shown if len(shown) <= EXCERPT_CHARACTERS else shown[:EXCERPT_CHARACTERS] + "..."


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
