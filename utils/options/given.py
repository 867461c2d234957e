"""Functions and classes that a Python program gives where a command line has FILE:NAME."""

from typing import Any

PLACE = "<python>"
OBJECTS: dict[str, Any] = {}  # by the entries that stand for them


def entry_for(given: Any) -> str:
    inner = getattr(given, "func", given)  # of a partial
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    OBJECTS[entry := f"{PLACE}{len(OBJECTS)}:{name}"] = given
    return entry
