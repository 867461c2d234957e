"""A row's cells, by role, as a conversation."""

import os
import re
from dataclasses import replace
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from tercet.utils.data.cells import as_list, as_number, as_text, decoded, tidy, tidy_name
from tercet.utils.data.columns import NAMES, PLACEHOLDER, Layout
from tercet.utils.data.conversation import Conversation, ExcludedError, FieldError, UnusableError
from tercet.utils.data.messages import NOT_TEXT, as_content, as_messages, as_tools, as_transcript, holds_messages
from tercet.utils.data.pairs import alternatives
from tercet.utils.data.rankings import first_index, ranked
from tercet.utils.options.flags import TEMPLATE_INPUTS
from tercet.utils.tokens.templates import Message, turn


class Cell(NamedTuple):
    value: Any
    name: str  # of its column

    @property
    def text(self) -> str:
        return as_text(self.value, self.name)


def read_row(fields: dict[str, Any], layout: Layout) -> Conversation:
    """`fields` are the row's filled cells, under tidy names."""
    return _Row(fields, layout).conversation()


def as_dialogue(conversation: Conversation) -> Conversation:
    """For chat training, a plain text that is a transcript counts as its turns."""
    turns = as_transcript(conversation.prompt[-1]["content"]) if conversation.plain else None
    if not turns:
        return conversation
    prompt, answers = _ending_in_answer(conversation.prompt[:-1] + turns)
    return replace(conversation, prompt=prompt, answers=answers, plain=False)


