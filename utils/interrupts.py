"""Requests to stop, honoured between steps by all ranks at once."""

import os
import signal
from types import FrameType
from typing import Self

import psutil

from tercet.utils import distributed

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Interrupts:
    def __init__(self) -> None:
        self._received = 0
        # The deepspeed launcher is two processes, and dies of most signals without passing them on.
        self._launchers = psutil.Process().parents()[:2] if "CROSS_RANK" in os.environ else []

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def requested(self) -> int:
        """The signal that any rank has had, or 0. All ranks must call this together."""
        orphaned = self._launchers and psutil.Process().parents()[:2] != self._launchers
        return distributed.largest(self._received or (signal.SIGTERM if orphaned else 0))

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._received = number
