"""What a file's columns hold, from one pass over all of its rows."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from tercet.utils.data.cells import as_number, tidy_name
from tercet.utils.data.messages import is_conversation

FEW_VALUES = 32
BARE_ANSWER = 60  # characters, on average
_SHORT = 200
_FIRST_ROWS = 8


@dataclass
class Column:
    name: str  # as the file spells it
    first: Any = None  # of its values
    filled: int = 0
    characters: int = 0
    has_spaces: bool = False  # or letters of a script that needs none
    is_flat: bool = True  # every value is a text, a number or a list of texts
    longest_list: int = 0
    values: set[Any] | None = field(default_factory=set)  # the distinct ones, as long as they are few and short
    sample_rows: list[dict[str, Any]] = field(default_factory=list)  # that fill it: the first few, then ever fewer

    def add(self, value: Any, row: dict[str, Any]) -> None:
        self.first = self.first if self.filled else value
        self.filled += 1
        if self.filled <= _FIRST_ROWS or self.filled.bit_count() == 1:
            self.sample_rows.append(row)
        if isinstance(value, str):
            self.characters += len(value)
            self.has_spaces = self.has_spaces or _has_spaces(value)
        elif isinstance(value, list):
            self.longest_list = max(self.longest_list, len(value))
            self.is_flat = self.is_flat and all(isinstance(item, str) for item in value)
        elif isinstance(value, dict | bytes):
            self.is_flat = False
        if self.values is not None:
            if isinstance(value, dict | list) or len(str(value)) > _SHORT or len(self.values) > FEW_VALUES:
                self.values = None
            else:
                self.values.add(value)

    @property
    def mean_length(self) -> float:
        return self.characters / self.filled

    def is_worked_beside(self, answer: "Column") -> bool:
        """Whether its texts are long enough to be the worked solutions to a column of bare answers."""
        bare = answer.mean_length
        return bare <= BARE_ANSWER and self.mean_length > (
            bare if tidy_name(self.name) == "solution" else 2 * bare + 20
        )

    @property
    def numbers(self) -> set[float] | None:
        """Its distinct values, if they are few and all numbers."""
        numbers = set(map(as_number, self.values or [None]))
        return None if None in numbers else {number for number in numbers if number is not None}

    @property
    def holds_sentences(self) -> bool:
        """Whether it has only texts or lists of them, and they are more than ids or file names."""
        first = self.first[0] if isinstance(self.first, list) else None
        return self.is_flat and (self.has_spaces or _has_spaces(str(first)))

    @property
    def is_tag(self) -> bool:
        """Whether it looks like metadata: ids, addresses, or a few names again and again."""
        repeats = self.values is not None and 2 * len(self.values) <= self.filled
        return isinstance(self.first, str) and (repeats or not self.has_spaces)


class Survey:
    def __init__(self, additions: Collection[str], prompts: Collection[str]) -> None:
        """`additions` are the columns that may only repeat a part of one of the `prompts`."""
        self.columns: dict[str, Column] = {}
        self.rows = 0
        self._additions = additions
        self._together: set[tuple[str, ...]] = set()
        self._repeating = {(addition, prompt) for addition in additions for prompt in prompts if addition != prompt}
        self._open: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def add(self, names: Iterable[tuple[str, str]], fields: dict[str, Any]) -> None:
        """A row's tidy and own names, and its filled fields."""
        for tidied, name in names:
            if tidied not in self.columns:
                self.columns[tidied] = Column(name)
        self.rows += bool(fields)
        for name, value in fields.items():
            if not self.columns[name].filled and is_conversation(value):  # it may be the prompt, whatever its name
                self._repeating.update((addition, name) for addition in self._additions if addition != name)
            self.columns[name].add(value, fields)
        if (filled := tuple(fields)) not in self._together:
            self._together.add(filled)
            self._open[filled] = [pair for pair in self._repeating if pair[0] in fields and pair[1] in fields]
        for pair in self._open[filled]:
            if pair in self._repeating and not is_inside(fields[pair[0]], fields[pair[1]]):
                self._repeating.remove(pair)

    def beside(self, name: str, others: Collection[str]) -> bool:
        """Whether any row fills this column and one of the others."""
        return any(name in filled and any(other in filled for other in others) for filled in self._together)

    def repeats(self, name: str, prompts: Collection[str]) -> bool:
        """Whether every row's prompt already holds this column's text."""
        present = [prompt for prompt in prompts if self.beside(name, [prompt])]
        return bool(present) and all((name, prompt) in self._repeating for prompt in present)


def _has_spaces(text: str) -> bool:
    return " " in text or not text.isascii()


def is_inside(part: Any, whole: Any) -> bool:
    if isinstance(part, dict | list):
        texts = part.get("text", list(part.values())) if isinstance(part, dict) else part
        return all(is_inside(item, whole) for item in (texts if isinstance(texts, list) else [texts]))
    if isinstance(whole, dict | list):
        return any(is_inside(part, item) for item in (whole.values() if isinstance(whole, dict) else whole))
    return str(part).strip() in str(whole)
