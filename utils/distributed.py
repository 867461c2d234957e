"""The process group: who this rank is, and what ranks tell each other."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from tercet.utils import hardware
from tercet.utils.errors import TercetError, explained

T = TypeVar("T")


@dataclass
class Milestones:
    """Points that every rank passes equally often, by which the watchdog tells who is behind."""

    passed: int = 0
    reached_at: float = 0.0

    def reach(self) -> None:
        self.passed, self.reached_at = self.passed + 1, time.monotonic()


milestones = Milestones()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    return hardware.current().place


def start(stall_minutes: float = 60) -> None:
    """Join the launcher's process group, or form a group of one that needs no port."""
    if dist.is_initialized():
        return
    os.environ.setdefault("LOCAL_RANK", "0")
    backend = "nccl" if device().type == "cuda" else "gloo"
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        # The watchdog comes first, and names the rank. This catches a stall in which none is behind.
        dist.init_process_group(backend, timeout=timedelta(minutes=stall_minutes + 2))
        _share_cores()
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]


def _share_cores() -> None:
    """torch gives every process a thread for each core, which an offloaded optimizer then uses in all ranks at once."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    sharers = sum(other == host and bool(theirs & cores) for other, theirs in gather((host, cores)))
    torch.set_num_threads(max(min(torch.get_num_threads(), len(cores) // sharers), 1))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    milestones.reach()
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def total(values: ArrayLike) -> Any:
    """The sum over ranks of a number, or of each in a list."""
    return np.array(gather(values), dtype=np.float64).sum(0).tolist()


def largest(value: int) -> int:
    """The maximum over ranks."""
    if world_size() == 1:
        return value
    milestones.reach()
    shared = torch.tensor(value, device=device())
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


def available_memory() -> int:
    """The least that any rank's device has available now, so that all ranks size their work alike."""
    own = hardware.current().available_memory()
    return -largest(-own) if hardware.current().is_gpu else own


def barrier() -> None:
    largest(0)


def together(action: Callable[[], T]) -> list[T]:
    """Every rank's result of its own work. If that fails on any rank for a known reason, it fails on all."""
    try:
        outcome: T | TercetError = action()
    except Exception as error:
        if (known := explained(error)) is None:
            raise
        outcome = known
    outcomes = gather(outcome)
    if failure := next((it for it in (outcome, *outcomes) if isinstance(it, TercetError)), None):
        raise failure
    return [it for it in outcomes if not isinstance(it, TercetError)]


def on_first_rank(action: Callable[[], T]) -> T:
    """Its result, on every rank."""
    found: list[Any] = together(lambda: action() if rank() == 0 else None)
    return found[0]


def once_for_each(place: object, action: Callable[[], T]) -> T:
    """Of the ranks that are in the same place, only the first acts."""
    first = gather(place).index(place)
    found: list[Any] = together(lambda: action() if rank() == first else None)
    return found[first]
