"""The one record that every layout becomes, and the ways in which a row can fail to be one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tercet.utils.options.flags import Flags
from tercet.utils.tokens.templates import Message, turn


class FieldError(Exception):
    """A field holds something that cannot be read without guessing."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"field {name!r}: {problem}")


class UnusableError(Exception):
    """A row is well formed, but gives a stage nothing to train on. The message is the reason."""

    outcome = "unusable"


class ExcludedError(UnusableError):
    """The row itself says that it is not to be trained on."""

    outcome = "excluded"


class TooLongError(UnusableError):
    """The length limit is to blame, not the file."""

    outcome = "too long"

    def __init__(self, needed: int) -> None:
        super().__init__("longer than the length limit, even without its older exchanges")
        self.needed = needed  # the limit that would keep it


@dataclass
class Conversation:
    prompt: list[Message] = field(default_factory=list)
    answers: list[list[Message]] = field(default_factory=list)  # continuations of the prompt, best first
    ranks: list[float] = field(default_factory=list)  # one per answer if there are several; equal ranks are ties
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None  # from the flags, for a prompt without its own
    listed: bool = False  # the file gave the prompt as messages, not as a string
    plain: bool = False  # the row is only a text
    undesirable: bool = False  # a label says that even its best answer is wrong
    unfinished: bool = False  # a length limit cut its answer

    @classmethod
    def asking(cls, messages: Sequence[Message], flags: Flags) -> "Conversation":
        """A prompt that comes from no file."""
        return cls(list(messages), template_kwargs=flags.template_kwargs, system_prompt=flags.system_prompt)

    @property
    def messages(self) -> list[Message]:
        """The prompt as the model gets it."""
        if self.system_prompt and not self.has_system:
            return [turn("system", self.system_prompt), *self.prompt]
        return self.prompt

    @property
    def open_prompt(self) -> list[Message]:
        """The prompt up to the last turn that awaits an answer."""
        prompt = list(self.prompt)
        while prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
        return prompt

    @property
    def has_system(self) -> bool:
        return any(message["role"] == "system" for message in self.prompt)

    @property
    def has_empty_prompt(self) -> bool:
        """Whether nobody says anything in the prompt, apart from a system prompt."""
        return not any(message["content"].strip() for message in self.open_prompt if message["role"] != "system")

    @property
    def topic(self) -> str:
        """The first thing that the user says. Rows that share it stay on one side of every split."""
        return " ".join(next((message["content"] for message in self.prompt if message["role"] == "user"), "").split())
