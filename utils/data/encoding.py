"""What each kind of training takes from a conversation."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tercet.utils.batch import Row, Sample
from tercet.utils.contract import Contract
from tercet.utils.data.chat import ChatEncoder, TooLongError
from tercet.utils.data.conversation import Conversation, UnusableError
from tercet.utils.data.layouts import as_dialogue
from tercet.utils.templates import Message
from tercet.utils.tokenizer import added_around

Kind = Literal["answers", "pairs", "prompts", "seq2seq", "denoise"]
Encoded = tuple[list[Row], list[str]]  # training rows, and notes on what had to change

CONTINUED = "text continued in further sequences"
SOURCE_CUT = "source cut at its end to fit the length limit"


@dataclass(frozen=True)
class Encoding:
    kind: Kind
    limit: int
    train_on_prompts: bool = False

    @classmethod
    def whole_texts(cls) -> "Encoding":
        """Lines left uncut, to be joined into blocks."""
        return cls("answers", 1 << 30)


class RowEncoder:
    def __init__(self, contract: Contract, encoding: Encoding) -> None:
        self.contract, self.encoding = contract, encoding
        self.chat = ChatEncoder(contract, encoding.limit)
        self._opening, self._closing = added_around(contract.tokenizer)

    def __call__(self, conversation: Conversation) -> Encoded:
        if self.contract.objective == "chat":
            conversation = as_dialogue(conversation)
        if not conversation.topic:
            raise UnusableError("no prompt")
        encoders = {
            "answers": self._answer,
            "pairs": self._pairs,
            "prompts": self._prompt,
            "seq2seq": self._source_and_target,
            "denoise": self._clean_text,
        }
        return encoders[self.encoding.kind](conversation)

    def _answer(self, conversation: Conversation) -> Encoded:
        if conversation.plain and self.contract.objective == "text":
            return self._text(conversation.prompt[-1]["content"])
        prompt, answer = self._best_answer(conversation)
        (sample,), notes = self.chat.encode(prompt, [answer], conversation.tools, every_turn=True)
        if self.encoding.train_on_prompts:
            sample = Sample.of(sample.ids[:1], sample.ids[1:])
        if not sample.mask.any():
            raise UnusableError("no answer")
        return [(sample,)], notes

    def _pairs(self, conversation: Conversation) -> Encoded:
        answers = [answer for answer in conversation.answers if self._says_something(answer)]
        if len(answers) < 2:
            raise UnusableError("no chosen and rejected answer")
        ranks = [
            rank for rank, answer in zip(conversation.ranks, conversation.answers, strict=True) if answer in answers
        ]
        samples, notes = self.chat.encode(conversation.prompt, answers, conversation.tools)
        pairs: list[Row] = [
            (better, worse)
            for (better, high), (worse, low) in itertools.combinations(zip(samples, ranks, strict=True), 2)
            if high < low and not np.array_equal(better.ids, worse.ids)
        ]
        if not pairs:
            raise UnusableError("identical or tied answers")
        return pairs, notes

    def _prompt(self, conversation: Conversation) -> Encoded:
        (sample,), notes = self.chat.encode(open_prompt(conversation), tools=conversation.tools)
        return [(sample,)], notes

    def _text(self, text: str) -> Encoded:
        """A sequence cannot predict its first token, so each continuation repeats the last token before it."""
        ids = [*self._opening, *self.chat.control.encode_text(self.chat.without_end_marker(text)), self.contract.end_id]
        stride = self.encoding.limit - 1
        rows: list[Row] = [
            (Sample.of(ids[start : start + 1], ids[start + 1 : start + 1 + stride]),)
            for start in range(0, len(ids) - 1, stride)
        ]
        if not rows:
            raise UnusableError("no text")
        return rows, [CONTINUED] * (len(rows) > 1)

    def _source_and_target(self, conversation: Conversation) -> Encoded:
        """For encoder-decoder models, a sample's unmasked part is the source and its masked part the target."""
        prompt, answer = self._best_answer(conversation)
        source = self.chat.control.encode_text("\n\n".join(message["content"] for message in prompt))
        target = self.chat.control.encode_text(self.chat.without_end_marker(answer[-1]["content"]))
        if len(target) > self._room:
            raise TooLongError
        sample = Sample.of(self._framed(source[: self._room]), self._framed(target, target=True))
        return [(sample,)], [SOURCE_CUT] * (len(source) > self._room)

    def _clean_text(self, conversation: Conversation) -> Encoded:
        """Source and target are alike here. Spans of the source are masked each time the row is used."""
        messages = conversation.prompt + next(iter(conversation.answers), [])
        ids = self.chat.control.encode_text("\n\n".join(message["content"] for message in messages))
        pieces = [ids[start : start + self._room] for start in range(0, len(ids), self._room)]
        rows: list[Row] = [(Sample.of(self._framed(piece), self._framed(piece, target=True)),) for piece in pieces]
        return rows, [CONTINUED] * (len(rows) > 1)

    @property
    def _room(self) -> int:
        return max(self.encoding.limit - len(self._opening) - len(self._closing), 1)

    def _framed(self, ids: list[int], target: bool = False) -> list[int]:
        """With the tokenizer's own special tokens around it. A target has the end token where they have EOS."""
        eos, closing = self.contract.tokenizer.eos_token_id, self._closing
        if target:
            closing = [self.contract.end_id if id_ == eos else id_ for id_ in closing] or [self.contract.end_id]
        return [*self._opening, *ids, *closing]

    def _best_answer(self, conversation: Conversation) -> tuple[list[Message], list[Message]]:
        prompt, answer = conversation.prompt, next(iter(conversation.answers), [])
        if not conversation.answers and conversation.listed:  # a dialogue that trails off after its last answer
            last = max((index for index, message in enumerate(prompt) if message["role"] == "assistant"), default=0)
            prompt, answer = prompt[:last], prompt[last : last + 1]
        if not prompt or not self._says_something(answer):
            raise UnusableError("no answer")
        return prompt, answer

    def _says_something(self, answer: list[Message]) -> bool:
        if not answer or answer[-1]["role"] != "assistant":
            return False
        return bool(self.chat.without_end_marker(answer[-1]["content"]).strip() or answer[-1].get("tool_calls"))


def open_prompt(conversation: Conversation) -> list[Message]:
    """The prompt up to the last turn that awaits an answer."""
    prompt = list(conversation.prompt)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    return prompt
