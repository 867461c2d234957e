"""Rows from local files. JSON and CSV go through the standard library, which leaves text as it is."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from glob import escape
from pathlib import Path
from typing import IO, Any

import pyarrow
from datasets import IterableDataset

from tercet.utils.data.cells import Spelt, tidy_name
from tercet.utils.data.columns import NAMES
from tercet.utils.data.messages import is_conversation
from tercet.utils.errors import UserError, first_line

MAX_ROW_CHARACTERS = 4_000_000
TOO_LONG = f"over the limit of {MAX_ROW_CHARACTERS:,} characters for one row."

PlacedRows = Iterator[tuple[str, dict[Any, Any]]]
"""Each row with its place, such as "train.jsonl, line 7"."""

_WRAPPERS = ("data", "rows", "train", "examples", "instances")
_COLUMNS = {name for names in NAMES.values() for name in names}
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, compression="zstd"),
}


def file_format(path: Path) -> str:
    """The suffix that says what a file holds, under any that says how it is compressed."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _OPENERS else name).suffix


def read_rows(path: Path) -> PlacedRows:
    try:
        with _OPENERS.get(path.suffix.lower(), lambda plain: plain.open("rb"))(path) as stream:
            yield from READERS[file_format(path)](stream, path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error


def _text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def _lines(text: IO[str], path: Path, start: int = 1) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), start):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LONG}")
        yield number, line


def _read_text(stream: IO[bytes], path: Path) -> PlacedRows:
    for number, line in _lines(_text(stream), path):
        yield f"{path}, line {number}", {"text": line.removesuffix("\n")}


def _read_json(stream: IO[bytes], path: Path) -> PlacedRows:
    """JSON Lines, or one document: an array of rows, a row, or an object with the rows under one key."""
    text, number, first = _text(stream), 1, ""
    while (first := text.readline(MAX_ROW_CHARACTERS + 1)).isspace():
        number += 1
    long = len(first) > MAX_ROW_CHARACTERS
    wrapped = long and re.match(rf'\s*\{{\s*"({"|".join(_WRAPPERS)})"\s*:\s*\[', first)
    open_array = first.lstrip().startswith("[") and (long or not first.rstrip().endswith("]"))
    if wrapped or open_array or first.rstrip().endswith(("{", "[")):
        yield from _rows_of(_parse(first + text.read(), path, number), str(path), alone=True)
        return
    if long:
        raise UserError(f"{path}, line {number}: {TOO_LONG}")
    lines = (line for line in itertools.chain([(number, first)], _lines(text, path, number + 1)) if line[1].strip())
    opening = list(itertools.islice(lines, 2))
    for at, line in itertools.chain(opening, lines):
        yield from _rows_of(_parse(line.rstrip(), path, at), f"{path}, line {at}", alone=len(opening) == 1)


def _rows_of(document: Any, place: str, alone: bool) -> PlacedRows:
    """A document that is `alone` in its file may have a title or a version beside its rows."""
    if isinstance(document, dict) and len(document) <= 1 + alone:
        is_row = any(tidy_name(key) in _COLUMNS for key in document if key not in _WRAPPERS)
        lists = (document.get(key) for key in _WRAPPERS if not is_row)
        document = next((it for it in lists if isinstance(it, list) and it and isinstance(it[0], dict)), document)
    if isinstance(document, list) and not is_conversation(document):
        return (_checked(f"{place}, row {index}", row) for index, row in enumerate(document, 1))
    return iter([_checked(place, document)])


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, parse_float=Spelt, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{path}, {place}: not valid JSON ({error.msg}).") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, from line {line}: {first_line(error)}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for name, value in pairs:
            if record[name] is not value and record[name] != value:
                raise ValueError(f"field {name!r} is given twice, with different values.")
    return record


def _checked(place: str, row: Any) -> tuple[str, dict[Any, Any]]:
    if isinstance(row, str | None):
        return place, {"text": row}
    if is_conversation(row):
        return place, {"messages": row}
    if not isinstance(row, dict):
        raise UserError(f'{place}: expected an object, such as {{"prompt": "...", "completion": "..."}}.')
    return place, row


def _read_table(stream: IO[bytes], path: Path) -> PlacedRows:
    # Blank rows may come before the header, and so may Excel's "sep=;".
    lines = itertools.dropwhile(lambda line: line[1].strip(" \t\n,;|") in ("", "sep="), _lines(_text(stream), path))
    start, header = next(lines, (0, ""))
    try:
        # Only the delimiter is sniffed, and only from the header: text in the rows misleads the sniffer.
        delimiter = csv.Sniffer().sniff(header, ",;\t|").delimiter
    except csv.Error:
        delimiter = "\t" if file_format(path) == ".tsv" else ","
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    table = csv.reader(itertools.chain([header], (line for _, line in lines)), delimiter=delimiter, strict=True)
    place = f"{path}, line {start}"
    try:
        names = next(table, [])
        tidied = [tidy_name(name) for name in names if name.strip()]
        if repeated := sorted({name for name in tidied if tidied.count(name) > 1}):
            raise UserError(f"{place}: more than one column is named {repeated[0]!r}. Rename one.")
        place = f"{path}, line {start + table.line_num}"
        titled = len(tidied) == 1 and names[0].strip() and tidied[0] not in _COLUMNS
        for cells in table:
            if titled and any(cell.strip() for cell in cells[1:]):
                raise UserError(f"{path}, line {start}: {names[0][:80]!r} is a title, not a header. Delete that line.")
            if delimiter == "\t" and _swallows_rows(cells, len(names)):
                raise UserError(
                    f"{place}: a quote opens here, and takes in the rows that follow. If it is a part of the text, "
                    "quote the field, and double each quote inside it."
                )
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{place}: {len(cells)} fields under a header of {len(names)} ({header.strip()[:80]}). "
                    f"The header must be the first line, and text that holds {delimiter!r} must be quoted."
                )
            if cells != names:  # joined files repeat their header
                yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}
            place = f"{path}, line {start + table.line_num}"
    except csv.Error as error:
        problem = TOO_LONG if "limit" in str(error) else f"{error}. Quote the field, and double each quote inside it."
        raise UserError(f"{place}: {problem}") from error


def _swallows_rows(cells: list[str], width: int) -> bool:
    """Whether a row of several lines has a whole row's tabs on each. Commas would say nothing."""
    lines = list(filter(None, "\t".join(cells).split("\n")))
    return len(lines) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in lines)


def _read_parquet(stream: IO[bytes], path: Path) -> PlacedRows:
    for index, row in enumerate(IterableDataset.from_parquet(escape(str(path))), 1):
        yield f"{path}, row {index}", row


READERS: dict[str, Callable[[IO[bytes], Path], PlacedRows]] = {
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