class _Row:
    def __init__(self, fields: dict[str, Any], layout: Layout) -> None:
        self.fields, self.layout = fields, layout
        filled = {role: [Cell(fields[it], it) for it in own if it in fields] for role, own in layout.roles.items()}
        self.all = {role: cells for role, cells in filled.items() if cells}
        self.cells = {role: cells[0] for role, cells in self.all.items()}

    def conversation(self) -> Conversation:
        cells = self.cells
        if "media" in cells:
            raise UnusableError(f"{NOT_TEXT} (--ignore_columns {cells['media'].name} leaves it out)")
        if self._number("skip") == 1 or self._number("weight") == 0:
            raise ExcludedError("marked as not to be trained on")
        if "rejected" in cells and self.layout.rejects_beside_answer:
            conversation = self._answer_and_rejected()
        elif "chosen" in cells or "rejected" in cells:
            conversation = self._pair()
        elif "answers" in cells or "candidates" in cells:
            conversation = self._ranked()
        elif "text" in cells:
            conversation = Conversation([turn("user", cells["text"].text)], plain=True)
        else:
            conversation = self._one_answer()
        if conversation.prompt:
            self._add_to_prompt(conversation)
        return conversation

    def _pair(self) -> Conversation:
        """Chosen and rejected: answers to a prompt column, or whole conversations that start alike."""
        cells = [self.cells.get(role, Cell(None, role)) for role in ("chosen", "rejected")]
        better, worse = alternatives(cells[0].value, cells[1].value, cells[1].name)
        answers = _as_answers(better, cells[0].name) + _as_answers(worse, cells[1].name)
        conversation = self._with_answers(answers, holds_messages(better[0]))
        has_prompt = not self.layout.roles.keys().isdisjoint(("prompt", "messages", "prompt_format"))
        if not has_prompt and not conversation.prompt and all(isinstance(cell.value, str) for cell in cells):
            shared = os.path.commonprefix([cell.value for cell in cells])
            size = len(shared) - re.match(r"\S*\s*", shared[::-1]).end()  # type: ignore[union-attr]
            answers = [[turn("assistant", cell.value[size:])] for cell in cells]
            conversation = Conversation([turn("user", shared[:size])], answers)
        conversation.ranks = [0.0] * len(better) + [1.0] * len(worse)
        return conversation

    def _answer_and_rejected(self) -> Conversation:
        """The row's own answer is the chosen one. A rejected one may repeat the conversation that leads to it."""
        conversation, cell = self._one_answer(), self.cells["rejected"]
        chosen = next(iter(conversation.answers), [])
        worse = _as_answers(alternatives(None, cell.value, cell.name)[1], cell.name)
        conversation.answers, conversation.ranks = [chosen, *worse], [0.0] + [1.0] * len(worse)
        if chosen and any(map(_opens_conversation, worse)):
            prompt = conversation.prompt
            wholes = [prompt + chosen, *(_as_whole(answer, prompt) for answer in worse)]
            shared = self._with_answers(wholes, conversation.listed)
            conversation.prompt, conversation.answers = shared.prompt, shared.answers
        return conversation

    def _ranked(self) -> Conversation:
        name = (self.cells.get("answers") or self.cells["candidates"]).name
        values, ranks, all_wrong = ranked(self.fields, self.layout)
        conversation = self._with_answers(_as_answers(values, name), holds_messages(values[0]))
        return replace(conversation, ranks=ranks, undesirable=all_wrong)

    def _with_answers(self, answers: list[list[Message]], listed: bool) -> Conversation:
        if not any(map(_opens_conversation, answers)):
            return replace(self._prompt(), answers=answers)
        rounds = zip(*((answer or answers[0])[:-1] for answer in answers), strict=False)
        shared = len(list(takewhile(lambda turns: all(it == turns[0] for it in turns), rounds)))
        return Conversation(answers[0][:shared], [answer[shared:] for answer in answers], listed=listed)

    def _one_answer(self) -> Conversation:
        conversation = self._prompt()
        if "messages" in self.cells:
            conversation.listed = True
            conversation.prompt, conversation.answers = _ending_in_answer(conversation.prompt)
        if not conversation.answers and "answer" in self.cells:
            conversation.answers = [self._answer(self.cells["answer"])]
        conversation.unfinished = self._number("stopped") == 0
        conversation.undesirable = "label" in self.cells and self._number("label") != 1
        return conversation

    def _answer(self, cell: Cell) -> list[Message]:
        value = cell.value
        if holds_messages(value):
            return as_messages(value, cell.name)
        if isinstance(value, dict) and cell.name in NAMES["answers"]:  # SQuAD's spans
            value = value.get("text", value)
        if isinstance(value, list):  # reference summaries
            value = value[0] if value else ""
        answer = turn("assistant", self._chosen_option(value) or as_text(value, cell.name))
        if "reasoning" in self.cells:
            answer["reasoning_content"] = self.cells["reasoning"].text
        return [answer]

    def _prompt(self) -> Conversation:
        if self.layout.prompt_format is not None:
            text = PLACEHOLDER.sub(self._filled_in, self.layout.prompt_format)
            return Conversation([turn("user", text)] if "prompt_format" in self.cells else [])
        if (cell := self.cells.get("prompt") or self.cells.get("messages")) is None:
            alpaca = self.layout.roles.get("prompt") == ["instruction"] and "input" in self.cells
            return Conversation([turn("user", "")] * alpaca)
        value = cell.value
        request = tidy(value) if isinstance(value, dict) else {}
        messages = request.get("messages") or request.get("input")
        if "messages" in request or holds_messages(messages):  # the body of a request to one of OpenAI's APIs
            value = messages
            for role, key in (("tools", "tools"), ("system", "instructions")):
                if key in request:
                    self.cells[role] = Cell(request[key], key)
        elif isinstance(value, list) and value and all(isinstance(it, list) and holds_messages(it) for it in value):
            value = _joined_rounds(value, cell.name)
        elif isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
            value = " ".join(sentence.strip() for sentence in value)
        elif "prompt" not in self.cells and as_transcript(value) is None:
            return Conversation(as_messages(value, cell.name), listed=True)
        prompt = [turn("user", value)] if cell.name == "instruction" and isinstance(value, str) else None
        prompt = prompt or _turns(Cell(value, cell.name), "user")
        if prompt and prompt[-1] == turn("assistant", ""):  # a transcript that ends with "Assistant:"
            prompt.pop()
        return Conversation(prompt, listed=holds_messages(value))

    def _filled_in(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        name = tidy_name(match[1])
        if self.layout.roles.get("choices") == [name]:
            return self._listed_options()
        return _paragraphs(Cell(self.fields.get(name), name))

    def _add_to_prompt(self, conversation: Conversation) -> None:
        cells, prompt = self.cells, conversation.prompt
        contexts, inputs = ([_paragraphs(cell) for cell in self.all.get(role, ())] for role in ("context", "input"))
        options = [self._listed_options()] if self.layout.lists_choices and "choices" in cells else []
        asked = next((message for message in reversed(prompt) if message["role"] == "user"), None)
        if asked and (contexts or inputs or options):
            alpaca = self.layout.roles.get("prompt") == ["instruction"]
            parts = [asked["content"], *inputs, *contexts] if alpaca else [*contexts, asked["content"], *inputs]
            asked["content"] = "\n\n".join(filter(None, parts + options))
        opening = int(prompt[0]["role"] == "system")
        if "history" in cells:
            prompt[opening:opening] = _history(cells["history"])
        if "system" in cells and (rules := as_content(*cells["system"])):
            if not opening:
                prompt.insert(0, turn("system", rules))
            elif rules.strip() not in prompt[0]["content"]:
                prompt[0]["content"] = f"{rules}\n\n{prompt[0]['content']}"
        if "tools" in cells:
            conversation.tools = as_tools(*cells["tools"])
        if cell := cells.get("chat_template_kwargs"):
            settings = decoded(*cell)
            if not isinstance(settings, dict) or settings.keys() & set(TEMPLATE_INPUTS):
                raise FieldError(cell.name, f"expected an object that sets none of {', '.join(TEMPLATE_INPUTS)}.")
            conversation.template_kwargs = settings

    def _options(self) -> dict[str, str]:
        """A question's choices, by their letters."""
        names = self.layout.roles["choices"]
        if len(names) > 1:
            return {name[-1].upper(): as_text(self.fields[name], name) for name in names if name in self.fields}
        value, name = self.cells["choices"]
        value = decoded(value, name) if isinstance(value, str) and value.lstrip()[0] in "[{" else value
        if isinstance(value, dict):
            keyed = zip(value.get("label") or ascii_uppercase, value["text"], strict=False) if "text" in value else None
            return {str(key): as_text(text, name) for key, text in keyed or value.items()}
        if not isinstance(value, list):
            return {}
        if len(value) > len(ascii_uppercase):
            raise FieldError(name, f"{len(value)} choices are more than there are letters.")
        return {letter: as_text(text, name) for letter, text in zip(ascii_uppercase, value, strict=False)}

    def _listed_options(self) -> str:
        if "choices" not in self.cells:
            return ""
        return "\n".join(_lettered(*option) for option in self._options().items()) or self.cells["choices"].text

    def _chosen_option(self, answer: Any) -> str | None:
        """The choice that a number or a letter stands for."""
        if "choices" not in self.cells or not (options := self._options()):
            return None
        key, letters, layout = str(answer).strip(), list(options), self.layout
        lettered = layout.lists_choices or layout.prompt_format is not None  # else the prompt lists them in its own way
        if key in options:
            return _lettered(key, options[key]) if lettered else key
        most = max(layout.columns[self.cells["choices"].name].longest_list, len(letters))
        start = first_index(layout.columns[self.cells["answer"].name], most, layout.index_base)
        if start is not None and (index := int(float(key)) - start) < len(letters):
            return _lettered(letters[index], options[letters[index]]) if lettered else options[letters[index]]
        if key.isdigit() and not any(key in text for text in options.values()):
            raise FieldError(self.cells["answer"].name, f"{key} is no choice, and not every row has a choice's number.")
        return None

    def _number(self, role: str) -> float | None:
        if role not in self.cells:
            return None
        if (number := as_number(self.cells[role].value)) is None:
            raise FieldError(self.cells[role].name, f"expected true or false, found {self.cells[role].value!r}.")
        return number


def _turns(cell: Cell, role: str) -> list[Message]:
    if holds_messages(cell.value):
        return as_messages(*cell)
    return as_transcript(cell.value) or ([] if cell.value is None else [turn(role, cell.text)])


def _as_answers(values: list[Any], name: str) -> list[list[Message]]:
    return [_turns(Cell(value, name), "assistant") for value in values]


def _opens_conversation(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] in ("system", "user")


def _as_whole(answer: list[Message], prompt: list[Message]) -> list[Message]:
    """An answer with the conversation that leads to it. One that has its own may still lack the system prompt."""
    if not _opens_conversation(answer):
        return prompt + answer
    lacks_system = answer[0]["role"] == "user" and bool(prompt) and prompt[0]["role"] == "system"
    return prompt[:1] + answer if lacks_system else answer


def _joined_rounds(rounds: list[list[Any]], name: str) -> list[Any]:
    """Function-calling benchmarks give a list of messages for each round, usually without the model's answers."""
    for messages in rounds[:-1]:
        if [message["role"] for message in as_messages(messages, name)][-1:] != ["assistant"]:
            raise UnusableError("several rounds of questions, without the answers between them")
    return [message for messages in rounds for message in messages]


def _paragraphs(cell: Cell) -> str:
    if isinstance(cell.value, list) and all(isinstance(item, str) for item in cell.value):
        return "\n\n".join(cell.value)
    if isinstance(cell.value, list | dict):
        raise FieldError(cell.name, f"expected text for the prompt. To leave it out: --ignore_columns {cell.name}.")
    return cell.text


def _lettered(letter: str, text: str) -> str:
    return text if re.match(rf"\(?{re.escape(letter)}[.):] ?", text) else f"{letter}. {text}"


def _history(cell: Cell) -> list[Message]:
    problem = f"expected messages, or [question, answer] lists. To leave it out: --ignore_columns {cell.name}."
    if isinstance(cell.value, str) and not cell.value.lstrip().startswith("["):
        if transcript := as_transcript(cell.value):
            return transcript
        raise FieldError(cell.name, problem)
    exchanges = as_list(*cell)
    if holds_messages(exchanges):
        return as_messages(exchanges, cell.name)
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise FieldError(cell.name, problem)
    said = (zip(("user", "assistant"), exchange, strict=True) for exchange in exchanges)
    return [turn(role, as_text(text, cell.name)) for exchange in said for role, text in exchange]


def _ending_in_answer(messages: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-1], [messages[-1:]]
    return messages, []
