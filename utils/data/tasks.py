"""The hashes by which two rows count as the same question, or as the same task."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercet.utils.data.cells import is_blank, tidy_name
from tercet.utils.data.columns import GENERATED, NAMES, Layout
from tercet.utils.data.conversation import Conversation
from tercet.utils.data.survey import BARE_ANSWER
from tercet.utils.tokens.templates import Message

_IDENTIFIER = re.compile(r"(.*_)?([qug]?id|uuid|idx|index)|(row|line)(_?(no|num|number))?|__index_.*|unnamed.*|")
_CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])")
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
_ON_THE_LINE = re.compile("[^\u00b2\u00b3\u00b9\u2070-\u209f]+")  # NFKC would turn two squared into twenty-two
# Columns in these roles are the prompt itself, or answers that are compared with each other.
_NEVER_A_TASK = ("prompt", "messages", "system", "chosen", "rejected")


@dataclass(frozen=True)
class Reads:
    """The columns that users' code reads."""

    named: tuple[str, ...] = ()
    any_other: bool = False  # it hands its **kwargs on, so it may read any column


@dataclass(frozen=True)
class TaskColumns:
    """Which columns tell apart the rows that share a prompt."""

    by_reset: Reads = Reads()
    by_rewards: Reads = Reads()
    reads_reference: bool = False  # a reward takes the row's right answer, in whichever column that is
    roles: tuple[tuple[str, str], ...] = ()  # the source's columns that have a role, each with that role

    def for_layouts(self, layouts: Sequence[Layout]) -> "TaskColumns":
        roles = {(name, role) for layout in layouts for role, names in layout.roles.items() for name in names}
        return replace(self, roles=tuple(sorted(roles)))

    def hashes(self, columns: Mapping[str, Any], conversation: Conversation) -> tuple[int, int]:
        """Hash the values that `reset` reads, and those together with what the rewards read. No values give 0."""
        has_text = any(message["content"].strip() for message in conversation.prompt)
        for_reset, for_rewards = {}, {}
        for name, value in columns.items():
            roles = self._roles_of(name)
            if is_blank(value) or roles & {*_NEVER_A_TASK, "candidates"}:
                continue
            if name in self.by_reset.named or (self.by_reset.any_other and not has_text):
                for_reset[name] = value
            elif _may_set_a_task(name, value, roles):
                if self.by_reset.any_other:
                    for_reset[name] = _without_identifiers(value)
                elif self._is_read_by_rewards(name, roles):
                    for_rewards[name] = _without_identifiers(value)
        return _hash_of(for_reset), _hash_of(for_reset | for_rewards)

    def _roles_of(self, name: str) -> set[str]:
        """The roles that a column has in this source, and those that its name gives away."""
        tidy = tidy_name(name)
        roles = {role for column, role in self.roles if column == tidy}
        return roles | {role for role in (*_NEVER_A_TASK[1:], "answer") if tidy in NAMES[role]}

    def _is_read_by_rewards(self, name: str, roles: set[str]) -> bool:
        is_reference = "answer" in roles or name in ("reward_model", "ground_truth")
        return name in self.by_rewards.named or self.by_rewards.any_other or (self.reads_reference and is_reference)


def _may_set_a_task(name: str, value: Any, roles: set[str]) -> bool:
    """Ids, written-out answers and their ratings differ between the rows of one question, so they set no task."""
    if _is_identifier(name) or name.startswith(GENERATED) or roles - {"answer"}:
        return False
    return "answer" not in roles or len(str(value)) <= BARE_ANSWER


def _is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(tidy_name(_CAMEL_CASE_JOINT.sub("_", name))))


def _without_identifiers(value: Any) -> Any:
    """verl's files, for one, number their rows inside `extra_info`."""
    if not isinstance(value, dict):
        return value
    return {name: _without_identifiers(item) for name, item in value.items() if not _is_identifier(name)}


def prompt_hashes(conversation: Conversation) -> dict[str, int]:
    """Hash a prompt's wording, its system prompt, and its question, which is the rest in any case. Nothing gives 0."""
    turns = [_normalised(message) for message in conversation.open_prompt]
    question = [(role, text.casefold(), calls) for role, text, calls in turns if role != "system"]
    system = [text for role, text, _ in turns if role == "system"]
    return {"wording": _hash_of(turns), "system": _hash_of(system), "question": _hash_of(question)}


def _normalised(message: Message) -> tuple[str, str, list[Any]]:
    """A message's role, text and calls, without differences in whitespace or in how Unicode spells a character."""
    text = message["content"]
    if not text.isascii():
        text = _ON_THE_LINE.sub(lambda run: unicodedata.normalize("NFKC", run[0]), _INVISIBLE.sub("", text))
    return message["role"], " ".join(text.split()), [call["function"] for call in message.get("tool_calls", ())]


def _hash_of(values: Mapping[str, Any] | Sequence[Any]) -> int:
    return short_hash(json.dumps(values, sort_keys=True).encode()) if values else 0


def short_hash(data: bytes) -> int:
    """63 bits."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1
