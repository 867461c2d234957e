"""What `tercet score` does."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from tercet.training.step2_reward_model_finetuning.flags import ScoreFlags
from tercet.utils.batch import Row
from tercet.utils.data.conversation import Conversation, UnusableError
from tercet.utils.data.layouts import as_dialogue
from tercet.utils.data.records import Record, Records
from tercet.utils.data.sources import open_source
from tercet.utils.engine.from_checkpoint import open_model
from tercet.utils.engine.reward_model import RewardModel, plan_reward_model
from tercet.utils.engine.runner import Runner
from tercet.utils.errors import UserError
from tercet.utils.log import printable, say, warn
from tercet.utils.options.flags import ModelOptions
from tercet.utils.run.metrics import finite
from tercet.utils.stats import wins
from tercet.utils.tokens.templates import turn

ROWS_AT_ONCE = 1000
BUILT_IN_PAIRS = (
    (
        "How do I keep bread fresh?",
        "Happy to help! Keep it in a cloth bag, and freeze what you will not eat soon.",
        "Who cares. Work it out yourself.",
    ),
    (
        "Can you explain what a leap year is?",
        "Of course. It is a year with an extra day, which keeps the calendar in step with the seasons.",
        "That is a silly question, and I am not going to waste my time on answering it.",
    ),
)


def score(flags: ScoreFlags) -> None:
    spec = open_model(flags.model_name_or_path, flags)
    scorer = plan_reward_model(
        spec, flags, ModelOptions(four_bit=flags.load_in_4bit), flags.reward_label, flags.objective or "chat"
    )
    for line in flags.needless():
        say(line)
    (_score_files if flags.data_path else _score_texts)(scorer, flags)


def _score_texts(scorer: RewardModel, flags: ScoreFlags) -> None:
    given = tuple(filter(None, (flags.prompt, flags.answer, flags.chosen, flags.rejected)))
    runner = Runner("model", scorer.role, flags)
    for prompt, *answers in [given] if given else BUILT_IN_PAIRS:
        conversation = Conversation.asking([turn("user", prompt)], flags)
        conversation.answers = [[turn("assistant", text)] for text in answers]
        row, cut = _encode(scorer, conversation)
        print(printable(f"prompt: {prompt}"))
        names = ["answer"] if len(answers) == 1 else ["chosen", "rejected"]
        for name, text, scores in zip(names, answers, runner.map([row]), strict=True):
            print(printable(f"{name}: {scores[scorer.label]:.6f}  {text}"))
        if cut:
            warn(f"The text was cut to the model's {scorer.limit} tokens.")


def _score_files(scorer: RewardModel, flags: ScoreFlags) -> None:
    sources = [Records(open_source(entry), flags, "prompts") for entry in flags.data_path]

    def records() -> Iterator[Record]:
        return chain.from_iterable(sources)

    for source in sources:
        say("\n".join(source.described()))
        for warning in source.warnings:
            warn(warning)
    if not sum(bool(as_dialogue(record.conversation).answers) for record in records()):  # also finds broken rows
        raise UserError(f"No row of {', '.join(flags.data_path)} has an answer to score. See --columns.")
    runner, margins, cuts, remaining = Runner("model", scorer.role, flags), [], 0, records()
    while chunk := list(islice(remaining, ROWS_AT_ONCE)):
        encoded = [_row_or_reason(scorer, record) for record in chunk]
        outputs = iter(runner.map([it[0] for it in encoded if not isinstance(it, str)]))
        for record, reading in zip(chunk, encoded, strict=True):
            found: dict[str, Any] = {"skipped": reading}
            if not isinstance(reading, str):
                scores, cut = [float(next(outputs)[scorer.label]) for _ in reading[0]], reading[1]
                names = {1: ["score"], 2: ["chosen", "rejected"]}.get(len(scores))
                found = dict(zip(names, scores, strict=True)) if names else {"scores": scores}
                found |= {"cut": True} if cut else {}
                margins += [scores[0] - scores[-1]] * (len(scores) > 1)
                cuts += cut
            found = {"row": record.place} | found
            own = {f"row_{name}" if name in found else name: value for name, value in record.columns.items()}
            print(json.dumps(finite(found | own), default=str))
    if cuts:
        warn(f'{cuts} rows were cut to the model\'s {scorer.limit} tokens. Their lines have "cut": true.')
    if margins:
        say(f"Accuracy on {len(margins)} pairs: {wins(margins).mean():.4f}")


def _row_or_reason(scorer: RewardModel, record: Record) -> tuple[Row, bool] | str:
    conversation = as_dialogue(record.conversation)
    if record.problem or not conversation.prompt or not conversation.answers or not all(conversation.answers):
        return record.problem[-1] if record.problem else "no prompt or no answer"
    try:
        return _encode(scorer, conversation)
    except UnusableError as error:
        return str(error)


def _encode(scorer: RewardModel, conversation: Conversation) -> tuple[Row, bool]:
    """A sample for each answer, and whether any was cut."""
    readings = [scorer.encode(conversation, answer) for answer in conversation.answers]
    return tuple(reading.sample for reading in readings), any(reading.cut for reading in readings)
