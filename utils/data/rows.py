"""Sequences of training rows that stay on disk until a step asks for them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from datasets import Dataset

from tercet.utils.batch import Ints, Row, Sample
from tercet.utils.data.records import Record

ROWS_PER_READ = 1000


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int] | Ints) -> list[Row]: ...

    @property
    def lengths(self) -> Ints:
        """The longest sample of each row."""

    @property
    def tokens(self) -> Ints:
        """The tokens in each row."""


def each(rows: Rows) -> Iterator[Row]:
    for start in range(0, len(rows), ROWS_PER_READ):
        yield from rows.take(range(start, min(start + ROWS_PER_READ, len(rows))))


def column(table: Dataset, name: str) -> Any:
    return table.data.column(name).to_numpy()


@dataclass(frozen=True)
class Selection:
    """Some entries of a cached table."""

    table: Dataset
    entries: Ints

    def __len__(self) -> int:
        return len(self.entries)

    def take(self, indices: Sequence[int] | Ints) -> list[Row]:
        return [
            tuple(Sample(np.array(ids), np.array(mask)) for ids, mask in zip(row["ids"], row["masks"], strict=True))
            for row in self._read(indices, ["ids", "masks"])
        ]

    def records(self, indices: Sequence[int] | Ints) -> list[Record]:
        return [Record.from_json(row["record"]) for row in self._read(indices, ["record"])]

    def values(self, name: str) -> Any:
        return column(self.table, name)[self.entries]

    def subset(self, indices: Ints) -> "Selection":
        return replace(self, entries=self.entries[indices])

    @property
    def tasks(self) -> Ints:
        """A hash of each entry's prompt, together with the columns that the environment and the rewards read."""
        return self.values("prompt") ^ self.values("task")

    def with_tasks(self, hashes: Ints) -> "Selection":
        """The first entry for each of these tasks, in the entries' order."""
        own, firsts = np.unique(self.tasks, return_index=True)
        return self.subset(np.sort(firsts[np.isin(own, hashes)]))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.values("digest").tobytes()).hexdigest()[:16]

    @property
    def lengths(self) -> Ints:
        return self.values("longest")

    @property
    def tokens(self) -> Ints:
        return self.values("tokens")

    def _read(self, indices: Sequence[int] | Ints, names: list[str]) -> list[dict[str, Any]]:
        if not len(indices):
            return []
        return self.table.with_format("arrow")[self.entries[np.asarray(indices)].tolist()].select(names).to_pylist()


@dataclass(frozen=True)
class Blocks:
    """Texts joined end to end and cut into full blocks. Each block starts with the last token of the one before."""

    texts: Selection
    size: int

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum([0, *self.texts.tokens])

    def __len__(self) -> int:
        return max(-(-int(self._starts[-1] - 1) // (self.size - 1)), 0)

    def take(self, indices: Sequence[int] | Ints) -> list[Row]:
        return [(self._block(index),) for index in indices]

    @property
    def lengths(self) -> Ints:
        return np.minimum(self._starts[-1] - np.arange(len(self)) * (self.size - 1), self.size)

    tokens = lengths

    def _block(self, index: int) -> Sample:
        start = index * (self.size - 1)
        end = min(start + self.size, self._starts[-1])
        first, last = np.searchsorted(self._starts, [start, end - 1], side="right") - 1
        ids = np.concatenate([row[0].ids for row in self.texts.take(range(first, last + 1))])
        ids = ids[start - self._starts[first] : end - self._starts[first]]
        return Sample.of(ids[:1], ids[1:])
