"""What each kind of training takes from a conversation."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tercet.utils.batch import Row, Sample
from tercet.utils.data.chat import CUT, ChatEncoder, Trains
from tercet.utils.data.columns import Use
from tercet.utils.data.conversation import Conversation, ExcludedError, TooLongError, UnusableError
from tercet.utils.data.layouts import as_dialogue
from tercet.utils.data.tasks import TaskColumns
from tercet.utils.tokens.contract import Contract
from tercet.utils.tokens.templates import Message, turn
from tercet.utils.tokens.tokenizer import added_around

Kind = Literal["answers", "pairs", "prompts", "seq2seq", "denoise"]

UNLIMITED = 1 << 30
USUAL_LENGTH = 2048  # of a block of text, and the least that a default limit allows if the model does

CONTINUED = "text continued in further sequences"
SOURCE_CUT = "source cut at its end to fit the length limit"
STARTED_ANSWER = "the started answer at the end of the prompt removed"
UNANSWERED = "the turns after the last answer removed"
OWN_SYSTEM = "its own system prompt, not --system_prompt"
UNFINISHED = "no end token trained, as a length limit had cut the answer"
WEIGHTED = "a turn's weight other than 0 taken as 1"


@dataclass(frozen=True)
class Encoding:
    kind: Kind
    limit: int
    train_on_prompts: bool = False
    follows_data: bool = False  # `limit` is only the most: each source gets a limit that suits its rows
    tools: tuple[dict[str, Any], ...] = ()  # that every prompt offers, in place of its row's
    task_columns: TaskColumns = field(default_factory=TaskColumns)
    keeps_empty_prompts: bool = False  # an environment gives such a row its task

    @classmethod
    def whole_texts(cls) -> "Encoding":
        """Lines left uncut, to be joined into blocks."""
        return cls("answers", UNLIMITED)

    @property
    def use(self) -> Use:
        uses: dict[str, Use] = {"pairs": "pairs", "prompts": "prompts", "denoise": "prompts"}
        return uses.get(self.kind, "answers")

    @property
    def block_size(self) -> int:
        """For text that goes on in the next sequence, where a higher limit would keep nothing more."""
        return min(self.limit, USUAL_LENGTH) if self.follows_data else self.limit


@dataclass(frozen=True)
class EncodedRow:
    """What one conversation gives."""

    rows: list[Row]
    notes: list[str]  # on what had to change
    seen: list[Message] = field(default_factory=list)  # of a prompt that was cut, what is left
    answer_tokens: int = 0  # in a prompt's reference answer


class RowEncoder:
    def __init__(self, contract: Contract, encoding: Encoding) -> None:
        self.contract, self.encoding = contract, encoding
        of_step_1: Trains = "everything" if encoding.train_on_prompts else "turns"
        self.chat = ChatEncoder(contract, encoding.limit, of_step_1 if encoding.kind == "answers" else "answers")
        self._opening, self._closing = added_around(contract.tokenizer)

    def __call__(self, conversation: Conversation) -> EncodedRow:
        if self.contract.objective == "chat":
            conversation = as_dialogue(conversation)
        if not conversation.topic and not (self.encoding.keeps_empty_prompts and conversation.has_empty_prompt):
            raise UnusableError("no prompt")
        encoders = {
            "answers": self._answer,
            "pairs": self._pairs,
            "prompts": self._prompt,
            "seq2seq": self._source_and_target,
            "denoise": self._clean_text,
        }
        found = encoders[self.encoding.kind](conversation)
        found.notes.extend([OWN_SYSTEM] * bool(conversation.system_prompt and conversation.has_system))
        return found

    def _answer(self, conversation: Conversation) -> EncodedRow:
        if conversation.plain and self.contract.objective == "text":
            return self._text(conversation.prompt[-1]["content"])
        asked, answer, notes = self._best_answer(conversation)
        encoded = self.chat.encode(asked, [answer])
        if conversation.unfinished:
            encoded.sides[0][-1].mask[-1] = False
            notes.append(UNFINISHED)
        if not (samples := tuple(sample for sample in encoded.sides[0] if sample.mask.any())):
            raise ExcludedError("every answer marked as not to be trained on")
        if any(message.get("weight", 1) not in (0, 1) for message in asked.prompt + answer):
            notes.append(WEIGHTED)
        return EncodedRow([samples], notes + encoded.notes)

    def _pairs(self, conversation: Conversation) -> EncodedRow:
        ranked = zip(conversation.answers, conversation.ranks, strict=False)
        ranked_answers = [(answer, rank) for answer, rank in ranked if self._says_something(answer)]
        if len(ranked_answers) < 2:
            raise UnusableError("no chosen and rejected answer")
        answers, ranks = zip(*ranked_answers, strict=True)
        encoded = self.chat.encode(conversation, answers)
        pairs: list[Row] = [
            (better, worse)
            for (better, high), (worse, low) in itertools.combinations(zip(encoded.samples, ranks, strict=True), 2)
            if high < low and not np.array_equal(better.ids, worse.ids)
        ]
        if not pairs:
            raise ExcludedError("tied answers") if len(set(ranks)) == 1 else UnusableError("identical answers")
        return EncodedRow(pairs, encoded.notes)

    def _prompt(self, conversation: Conversation) -> EncodedRow:
        prompt = conversation.open_prompt
        encoded = self.chat.encode(
            replace(conversation, prompt=prompt, tools=list(self.encoding.tools) or conversation.tools)
        )
        (sample,), seen = encoded.samples, encoded.prompt if CUT in encoded.notes else []
        if seen and self.contract.objective != "chat":
            seen = [turn("user", self.contract.decode(sample.ids.tolist()))]
        reference = next(filter(None, conversation.answers), [turn("assistant", "")])[-1]
        tokens = self.chat.control.encode_text(reference.get("reasoning_content", "") + reference["content"])
        notes = encoded.notes + [STARTED_ANSWER] * (len(prompt) < len(conversation.prompt))
        return EncodedRow([(sample,)], notes, seen, len(tokens))

    def _text(self, text: str) -> EncodedRow:
        """A sequence cannot predict its first token, so each continuation repeats the last token before it."""
        ids = [*self._opening, *self.chat.control.encode_text(self.chat.without_end_marker(text)), self.contract.end_id]
        stride = self.encoding.block_size - 1
        rows: list[Row] = [
            (Sample.of(ids[start : start + 1], ids[start + 1 : start + 1 + stride]),)
            for start in range(0, len(ids) - 1, stride)
        ]
        if not rows:
            raise UnusableError("no text")
        return EncodedRow(rows, [CONTINUED] * (len(rows) > 1))

    def _source_and_target(self, conversation: Conversation) -> EncodedRow:
        """For encoder-decoder models, a sample's unmasked part is the source and its masked part the target."""
        asked, answer, notes = self._best_answer(conversation)
        source = self.chat.control.encode_text("\n\n".join(message["content"] for message in asked.messages))
        target = self.chat.control.encode_text(self.chat.without_end_marker(answer[-1]["content"]))
        if len(target) > self._room:
            raise TooLongError(self.encoding.block_size + len(target) - self._room)
        sample = Sample.of(self._framed(source[: self._room]), self._framed(target, target=True))
        return EncodedRow([(sample,)], notes + [SOURCE_CUT] * (len(source) > self._room))

    def _clean_text(self, conversation: Conversation) -> EncodedRow:
        """Source and target are alike here. Spans of the source are masked each time the row is used."""
        messages = conversation.prompt + next(iter(conversation.answers), [])
        ids = self.chat.control.encode_text("\n\n".join(message["content"] for message in messages))
        pieces = [ids[start : start + self._room] for start in range(0, len(ids), self._room)]
        rows: list[Row] = [(Sample.of(self._framed(piece), self._framed(piece, target=True)),) for piece in pieces]
        return EncodedRow(rows, [CONTINUED] * (len(rows) > 1))

    @property
    def _room(self) -> int:
        return max(self.encoding.block_size - len(self._opening) - len(self._closing), 1)

    def _framed(self, ids: list[int], target: bool = False) -> list[int]:
        """With the tokenizer's own special tokens around it. A target has the end token where they have EOS."""
        eos, closing = self.contract.tokenizer.eos_token_id, self._closing
        if target:
            closing = [self.contract.end_id if id_ == eos else id_ for id_ in closing] or [self.contract.end_id]
        return [*self._opening, *ids, *closing]

    def _best_answer(self, conversation: Conversation) -> tuple[Conversation, list[Message], list[str]]:
        if conversation.undesirable:
            raise ExcludedError("an answer labelled as wrong")
        prompt, answer, notes = conversation.prompt, next(iter(conversation.answers), []), []
        if not conversation.answers and conversation.listed and prompt[-1]["role"] != "assistant":
            last = max((index for index, message in enumerate(prompt) if message["role"] == "assistant"), default=0)
            prompt, answer, notes = prompt[:last], prompt[last : last + 1], [UNANSWERED]
        if not prompt or not self._says_something(answer):
            raise UnusableError("no answer")
        return replace(conversation, prompt=prompt) if notes else conversation, answer, notes

    def _says_something(self, answer: list[Message]) -> bool:
        if not answer or answer[-1]["role"] != "assistant":
            return False
        return bool(self.chat.without_end_marker(answer[-1]["content"]).strip() or answer[-1].get("tool_calls"))
