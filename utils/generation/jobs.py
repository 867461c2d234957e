"""A request while it is being answered, and where its keys and values lie."""

from dataclasses import dataclass, field

import numpy as np

from tercet.utils.batch import Ints
from tercet.utils.generation.draw import Answer, Request, Rule

NO_SEAT = -1


@dataclass(eq=False)
class Stretch:
    """Neighbouring places in the cache, each for one token."""

    start: int = 0
    size: int = 0
    filled: int = 0


@dataclass(eq=False)
class Job:
    request: Request
    ids: list[int]  # the prompt and all that has followed. The last one is not in the cache yet.
    end: int  # how many of them there may be before it pauses
    horizon: int  # the length that it counts as, where rotary frequencies depend on that
    split: int = 0  # tokens that lie in `shared`, which all answers to a prompt have in common
    shared: Stretch = field(default_factory=Stretch)
    own: Stretch = field(default_factory=Stretch)
    seat: int = NO_SEAT  # its row in a decoding step
    drawn: int = 0  # tokens in all its turns
    log_probs: list[float] = field(default_factory=list)  # of the latest turn
    stopped: bool = False

    @property
    def answer(self) -> Answer:
        """The latest turn."""
        ids = np.array(self.ids[len(self.ids) - len(self.log_probs) :], dtype=np.int64)
        return Answer(ids, np.array(self.log_probs, dtype=np.float32), self.stopped)

    @property
    def cached(self) -> int:
        return self.shared.filled + self.own.filled

    @property
    def places(self) -> Ints:
        """Of all its tokens but the last."""
        own = self.own.start + np.arange(len(self.ids) - 1 - self.split)
        return np.concatenate([self.shared.start + np.arange(self.split), own])

    def reach(self, steps: int) -> int:
        """The size that its own stretch needs for that many more steps."""
        return min(len(self.ids) + steps, self.end) - self.split

    def count_as_read(self) -> None:
        self.shared.filled, self.own.filled = self.split, len(self.ids) - 1 - self.split

    def forget(self) -> None:
        """Give up its place. Its tokens are read again if it goes on."""
        self.own, self.seat = Stretch(), NO_SEAT

    def extend(self, ids: list[int], log_probs: list[float], rule: Rule) -> bool:
        """Take drawn tokens up to the end of its turn, and say whether that has come."""
        ids = ids[: self.end - len(self.ids)]
        ending = rule.ending(self.ids[len(self.ids) - min(len(self.log_probs), rule.look_back) :], ids)
        count = ending or len(ids)
        self.ids += ids[:count]
        self.log_probs += log_probs[:count]
        self.drawn, self.stopped = self.drawn + count, ending is not None
        self.count_as_read()
        return self.stopped or len(self.ids) == self.end
