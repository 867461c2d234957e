"""Prompts from a command line, where each word is one, or a file of them."""

import os
from collections.abc import Sequence
from pathlib import Path

from tercet.utils.data.layouts import as_dialogue
from tercet.utils.data.readers import READERS, file_format
from tercet.utils.data.records import Records
from tercet.utils.data.sources import open_source
from tercet.utils.errors import UserError
from tercet.utils.log import warn
from tercet.utils.options.flags import DataFlags
from tercet.utils.tokens.templates import Message, turn


def read_prompts(entries: Sequence[str]) -> list[list[Message]]:
    prompts = []
    for entry in entries:
        is_file = os.path.isfile(entry)  # noqa: PTH113 (a Path raises on a long prompt)
        if not (is_file or (len(entry.split()) == 1 and file_format(Path(entry)) in READERS)):
            prompts.append([turn("user", entry)])
            continue
        flags = DataFlags(index_base=0)  # the answers are not used, so it does not matter how they count
        for record in Records(open_source(entry), flags, "prompts"):
            if prompt := as_dialogue(record.conversation).open_prompt:
                prompts.append(prompt)
            else:
                warn(f"{record.place} has no prompt.")
    if not prompts:
        raise UserError(f"{', '.join(entries)} holds no prompt.")
    return prompts
