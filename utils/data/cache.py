"""Encoded sources on disk, under a key made of everything that they depend on, so an entry is never stale."""

import hashlib
import json
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
from datasets import Dataset, Features, Value
from datasets.exceptions import DatasetGenerationError
from filelock import FileLock

from tercet.utils.data.conversation import UnusableError
from tercet.utils.data.encoding import UNLIMITED, USUAL_LENGTH, Encoding, RowEncoder
from tercet.utils.data.entries import FEATURES, Entry, entries, read_record
from tercet.utils.data.records import Records
from tercet.utils.data.sources import Source
from tercet.utils.errors import UserError
from tercet.utils.files import cache_folder, read_json, write_json
from tercet.utils.log import console, say
from tercet.utils.options.flags import JobFlags
from tercet.utils.tokens.contract import Contract

ROWS_PER_WORKER = 500
MOST_WORKERS = 16
ROWS_MEASURED = 16  # for a default limit

_READING_FLAGS = ("columns", "ignore_columns", "prompt_format", "index_base", "system_prompt", "chat_template_kwargs")


@dataclass(frozen=True)
class EncodedSource:
    table: Dataset  # of entries
    limit: int
    columns: list[str]  # their names, each with an example
    layouts: list[str]  # their roles, in words
    warnings: list[str]  # about columns that are left out


def encoded(source: Source, contract: Contract, encoding: Encoding, flags: JobFlags) -> EncodedSource:
    root = Path(flags.data_output_path or cache_folder()).expanduser()
    entry = root / _key(source, contract, encoding, flags)
    if not entry.is_dir():
        try:
            root.mkdir(parents=True, exist_ok=True)
            # The lock only saves work. Where locks do not reach other nodes, the atomic rename still protects readers.
            with FileLock(entry.with_suffix(".lock")):
                if not entry.is_dir():
                    _build(entry, source, contract, encoding, flags)
        except OSError as error:
            raise UserError(
                f"Cannot write the data cache in {root}: {error}. Move it with --data_output_path."
            ) from error
    return EncodedSource(Dataset.from_file(str(entry / "rows.arrow")), **read_json(entry / "about.json"))


def _key(source: Source, contract: Contract, encoding: Encoding, flags: JobFlags) -> str:
    shared = Path(__file__).parents[1]
    code = sorted([*shared.glob("data/*.py"), *shared.glob("tokens/*.py"), shared / "batch.py"])
    inputs = [
        [source.name, source.digest, source.named, asdict(encoding), contract.to_json(), sorted(contract.control_ids)],
        [getattr(flags, name) for name in _READING_FLAGS],
        None if source.public else os.getuid(),  # a private entry is its owner's alone
        [contract.tokenizer.backend_tokenizer.to_str(), contract.tokenizer.special_tokens_map],
        [version(library) for library in ("transformers", "tokenizers", "datasets")],
        [file.read_text(encoding="utf-8") for file in code],
    ]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def _build(entry: Path, source: Source, contract: Contract, encoding: Encoding, flags: JobFlags) -> None:
    def records() -> Iterator[dict[str, str]]:
        return ({"json": record.to_json()} for record in read)

    say(f"Encoding {source.name}")
    read = Records(source, flags, encoding.use, encoding.keeps_empty_prompts)
    encoding = replace(encoding, task_columns=encoding.task_columns.for_layouts(read.layouts))
    (datasets.enable_progress_bars if console.is_terminal else datasets.disable_progress_bars)()
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=entry.parent) as scratch:
        try:
            features = Features({"json": Value("string")})
            raw = Dataset.from_generator(records, features, cache_dir=scratch, fingerprint=entry.name)
        except DatasetGenerationError as error:
            raise error.__cause__ or error from None
        workers = flags.preprocessing_num_workers or min(len(raw) // ROWS_PER_WORKER, os.cpu_count() or 1, MOST_WORKERS)
        built = Path(scratch) / "rows"
        built.mkdir(0o777 if source.public else 0o700)
        if encoding.follows_data and encoding.limit > USUAL_LENGTH:
            encoding = replace(encoding, limit=min(encoding.limit, _suitable_limit(raw, contract, encoding)))
        about = {"limit": encoding.limit, "columns": read.column_examples, "layouts": read.described()}
        write_json(built / "about.json", about | {"warnings": read.warnings})
        with _encoding(RowEncoder(contract, encoding), workers) as encode:
            raw.map(
                lambda texts: _columns(encode(texts)),
                input_columns="json",
                remove_columns="json",
                batched=True,
                features=FEATURES,
                cache_file_name=str(built / "rows.arrow"),
                new_fingerprint=entry.name,
                desc="Encoding",
            )
        try:
            built.rename(entry)
        except OSError:
            if not entry.is_dir():  # otherwise another node was faster
                raise
            shutil.rmtree(built)


def _suitable_limit(raw: Dataset, contract: Contract, encoding: Encoding) -> int:
    """Twice the 99th percentile of the lengths. A high limit is free, but one freak row could fill the memory."""
    order = np.argsort(pyarrow.compute.binary_length(raw.data.column("json")).to_numpy(), kind="stable")
    end = len(order) - len(order) // 100
    encoder, longest = RowEncoder(contract, replace(encoding, limit=UNLIMITED)), 0
    # A row's size in characters says little if its other columns are large, so rows of all sizes take part.
    for index in {*order[:end][-ROWS_MEASURED:].tolist(), *order[: end : end // ROWS_MEASURED + 1].tolist()}:
        with suppress(UnusableError):
            rows = encoder(read_record(raw[index]["json"], encoding).conversation).rows
            longest = max(longest, *(len(sample) for row in rows for sample in row))
    return max(USUAL_LENGTH, -(-2 * longest // 256) * 256)


@contextmanager
def _encoding(encoder: RowEncoder, workers: int) -> Iterator[Callable[[list[str]], Iterable[list[Entry]]]]:
    """Forked workers inherit the encoder. Those of `Dataset.map` would each take a second to unpickle it."""
    if workers < 2:
        yield lambda texts: (list(entries(text, encoder)) for text in texts)
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with multiprocessing.get_context("fork").Pool(workers, _inherited.append, [encoder]) as pool:
        yield partial(pool.map, _entries_in_worker)


_inherited: list[RowEncoder] = []  # filled only in workers


def _entries_in_worker(text: str) -> list[Entry]:
    return list(entries(text, _inherited[0]))


def _columns(rows: Iterable[list[Entry]]) -> dict[str, list[Any]]:
    found = list(chain.from_iterable(rows))
    return {name: [entry[name] for entry in found] for name in FEATURES}
