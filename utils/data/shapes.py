"""Whether a row's prompt is a string or a list of messages, which decides the form that reward functions get."""

import re

from tercet.utils.data.columns import GENERATED
from tercet.utils.data.records import Record

_SPEAKER_FIELD = re.compile(r"""["'](role|from)\\?["']\s*:""", re.IGNORECASE)


def has_messages(record: Record) -> bool:
    """Whether the file gives the row's prompt as messages, or the prompt has more turns than a string can hold."""
    conversation = record.conversation
    return (conversation.listed or len(conversation.prompt) > 1) and not _was_generated_from_a_string(record)


def _was_generated_from_a_string(record: Record) -> bool:
    """`tercet generate` writes every prompt as messages. The row's own columns still show the form that it had."""
    if not record.columns.keys() & {f"{GENERATED}messages", f"{GENERATED}chosen"}:
        return False
    own = [value for name, value in record.columns.items() if not str(name).startswith(GENERATED)]
    texts = [value.strip() for value in own if isinstance(value, str)]
    if not texts or any(_SPEAKER_FIELD.search(str(value)) for value in own):
        return False
    # A system prompt that no column holds came from --system_prompt, which does not change the form.
    turns = [it for it in record.conversation.prompt if it["role"] != "system" or it["content"].strip() in texts]
    return len(turns) == 1
