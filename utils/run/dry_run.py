"""Showing a plan: in brief before every run, in full for --dry_run, and row by row for --dump_samples."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from tercet.utils import hardware
from tercet.utils.batch import Row, Sample
from tercet.utils.data.chat import CUT
from tercet.utils.data.encoding import SOURCE_CUT, UNLIMITED
from tercet.utils.data.folders import is_dump
from tercet.utils.data.rows import each
from tercet.utils.data.sources import EVAL_SPLITS
from tercet.utils.data.tally import Tally
from tercet.utils.errors import UserError
from tercet.utils.log import console, printable, results, speaks, warn
from tercet.utils.options.flags import TrainFlags
from tercet.utils.options.launch import planned_ranks
from tercet.utils.run.memory import advice
from tercet.utils.run.memory.load import Load
from tercet.utils.run.plan import Plan

SHOWN_ROWS, SHOWN_SAMPLES, SHOWN_FILES = 2, 3, 20
SHOWN_CHARACTERS = 600  # of each run of trained or untrained tokens


def describe(plan: Plan[TrainFlags]) -> None:
    if not speaks():
        return
    flags = plan.flags
    lines = [f"Token contract: {plan.contract}", *_data_lines(plan), *plan.notes, _schedule_line(plan)]
    lines += [f"Device: {_device(plan)}", *advice.in_words(Load.of(plan)), *flags.needless()]
    screen = results if flags.dry_run else console
    screen.print(f"\n== {flags.stage}{': dry run' * flags.dry_run} ==", style="bold")
    screen.print(printable("\n".join(lines)), soft_wrap=True)
    _show_rows(plan, screen, SHOWN_ROWS if flags.dry_run else 1)
    for concern in _concerns(plan):
        warn(concern)
    if flags.dump_samples:
        _dump(plan, Path(flags.dump_samples))


def _data_lines(plan: Plan[TrainFlags]) -> list[str]:
    lines = [line for tally in plan.splits.tallies for line in tally_lines(tally)]
    median, high, higher, longest = np.percentile(plan.train.lengths, [50, 90, 99, 100]).round().astype(int)
    limit = max(tally.limit for tally in plan.splits.tallies)
    limits = f"; limit {limit}" * (limit < UNLIMITED)
    limits += f", and {plan.generation.answer_tokens} for an answer" if plan.generation else ""
    return [
        *lines,
        f"Rows: {len(plan.train)} to train on, {len(plan.held_out)} held out",
        f"Lengths in tokens: p50 {median}, p90 {high}, p99 {higher}, max {longest}{limits}",
    ]


def tally_lines(tally: Tally) -> list[str]:
    cut = sum(finding.rows for finding in tally.findings if finding.reason in (CUT, SOURCE_CUT))
    counts = f"{tally.read} rows read, {tally.read - tally.dropped} kept, {cut} cut, {tally.dropped} dropped"
    lines = list(tally.layouts)
    for reason, names in tally.source.skipped.items():
        more = f", and {len(names) - SHOWN_FILES} more" * (len(names) > SHOWN_FILES)
        lines.append(f"Files skipped as {reason}: {', '.join(names[:SHOWN_FILES])}{more}")
    for finding in tally.findings:
        verb = "kept" if finding.outcome == "kept" else "dropped"
        lines.append(f"{finding.rows} {verb}: {finding.reason} (such as {finding.example})")
    return [f"{tally.source.name}: {counts}", *(f"  {line}" for line in lines)]


def _schedule_line(plan: Plan[TrainFlags]) -> str:
    ranks = f"on {planned_ranks(plan.flags)} rank(s), in {plan.steps / plan.steps_per_epoch:.3g} epoch(s)"
    if plan.generation is None:
        return f"Updates: {plan.steps}, of {plan.sizes.step} rows each, {ranks}"
    answers = plan.sizes.step * plan.generation.copies
    updates = -(-answers // plan.sizes.update) * plan.generation.epochs
    return f"Iterations: {plan.steps}, each with {answers} answers and {updates} update(s), {ranks}"


def _device(plan: Plan[TrainFlags]) -> str:
    if plan.flags.imagines_gpu:
        return f"a GPU of {plan.flags.device_memory_gb:g} GiB, in {plan.precision}"
    taken = (hardware.current().memory - plan.available_memory) / hardware.GIB
    in_use = f" of which {taken:.0f} are already in use" if taken else ""
    return f"{hardware.current()}{in_use}, in {plan.precision}"


def _concerns(plan: Plan[TrainFlags]) -> list[str]:
    flags, flag = plan.flags, "--max_prompt_seq_len" if plan.generation else "--max_seq_len"
    concerns = [
        f"{tally.source.name}: {tally.count('too long')} of {tally.read} rows are dropped for length. Raise {flag}."
        for tally in plan.splits.tallies
        if tally.count("too long") > tally.read / 10
    ]
    concerns += [warning for tally in plan.splits.tallies for warning in tally.warnings]
    concerns += [
        f"{part.name} is trained on. To hold it out, name it as --eval_data_path."
        for tally in plan.splits.tallies[: len(flags.data_path)]
        for part in tally.source.parts
        if len(tally.source.parts) > 1 and re.split(r"\W|_", Path(part.name).name)[0] in EVAL_SPLITS
    ]
    concerns += [
        f"The chat template does not read {name}, which --chat_template_kwargs sets."
        for name in flags.template_kwargs
        if name not in plan.contract.template.source
    ]
    if not len(plan.held_out):
        concerns.append("No rows are held out, so there will be no figures for before and after.")
    return [*concerns, *plan.concerns]


def _show_rows(plan: Plan[TrainFlags], screen: Console, count: int) -> None:
    screen.print("As the model sees it. Trained tokens are in ⟦ ⟧.")
    for row in plan.train.take(np.unique(np.linspace(0, len(plan.train) - 1, count).astype(int))):
        for name, sample in _named(row, plan)[:SHOWN_SAMPLES]:
            screen.print(f"--- {name}", style="dim")
            screen.print(_highlighted(sample, plan.contract.tokenizer), soft_wrap=True)


def _highlighted(sample: Sample, tokenizer: Any) -> Text:
    text = Text()
    for trained, run in itertools.groupby(zip(sample.ids, sample.mask, strict=True), key=lambda token: token[1]):
        piece = printable(tokenizer.decode([id_ for id_, _ in run]))
        if len(piece) > SHOWN_CHARACTERS:
            piece = f"{piece[: SHOWN_CHARACTERS // 2]} […] {piece[-SHOWN_CHARACTERS // 2 :]}"
        text.append(f"⟦{piece}⟧" if trained else piece, "bold green" if trained else None)
    return text


def _named(row: Row, plan: Plan[TrainFlags]) -> list[tuple[str, Sample]]:
    names = ["chosen", "rejected"] if plan.flags.stage in ("reward", "dpo") else ["row"] * len(row)
    return list(zip(names, row, strict=True))


def _dump(plan: Plan[TrainFlags], file: Path) -> None:
    if file.is_file() and file.stat().st_size and not is_dump(file):
        raise UserError(f"--dump_samples {file} would replace a file that is no earlier dump. Choose another name.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("w", encoding="utf-8") as stream:
            for row in each(plan.train):
                sides = [
                    (name, {"input_ids": sample.ids.tolist(), "loss_mask": sample.mask.astype(int).tolist()})
                    for name, sample in _named(row, plan)
                ]
                lines = [side for _, side in sides] if sides[0][0] == "row" else [dict(sides)]
                stream.writelines(json.dumps(line) + "\n" for line in lines)
    except OSError as error:
        raise UserError(f"Cannot write --dump_samples {file}: {error.strerror}.") from error
