"""What a policy did. A group of answers stays on the rank that sampled it, and only statistics leave."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tercet.utils import distributed
from tercet.utils.batch import Floats, Row, Sample
from tercet.utils.data.records import Record
from tercet.utils.tokens.templates import Message


@dataclass
class ToolUse:
    environment: Any = None  # the user's own object
    calls: int = 0
    errors: list[str] = field(default_factory=list)  # the results of those that failed


@dataclass(frozen=True)
class Trajectory:
    record: Record
    sample: Sample  # its mask marks the actions, the stop token among them, and may have gaps
    log_probs: Floats  # [actions] from the sampler
    messages: list[Message]  # what follows the prompt
    stopped: bool  # by itself, with no call left unanswered
    use: ToolUse | None = None
    in_opened_reasoning: bool = False  # whether its last turn ends inside reasoning that the prompt opened

    @property
    def text(self) -> str:
        return self.messages[-1]["content"]

    @property
    def reasoning(self) -> str:
        """The reasoning of its last turn, where that is kept apart from the text."""
        return self.messages[-1].get("reasoning_content", "")

    @property
    def ids(self) -> list[int]:
        """All that follow the prompt."""
        return self.sample.ids[len(self.sample.prompt) :].tolist()

    @property
    def texts(self) -> dict[str, str]:
        """For people to read: the prompt, the answer, and any reasoning that is kept apart from the answer."""
        texts = {"prompt": _transcript(self.record.asked.messages), "answer": _transcript(self.messages)}
        if thoughts := [message["reasoning_content"] for message in self.messages if "reasoning_content" in message]:
            texts["reasoning"] = "\n\n".join(thoughts)
        return texts


def _transcript(messages: Sequence[Message]) -> str:
    def said(message: Message) -> str:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        return "\n".join(filter(None, [message["content"], *calls]))

    return said(messages[0]) if len(messages) == 1 else "\n\n".join(f"{it['role']}: {said(it)}" for it in messages)


@dataclass(frozen=True)
class Rollout:
    """The answers to some prompts. An answer's place counts those of all ranks, with each group's side by side."""

    own: list[Trajectory]
    shares: list[list[int]]  # for each rank, the places of its answers
    group_size: int

    def __len__(self) -> int:
        return sum(map(len, self.shares))

    @property
    def places(self) -> list[int]:
        return self.shares[distributed.rank()]

    @property
    def rows(self) -> list[Row]:
        return [(trajectory.sample,) for trajectory in self.own]

    def only(self, groups: Sequence[int]) -> Self:
        """With these groups, given in their order."""
        size = self.group_size
        new = {group * size + copy: at * size + copy for at, group in enumerate(groups) for copy in range(size)}
        own = [it for it, place in zip(self.own, self.places, strict=True) if place in new]
        return type(self)(own, [[new[place] for place in share if place in new] for share in self.shares], size)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        starts = list(accumulate(map(len, parts), initial=0))
        shares = [
            [start + place for part, start in zip(parts, starts, strict=False) for place in part.shares[rank]]
            for rank in range(len(parts[0].shares))
        ]
        return cls([it for part in parts for it in part.own], shares, parts[0].group_size)

    def pooled(self, values: ArrayLike) -> NDArray[np.float64]:
        """From a number for each of this rank's answers, those of all answers, by place."""
        return self.by_place(distributed.gather(np.asarray(values, dtype=np.float64)))

    def by_place(self, each_rank: Sequence[ArrayLike]) -> NDArray[np.float64]:
        values = np.empty(len(self))
        values[np.concatenate(self.shares).astype(int)] = np.concatenate(each_rank)
        return values

    def collected(self, lines: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """From a line about each of this rank's first few answers, the lines of all ranks, by place."""
        found = distributed.gather(dict(zip(self.places, lines, strict=False)))
        return [line for _, line in sorted(item for theirs in found for item in theirs.items())]


def token_mean(arrays: list[Floats]) -> float:
    """Over the arrays of all ranks."""
    total, count = distributed.total([sum(it.sum(dtype=np.float64) for it in arrays), sum(map(len, arrays))])
    return float(total / max(count, 1))
