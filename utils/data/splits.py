"""A stage's training and held-out rows.

Where a row goes depends only on a hash of its opening user turn. So every stage holds out the same prompts
and --data_split's shares are disjoint, whatever each stage's seed, tokenizer, length limit or number of ranks.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import datasets
import numpy as np

from tercet.utils.batch import Ints
from tercet.utils.config import TrainFlags
from tercet.utils.contract import Contract
from tercet.utils.data.cache import encoded
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.records import columns_advice
from tercet.utils.data.rows import Selection, column
from tercet.utils.data.sources import Source, has_own_held_out, open_source
from tercet.utils.errors import UserError


@dataclass(frozen=True)
class Finding:
    outcome: str  # "kept" (with a note), "too long" or "unusable"
    reason: str
    rows: int
    example: str


@dataclass(frozen=True)
class Tally:
    """What became of a source's rows."""

    source: str
    read: int
    findings: list[Finding]

    def count(self, *outcomes: str) -> int:
        return sum(finding.rows for finding in self.findings if finding.outcome in outcomes)

    @property
    def dropped(self) -> int:
        return self.count("too long", "unusable")


@dataclass(frozen=True)
class Splits:
    train: Selection
    held_out: Selection
    tallies: list[Tally]
    overlap: int  # held-out rows whose prompt is also trained on

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            self.train.values("digest").tobytes() + self.held_out.values("digest").tobytes()
        ).hexdigest()


def load_splits(flags: TrainFlags, contract: Contract, encoding: Encoding, whole: Sequence[str] = ()) -> Splits:
    """Read, encode and split the data that the flags name. --data_split does not apply to the `whole` sources."""
    weights = flags.data_weights or (1.0,) * len(flags.data_path)
    wanted = [(open_source(entry), weight, flags.share) for entry, weight in zip(flags.data_path, weights, strict=True)]
    wanted += [(open_source(entry), 1.0, (0.0, 1.0)) for entry in whole]
    held_out_sources = [open_source(entry, held_out=True) for entry in flags.eval_data_path]
    train, held_out, tallies = [], [], []
    for source, weight, (low, high) in wanted:
        rows, tally = load_rows(source, contract, encoding, flags)
        tallies.append(tally)
        fraction = 0.0 if flags.eval_data_path else flags.eval_fraction
        if fraction and has_own_held_out(source):
            held_out_sources.append(open_source(source.name, held_out=True))
            fraction = 0.0
        held = _held_out(rows, fraction)
        lot = (rows.values("topic") & 0xFFFFFFFF) / 2**32
        train.append(rows.subset(_weighted(np.flatnonzero(~held & (low <= lot) & (lot < high)), weight, flags.seed)))
        held_out.append(rows.subset(np.flatnonzero(held)))
    for source in held_out_sources:
        rows, tally = load_rows(source, contract, encoding, flags)
        held_out.append(rows)
        tallies.append(tally)

    training, evaluation = _joined(train), _joined(held_out)
    if not training:
        raise UserError("No rows are left to train on. Add data, or change --data_split or --eval_fraction.")
    if encoding.kind == "prompts":  # several pairs may share a prompt, which should count once
        evaluation = evaluation.subset(np.sort(np.unique(evaluation.values("prompt"), return_index=True)[1]))
    if len(evaluation) > flags.max_eval_rows:
        evaluation = evaluation.subset(np.sort(np.argsort(evaluation.values("digest"))[: flags.max_eval_rows]))
    return Splits(
        training, evaluation, tallies, int(np.isin(evaluation.values("prompt"), training.values("prompt")).sum())
    )


def load_rows(source: Source, contract: Contract, encoding: Encoding, flags: TrainFlags) -> tuple[Selection, Tally]:
    """A source's usable rows."""
    table = encoded(source, contract, encoding, flags)
    tally = _tally(source.name, table)
    reasons = "; ".join(
        f"{it.rows} with {it.reason} (first: {it.example})" for it in tally.findings if it.outcome != "kept"
    )
    if tally.count("unusable") > flags.max_unusable_fraction * tally.read or tally.dropped == tally.read:
        if tally.count("too long") == tally.read:
            advice = "Raise --max_seq_len."
        elif tally.dropped == tally.read:
            advice = columns_advice(list(next(source.rows())[1])) + " For plain text, pass --objective text."
        else:
            advice = "Mend the file, or raise --max_unusable_fraction to train on the rest."
        raise UserError(f"{source.name}: {tally.dropped} of {tally.read} rows are unusable: {reasons}. {advice}")
    return Selection(table, np.flatnonzero(column(table, "tokens"))), tally


def _tally(name: str, table: datasets.Dataset) -> Tally:
    firsts = np.flatnonzero(column(table, "first"))
    statuses = table.data.column("status").combine_chunks().dictionary_encode()
    codes, examples, counts = np.unique(statuses.indices.to_numpy()[firsts], return_index=True, return_counts=True)
    rows: Counter[tuple[str, str]] = Counter()
    places: dict[tuple[str, str], str] = {}
    for code, example, count in zip(codes, examples, counts, strict=True):
        outcome, *reasons = json.loads(statuses.dictionary[code].as_py())
        for reason in reasons:
            rows[outcome, reason] += int(count)
            places.setdefault((outcome, reason), table[int(firsts[example])]["place"])
    return Tally(name, len(firsts), [Finding(*key, count, places[key]) for key, count in rows.items()])


def _held_out(rows: Selection, fraction: float) -> np.typing.NDArray[np.bool_]:
    # Dropped rows take part, since another stage may keep them and must reach the same threshold.
    lots = (column(rows.table, "topic") >> 32) / 2**31
    held = lots < fraction
    if fraction and not held.any() and lots.min() < lots.max():  # a small source still holds out one prompt
        held = lots == lots.min()
    return held[rows.entries]


def _weighted(indices: Ints, weight: float, seed: int) -> Ints:
    repeats, extra = divmod(round(len(indices) * weight), max(len(indices), 1))
    return np.concatenate(
        [np.tile(indices, repeats), np.sort(np.random.default_rng(seed).permutation(indices)[:extra])]
    )


def _joined(parts: list[Selection]) -> Selection:
    starts = np.cumsum([0, *(len(part.table) for part in parts)])
    entries = [part.entries + start for part, start in zip(parts, starts, strict=False)]
    return Selection(datasets.concatenate_datasets([part.table for part in parts]), np.concatenate(entries))
