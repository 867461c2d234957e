"""A stage's training and held-out rows.

Where a row goes depends only on a hash of its opening. So every stage holds out the same prompts and --data_split's
shares are disjoint, whatever each stage's seed, tokenizer, length limit or number of ranks. Step 3 also
holds out some tasks of a prompt that is only a frame for them.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np

from tercet.utils.batch import Ints
from tercet.utils.data.cache import encoded
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.entries import TOPIC_DEPTH
from tercet.utils.data.rows import Selection, column
from tercet.utils.data.sources import Source, has_own_held_out, open_source
from tercet.utils.data.tally import Finding, Tally, require_enough, tally_of
from tercet.utils.data.units import Marks, Units, possible_keys, units_of
from tercet.utils.errors import UserError
from tercet.utils.options.flags import JobFlags, SplitFlags
from tercet.utils.tokens.contract import Contract

Shares = np.typing.NDArray[np.float64]

COMMON_OPENING = 20  # rows, and at least 1% of the source

SHARES_HELD_OUT_PROMPT = "a prompt that is held out"
OWN_TASK = "a shared prompt, but a task of its own in the columns that the environment or the rewards read"
SYSTEM_PROMPT_ASKS = "a shared user turn, but a system prompt that is taken as the question"


@dataclass(frozen=True)
class Splits:
    train: Selection
    held_out: Selection
    tallies: list[Tally]
    overlap: int = 0  # held-out rows that are also trained on

    @property
    def dropped_for_overlap(self) -> int:
        """The rows that were kept out of training because their prompt is held out."""
        findings = (finding for tally in self.tallies for finding in tally.findings)
        return sum(finding.rows for finding in findings if finding.reason == SHARES_HELD_OUT_PROMPT)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            self.train.values("digest").tobytes() + self.held_out.values("digest").tobytes()
        ).hexdigest()


def load_splits(
    flags: SplitFlags,
    contract: Contract,
    encoding: Encoding,
    whole: Sequence[str] = (),
    every_held_out_row: bool = False,
) -> Splits:
    """Read, encode and split the data that the flags name. --data_split does not apply to the `whole` sources."""
    held_out_sources = [open_source(entry, held_out=True) for entry in flags.eval_data_path]
    named = {Path(part.name).resolve() for source in held_out_sources for part in source.parts if part.is_file}
    wanted = [(entry, weight, flags.share) for entry, weight in zip(flags.data_path, flags.weights, strict=True)]
    wanted += [(entry, 1.0, (0.0, 1.0)) for entry in whole]
    candidates, keys, held_out, tallies = [], [], [], []
    for entry, _, (low, high) in wanted:
        source = open_source(entry, without=named)
        rows, tally = load_rows(source, contract, encoding, flags)
        fraction = 0.0 if flags.eval_data_path else flags.eval_fraction
        if fraction and has_own_held_out(source):
            held_out_sources.append(open_source(source.name, held_out=True))
            fraction = 0.0
        units = units_of(rows.table)
        held, lot = _places(rows, units, fraction)
        if held.all() and len(wanted) == 1:  # a tiny file may draw such lots, which would leave nothing to train on
            held[:] = False
        _note(tally, "kept", OWN_TASK, rows, units.by_task[rows.entries])
        _note(tally, "kept", SYSTEM_PROMPT_ASKS, rows, units.by_system_prompt[rows.entries])
        keys.append(units.keys)
        candidates.append(rows.subset(np.flatnonzero(~held & (low <= lot) & (lot < high))))
        held_out.append(rows.subset(np.flatnonzero(held)))
        tallies.append(tally)
    for source in held_out_sources:
        rows, tally = load_rows(source, contract, encoding, flags)
        held_out.append(rows)
        tallies.append(tally)

    evaluation, train = _joined(held_out), []
    for rows, own_keys, tally, (_, weight, _) in zip(candidates, keys, tallies, wanted, strict=False):
        unseen = _not_held_out(rows, own_keys[rows.entries], evaluation, tally)
        train.append(rows.subset(_weighted(unseen, weight, flags.seed)))
    if not (training := _joined(train)):
        if flags.eval_data_path and Splits(training, evaluation, tallies).dropped_for_overlap:
            raise UserError("Every training row has a prompt of --eval_data_path. Drop that flag to hold out a part.")
        raise UserError("No rows are left to train on. Add data, or change --data_split or --eval_fraction.")
    if encoding.kind == "prompts":  # several pairs may share a task, which should count once
        evaluation = evaluation.with_tasks(evaluation.tasks)
    if not every_held_out_row:
        evaluation = at_most(evaluation, flags.max_eval_rows)
    is_trained_on = np.isin(possible_keys(evaluation), np.concatenate(keys)[training.entries]).any(axis=0)
    return Splits(training, evaluation, tallies, overlap=int(is_trained_on.sum()))


def load_whole(
    entries: Sequence[str], flags: JobFlags, contract: Contract, encoding: Encoding, held_out: bool = False
) -> Splits:
    """All usable rows of some sources, in their order, as held-out ones."""
    loaded = [load_rows(open_source(entry, held_out), contract, encoding, flags) for entry in entries]
    rows = _joined([part for part, _ in loaded])
    return Splits(rows.subset(np.arange(0)), rows, [tally for _, tally in loaded])


def at_most(rows: Selection, count: int) -> Selection:
    """A fair sample, in the rows' order."""
    return rows.subset(np.sort(np.argsort(rows.values("digest"))[:count]))


