"""`tercet chat`: talk to a model through standard input."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tercet.training.stages import parse
from tercet.utils.log import console, printable, say
from tercet.utils.options.flags import DecodingFlags


@dataclass(frozen=True, kw_only=True)
class ChatFlags(DecodingFlags):
    """Talk to a model. Each line is a message; `clear` forgets the conversation, and `quit` ends it."""

    # Models
    path: str
    """The model: a folder, a hub id, a checkpoint, or a run's folder."""


def main(argv: Sequence[str]) -> None:
    flags = parse(ChatFlags, argv, "tercet chat")

    from tercet.utils.generation.chat_model import ChatModel
    from tercet.utils.tokens.templates import Message, turn

    model = ChatModel(flags.path, flags)
    messages: list[Message] = []
    for line in _lines():
        if line == "quit":
            return
        if line == "clear":
            messages = []
        elif line:
            messages.append(turn("user", line))
            messages.append(model.answers([messages])[0][0])
            if reasoning := messages[-1].get("reasoning_content"):  # on standard error, apart from the answer
                say(f"Reasoning: {reasoning}", "dim")
            print(printable(messages[-1]["content"].strip()), flush=True)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        say("Type a message. `clear` starts again, and `quit` ends.")
    while True:
        if interactive:
            console.print("> ", end="", style="bold")
        if not (line := sys.stdin.readline()):
            return
        yield line.strip()
