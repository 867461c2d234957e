"""The table of a source's encoded rows."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from datasets import Features, List, Value

from tercet.utils.batch import token_count
from tercet.utils.data.conversation import Conversation, TooLongError, UnusableError
from tercet.utils.data.encoding import EncodedRow, Encoding, RowEncoder
from tercet.utils.data.records import Record
from tercet.utils.data.shapes import has_messages
from tercet.utils.data.tasks import prompt_hashes, short_hash
from tercet.utils.tokens.templates import turn

TOPIC_DEPTH = 6

Entry = dict[str, Any]

# One entry per training row. A row of the file gives several (ranked answers, long texts), or one without samples.
FEATURES = Features(
    {
        "ids": List(List(Value("int32"))),
        "masks": List(List(Value("bool"))),
        "tokens": Value("int64"),
        "longest": Value("int64"),  # sample; of a row that is too long, the limit that would keep it
        "answer_tokens": Value("int64"),  # in a prompt's reference answer
        "topics": List(Value("int64"), TOPIC_DEPTH),  # hashes of more and more of the conversation's opening
        "prompt": Value("int64"),  # hash of the whole prompt
        "wording": Value("int64"),  # hash of the same, whatever its whitespace and Unicode form
        "question": Value("int64"),  # hash of that without the system prompt, whatever its case
        "system": Value("int64"),  # hash of the system prompt
        "setup": Value("int64"),  # hash of the columns that an environment's `reset` reads
        "task": Value("int64"),  # hash of those and the columns that the reward functions read
        "empty_prompt": Value("bool"),
        "demonstrates": Value("bool"),  # it has an answer or a text, on which steps 1 and 2 can train
        "digest": Value("int64"),  # hash of what is trained on
        "first": Value("bool"),  # the first entry of its row in the file
        "status": Value("string"),  # JSON: [outcome, reason or notes...]
        "place": Value("string"),
        "has_messages": Value("bool"),  # only for prompts: whether reward functions cannot get this one as a string
        "record": Value("string"),  # only for prompts, whose rewards may need it
    }
)


def read_record(text: str, encoding: Encoding) -> Record:
    """Read a record from JSON. An empty prompt that is kept gets a user turn, for the environment's text to join."""
    record = Record.from_json(text)
    if encoding.keeps_empty_prompts and not record.problem and record.conversation.has_empty_prompt:
        system = [message for message in record.conversation.prompt if message["role"] == "system"]
        record.conversation.prompt = [*system, turn("user", "")]
    return record


def entries(text: str, encoder: RowEncoder) -> Iterator[Entry]:
    """Of a record in JSON."""
    record, found, needed = read_record(text, encoder.encoding), EncodedRow([()], []), 0
    try:
        found = found if record.problem else encoder(record.conversation)
        status = list(record.problem) or ["kept", *dict.fromkeys(found.notes)]
    except UnusableError as error:
        status, needed = [error.outcome, str(error)], error.needed if isinstance(error, TooLongError) else 0
    keeps_record = encoder.encoding.kind == "prompts"
    columns = json.dumps(record.columns, sort_keys=True).encode() if keeps_record else b""
    conversation = record.conversation
    setup, task = encoder.encoding.task_columns.hashes(record.columns, conversation) if keeps_record else (0, 0)
    has_answer = any(conversation.answers) or any(message["role"] == "assistant" for message in conversation.prompt)
    shared = {
        "answer_tokens": found.answer_tokens,
        "topics": _topics(conversation),
        "prompt": short_hash(json.dumps(conversation.prompt).encode()),
        **prompt_hashes(conversation),
        "setup": setup,
        "task": task,
        "empty_prompt": conversation.has_empty_prompt,
        "demonstrates": (has_answer or conversation.plain) and not conversation.has_empty_prompt,
        "status": json.dumps(status),
        "place": record.place,
        "has_messages": keeps_record and has_messages(record),
        "record": replace(record, seen=found.seen).to_json() if keeps_record else "",
    }
    for index, row in enumerate(found.rows):
        yield shared | {
            "ids": [sample.ids.tolist() for sample in row],
            "masks": [sample.mask.tolist() for sample in row],
            "tokens": token_count(row),
            "longest": max(map(len, row), default=needed),
            "digest": short_hash(b"".join(sample.ids.tobytes() + sample.mask.tobytes() for sample in row) + columns),
            "first": index == 0,
        }


def _topics(conversation: Conversation) -> list[int]:
    """The first user turn; that with the system prompt; and then with each further user turn."""
    said = [message["content"] for message in conversation.prompt if message["role"] == "user"][1 : TOPIC_DEPTH - 1]
    system = [message["content"] for message in conversation.prompt[:1] if message["role"] == "system"]
    topics = [short_hash(conversation.topic.encode())]
    for text in [*(system or [""]), *said]:
        topics.append(short_hash(f"{topics[-1]} {' '.join(text.split())}".encode()) if text else topics[-1])
    return topics + topics[-1:] * (TOPIC_DEPTH - len(topics))
