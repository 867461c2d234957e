"""Users' tools and environments, in TRL's conventions. Only these run: the model supplies a name and JSON."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from tercet.training.step3_rlhf_finetuning.answer_flags import AnswerFlags
from tercet.training.step3_rlhf_finetuning.time_limit import time_limit
from tercet.training.step3_rlhf_finetuning.tools.desk import Desk
from tercet.training.step3_rlhf_finetuning.user_code import Code, start
from tercet.utils.data.calls import CallForm
from tercet.utils.data.chat import ChatEncoder
from tercet.utils.data.encoding import UNLIMITED
from tercet.utils.data.parsing import UNREADABLE, TurnParser
from tercet.utils.data.records import Record
from tercet.utils.errors import UserError
from tercet.utils.tokens.contract import Contract
from tercet.utils.tokens.templates import Message, turn

BAD_CALL = "This call could not be read. It must be valid JSON, with a name and an object of arguments."
CUT = " [cut]"


class NoTaskError(UserError):
    """A row's prompt is empty, and the environment adds nothing to it."""


class Result(NamedTuple):
    message: Message
    failed: bool


class Toolbox:
    def __init__(self, flags: AnswerFlags, contract: Contract) -> None:
        if contract.objective != "chat":
            raise UserError("Tools need turns, which --objective text does not have.")
        self.flags, self._desks = flags, list[Desk]()
        self.prompt_limit = UNLIMITED  # until the models' positions are shared out
        tools = [Code(entry, flags.reward_timeout) for entry in flags.tools]
        self.factory = Code(flags.environment, flags.reward_timeout) if flags.environment else None
        self.code = [*tools, *filter(None, [self.factory])]
        environment = self._awaited("Making", self._equipped(1))[0].environment if self.factory else None
        self.reset: Callable[..., Any] | None = getattr(environment, "reset", None)  # to see which columns it reads
        if self.factory and not callable(self.reset):
            raise UserError(f"{self.factory.entry} has no reset method, which an environment needs.")
        methods = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        self._methods = [name for name in methods if name not in ("reset", "get_reward") and name[0] != "_"]
        self.rewarding = type(environment).__name__ if "get_reward" in methods else None
        functions = [*(it.target for it in tools), *(getattr(environment, name) for name in self._methods)]
        self.schemas = list(map(_schema, functions))
        names = [schema["function"]["name"] for schema in self.schemas]
        if len(set(names)) < len(names):
            raise UserError(f"Two tools have the same name: {', '.join(names)}.")
        self._functions = {name: it.target for name, it in zip(names, tools, strict=False)}
        self.contract, self.encoder = contract, ChatEncoder(contract, UNLIMITED)
        self.form = CallForm(self.encoder, self.schemas) if self.schemas else None
        self.parser = self.form.parser if self.form else TurnParser(contract)

    def desks(self, records: Sequence[Record]) -> list[Desk]:
        """One for each answer. An environment is reset with its row, and is its answer's until the next call."""
        if self.factory is None:
            return [Desk() for _ in records]

        async def reset(desk: Desk, record: Record) -> None:
            try:
                observation = await desk.run(partial(desk.environment.reset, **copy.deepcopy(record.columns)))
            except Exception as error:
                raise UserError(f"{self.flags.environment}.reset failed on {record.place}: {error!r}") from error
            if not isinstance(observation, str | None):
                raise UserError(f"{self.flags.environment}.reset returned a {type(observation).__name__}, not text.")
            desk.observation = _encodable(observation or "")
            if record.conversation.has_empty_prompt and not desk.observation.strip():
                raise NoTaskError(
                    f"{record.place} has an empty prompt, and {self.flags.environment}.reset returned no text for it. "
                    "Give the row a prompt, or return its task from reset."
                )

        async def all_reset() -> list[Desk]:
            await asyncio.gather(*map(reset, desks := await self._equipped(len(records)), records))
            return desks

        return self._awaited("Resetting", all_reset())

    async def get_reward(self, environments: list[Any]) -> list[Any]:
        """As a reward function. An environment that is still in a call which timed out gives none."""

        async def reward(desk: Desk) -> Any:
            with suppress(TimeoutError):
                await asyncio.wait_for(desk.run(int), self.flags.tool_timeout if desk.is_spoilt else None)
                desk.is_spoilt = False
            return None if desk.is_spoilt else await desk.run(desk.environment.get_reward)

        desks = {id(desk.environment): desk for desk in self._desks}
        return await asyncio.gather(*(reward(desks[id(it)]) for it in environments))

    def call(self, desk: Desk, calls: Sequence[dict[str, Any] | None]) -> Future[list[Result]]:
        """Start the calls of a turn, which run one after another."""

        async def in_order() -> list[Result]:
            return [await self._result(desk, call) for call in calls]

        return start(in_order())

    def observed(self, record: Record, observation: str) -> tuple[Record, list[int]]:
        """With what an environment has added to its prompt, and the ids of that prompt."""
        *earlier, last = record.asked.prompt
        asked = replace(record.conversation, prompt=[*earlier, last | {"content": last["content"] + observation}])
        ids = self.encoder.encode(replace(asked, tools=self.schemas)).samples[0].ids.tolist()
        if len(ids) > self.prompt_limit:
            raise UserError(
                f"{record.place} has {len(ids)} tokens with the environment's text, and a prompt has room for "
                f"{self.prompt_limit}. Raise --max_prompt_seq_len, or shorten the answers' limit."
            )
        return replace(record, conversation=asked, seen=[]), ids

    async def _result(self, desk: Desk, call: dict[str, Any] | None) -> Result:
        seconds, limit = self.flags.tool_timeout, self.flags.max_tool_result_chars
        try:
            async with asyncio.timeout(seconds) as deadline:
                text, failed = str(await desk.run(self._bound(desk, call))), False
        except Exception as error:
            reason = f"No result within {seconds:g} seconds." if deadline.expired() else str(error) or repr(error)
            text, failed = str({"error": reason}), True
        text = _encodable(text[:limit]) + CUT * (len(text) > limit)
        return Result(turn("tool", text) | {"name": call["name"] if call else UNREADABLE}, failed)

    def _bound(self, desk: Desk, call: dict[str, Any] | None) -> Callable[[], Any]:
        if call is None:
            raise ValueError(BAD_CALL)
        functions = self._functions | {name: getattr(desk.environment, name) for name in self._methods}
        if call["name"] not in functions:
            raise ValueError(f"There is no tool {call['name']}. The tools are {', '.join(functions)}.")
        return partial(functions[call["name"]], **copy.deepcopy(call["arguments"]))

    async def _equipped(self, count: int) -> list[Desk]:
        async def equipped(factory: Code) -> Desk:
            desk = Desk()
            try:
                desk.environment = await desk.run(factory.target)
            except Exception as error:
                raise UserError(f"Making the environment {factory.entry} failed: {error!r}") from error
            return desk

        assert self.factory is not None
        self._desks = [desk for desk in self._desks if not desk.is_spoilt]
        self._desks += await asyncio.gather(*(equipped(self.factory) for _ in range(count - len(self._desks))))
        return self._desks[:count]

    def _awaited(self, doing: str, work: Any) -> list[Desk]:
        with time_limit(f"{doing} the environment {self.flags.environment}", self.flags.reward_timeout):
            return start(work).result()


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # its errors share no base class
        name = getattr(function, "__name__", function)
        raise UserError(f"The tool {name} needs type hints and a Google-style docstring: {error}") from error


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
