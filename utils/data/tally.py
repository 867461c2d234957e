"""What became of a source's rows, and whether enough of them are left."""

import json
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tercet.utils.data.cache import EncodedSource
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.records import columns_advice
from tercet.utils.data.rows import column
from tercet.utils.data.sources import Source
from tercet.utils.errors import UserError
from tercet.utils.options.flags import JobFlags

MOST_LOST_TO_DEFAULT = 0.1


@dataclass(frozen=True)
class Finding:
    outcome: str  # "kept" (with a note), "excluded", "too long" or "unusable"
    reason: str
    rows: int
    example: str


@dataclass(frozen=True)
class Tally:
    source: Source
    read: int
    limit: int
    layouts: list[str]  # which column plays which role
    findings: list[Finding]
    warnings: list[str]  # about columns that are left out

    def count(self, *outcomes: str) -> int:
        return sum(finding.rows for finding in self.findings if finding.outcome in outcomes)

    @property
    def dropped(self) -> int:
        return self.count("excluded", "too long", "unusable")


def tally_of(source: Source, found: EncodedSource) -> Tally:
    table = found.table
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
    findings = [Finding(*key, count, places[key]) for key, count in rows.items()]
    return Tally(source, len(firsts), found.limit, found.layouts, findings, found.warnings)


def require_enough(tally: Tally, found: EncodedSource, encoding: Encoding, flags: JobFlags) -> None:
    name, too_long = tally.source.name, tally.count("too long")
    flag = "--max_prompt_seq_len" if encoding.kind == "prompts" else "--max_seq_len"
    if too_long == tally.read or (encoding.follows_data and too_long > MOST_LOST_TO_DEFAULT * tally.read):
        needed = int(column(found.table, "longest").max())
        advice = f"To keep them, pass {flag} {needed}"
        if encoding.follows_data and needed > encoding.limit:
            advice += ", if the model has the positions" + " for an answer as well" * (encoding.kind == "prompts")
        rest = f" To train on the others, pass {flag} {tally.limit}." * (too_long < tally.read)
        raise UserError(
            f"{name}: {too_long} of {tally.read} rows are longer than {tally.limit} tokens. {advice}.{rest}"
        )
    if tally.count("unusable") > flags.max_unusable_fraction * tally.read or tally.dropped == tally.read:
        lost = [it for it in tally.findings if it.outcome != "kept"]
        reasons = "; ".join(f"{it.rows} with {it.reason} (first: {it.example})" for it in lost)
        if tally.dropped < tally.read:
            advice = "Mend the file, or raise --max_unusable_fraction to train on the rest."
        elif any(it.reason.startswith("no ") for it in lost):
            advice = f"For plain text, pass --objective text. {columns_advice(found.columns)}"
        else:
            advice = "Nothing is left to train on."
        raise UserError(f"{name}: {tally.dropped} of {tally.read} rows are unusable: {reasons}. {advice}")