def load_rows(source: Source, contract: Contract, encoding: Encoding, flags: JobFlags) -> tuple[Selection, Tally]:
    """A source's usable rows."""
    found = encoded(source, contract, encoding, flags)
    tally = tally_of(source, found)
    require_enough(tally, found, encoding, flags)
    return Selection(found.table, np.flatnonzero(column(found.table, "tokens"))), tally


def _places(rows: Selection, units: Units, fraction: float) -> tuple[Marks, Shares]:
    """Return whether each row is held out, and its lot in [0, 1) for --data_split."""
    topics, shares = _topics(rows.table)
    held = _held_out(topics, shares, fraction)
    if units.by_task.any():
        # Rows that steps 1 and 2 can train on keep what those stages settle for them: their share, and being held out.
        only_in_step_3 = units.by_task & ~np.isin(topics, topics[column(rows.table, "demonstrates")])
        held[only_in_step_3] = False
        tasks = units.keys[units.by_task]
        held[units.by_task] |= _held_out(tasks, np.zeros(len(tasks)), fraction)
        topics = np.where(only_in_step_3, units.keys, topics)
    return held[rows.entries], (topics[rows.entries] & 0xFFFFFFFF) / 2**32


def _topics(table: datasets.Dataset) -> tuple[Ints, Shares]:
    """Each entry's opening. A common one, such as "Hi", is read further. Also its share, if it stays common.

    Dropped rows take part, since another stage may keep them and must come to the same split.
    """
    depths = table.data.column("topics").combine_chunks().flatten().to_numpy().reshape(-1, TOPIC_DEPTH)
    first = column(table, "first")

    def sizes(topics: Ints) -> Ints:
        groups = np.unique(topics, return_inverse=True)[1]
        return np.bincount(groups, first).astype(np.int64)[groups]

    topics = depths[:, 0]
    for deeper in depths.T[1:]:
        if not (common := sizes(topics) > max(COMMON_OPENING, first.sum() / 100)).any():
            break
        topics = np.where(common, deeper, topics)
    return topics, np.where(sizes(topics) > COMMON_OPENING, sizes(topics) / first.sum(), 0.0)


def _held_out(topics: Ints, shares: Shares, fraction: float) -> Marks:
    lots = (topics >> 32) / 2**31
    if not (too_large := shares > fraction).all():  # one prompt with very many rows stays in training
        lots = np.where(too_large, 1.0, lots)
    held = lots < fraction
    if fraction and not held.any() and lots.min() < lots.max():  # a small source still holds out one prompt
        held = lots == lots.min()
    return held


def _not_held_out(rows: Selection, keys: Ints, held_out: Selection, tally: Tally) -> Ints:
    """Return the places in `rows` of those whose unit is not held out. The others go into the tally."""
    shared = np.isin(keys, possible_keys(held_out))
    _note(tally, "excluded", SHARES_HELD_OUT_PROMPT, rows, shared)
    return np.flatnonzero(~shared)


def _note(tally: Tally, outcome: str, reason: str, rows: Selection, marked: Marks) -> None:
    if marked.any():
        example = rows.table[int(rows.entries[marked][0])]["place"]
        tally.findings.append(Finding(outcome, reason, int(rows.values("first")[marked].sum()), example))


def _weighted(indices: Ints, weight: float, seed: int) -> Ints:
    repeats, extra = divmod(round(len(indices) * weight), max(len(indices), 1))
    return np.concatenate(
        [np.tile(indices, repeats), np.sort(np.random.default_rng(seed).permutation(indices)[:extra])]
    )


def _joined(parts: list[Selection]) -> Selection:
    starts = np.cumsum([0, *(len(part.table) for part in parts)])
    entries = [part.entries + start for part, start in zip(parts, starts, strict=False)]
    return Selection(datasets.concatenate_datasets([part.table for part in parts]), np.concatenate(entries))
