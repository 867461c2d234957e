"""The table of a source's encoded rows."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from datasets import Features, List, Value

from tercet.utils.batch import token_count
from tercet.utils.data.conversation import Conversation, TooLongError, UnusableError
from tercet.utils.data.encoding import EncodedRow, RowEncoder
from tercet.utils.data.records import Record
from tercet.utils.data.shapes import has_messages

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
        "digest": Value("int64"),  # hash of what is trained on
        "first": Value("bool"),  # the first entry of its row in the file
        "status": Value("string"),  # JSON: [outcome, reason or notes...]
        "place": Value("string"),
        "has_messages": Value("bool"),  # only for prompts: whether reward functions cannot get this one as a string
        "record": Value("string"),  # only for prompts, whose rewards may need it
    }
)


def entries(text: str, encoder: RowEncoder) -> Iterator[Entry]:
    """Of a record in JSON."""
    record, found, needed = Record.from_json(text), EncodedRow([()], []), 0
    try:
        found = found if record.problem else encoder(record.conversation)
        status = list(record.problem) or ["kept", *dict.fromkeys(found.notes)]
    except UnusableError as error:
        status, needed = [error.outcome, str(error)], error.needed if isinstance(error, TooLongError) else 0
    keeps_record = encoder.encoding.kind == "prompts"
    columns = json.dumps(record.columns, sort_keys=True).encode() if keeps_record else b""
    shared = {
        "answer_tokens": found.answer_tokens,
        "topics": _topics(record.conversation),
        "prompt": _short_hash(json.dumps(record.conversation.prompt).encode()),
        "status": json.dumps(status),
        "place": record.place,
        "has_messages": keeps_record and has_messages(record),
        "record": "" if not keeps_record else replace(record, seen=found.seen).to_json() if found.seen else text,
    }
    for index, row in enumerate(found.rows):
        yield shared | {
            "ids": [sample.ids.tolist() for sample in row],
            "masks": [sample.mask.tolist() for sample in row],
            "tokens": token_count(row),
            "longest": max(map(len, row), default=needed),
            "digest": _short_hash(b"".join(sample.ids.tobytes() + sample.mask.tobytes() for sample in row) + columns),
            "first": index == 0,
        }


def _topics(conversation: Conversation) -> list[int]:
    """The first user turn; that with the system prompt; and then with each further user turn."""
    said = [message["content"] for message in conversation.prompt if message["role"] == "user"][1 : TOPIC_DEPTH - 1]
    system = [message["content"] for message in conversation.prompt[:1] if message["role"] == "system"]
    topics = [_short_hash(conversation.topic.encode())]
    for text in [*(system or [""]), *said]:
        topics.append(_short_hash(f"{topics[-1]} {' '.join(text.split())}".encode()) if text else topics[-1])
    return topics + topics[-1:] * (TOPIC_DEPTH - len(topics))


def _short_hash(data: bytes) -> int:
    """63 bits."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1
