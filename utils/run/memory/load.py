"""All that decides a run's memory, in a form in which flags can be tried out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tercet.utils import hardware
from tercet.utils.engine.balancing import micro_batches, token_budget
from tercet.utils.engine.role import Role
from tercet.utils.models.anatomy import Anatomy
from tercet.utils.options.flags import JobFlags, ModelOptions, TrainFlags
from tercet.utils.options.launch import planned_ranks
from tercet.utils.run.memory.lengths import Lengths, MicroBatch
from tercet.utils.run.plan import Generation, Plan

MOST_IN_A_TEAM = 8  # the GPUs of one node
HEADROOM = 0.1  # of the device, for the allocator's gaps and the estimate's error


def capacity(flags: JobFlags, available: int) -> float:
    """The bytes of a device that a run may count on."""
    if flags.device_memory_gb is None:
        return available
    given = flags.device_memory_gb * hardware.GIB
    return given if flags.imagines_gpu else min(given, available)


def usable(capacity: float, on_gpu: bool) -> float:
    return max(capacity * (1 - HEADROOM) - hardware.RUNTIME_BYTES * on_gpu, 0)


@dataclass(frozen=True)
class Model:
    anatomy: Anatomy
    options: ModelOptions
    size: int  # of a weight or an activation, in bytes

    @classmethod
    def of(cls, role: Role) -> Self:
        return cls(role.anatomy, role.options, role.dtype.itemsize)

    @property
    def trained(self) -> int:
        return self.anatomy.trained(self.options)


@dataclass(frozen=True)
class Load:
    models: dict[str, Model]
    generation: Generation | None
    lengths: Lengths
    micro_batch_rows: int
    update_rows: int  # on one rank
    token_budget: int
    ranks: int
    capacity: float
    on_gpu: bool
    visitors: tuple[str, ...]

    @classmethod
    def of(cls, plan: Plan[TrainFlags]) -> Self:
        flags, ranks = plan.flags, planned_ranks(plan.flags)
        return cls(
            models={name: Model.of(it) for name, it in plan.roles.items()},
            generation=plan.generation,
            lengths=Lengths.of(plan),
            micro_batch_rows=plan.micro_batch_rows,
            update_rows=-(-plan.sizes.update // ranks),
            token_budget=token_budget(flags),
            ranks=ranks,
            capacity=capacity(flags, plan.available_memory),
            on_gpu=flags.imagines_gpu or hardware.current().is_gpu,
            visitors=plan.visitors,
        )

    @property
    def team_size(self) -> int:
        """The ranks that hold one copy of the actor for rollouts: as asked, or else as few as have room for it."""
        assert self.generation is not None
        actor, asked = self.models["actor"], self.generation.team_size
        if self.ranks == 1 or asked == 1 or actor.options.four_bit or not (asked or self._may_gather):
            return 1
        most = math.gcd(self.ranks, actor.anatomy.split.divisor, asked or MOST_IN_A_TEAM) if actor.anatomy.packs else 1
        sizes = (size for size in range(1, most + 1) if most % size == 0)
        return most if asked else next((size for size in sizes if self._has_room(size)), 1)

    @property
    def gathers_actor(self) -> bool:
        """Whether rollouts use a copy of the actor, instead of the one that trains."""
        return self.team_size > 1 or (self._may_gather and self._has_room(1))

    def copy_bytes(self, team_size: int) -> float:
        anatomy = self.models["actor"].anatomy
        spared = anatomy.split.weights * (1 - 1 / team_size) if team_size > 1 else 0
        return (anatomy.total - spared) * self.models["actor"].size

    def _has_room(self, team_size: int) -> bool:
        return self.copy_bytes(team_size) < self.capacity / 3

    @property
    def _may_gather(self) -> bool:
        return (
            self.generation is not None and self.generation.may_gather and self.models["actor"].options.zero_stage == 3
        )

    @property
    def usable(self) -> float:
        return usable(self.capacity, self.on_gpu)

    def micro_batches(self, anatomy: Anatomy) -> Iterator[MicroBatch]:
        lengths, padded = self.lengths, not anatomy.packs
        costs = lengths.samples * lengths.longest if padded else lengths.tokens
        for start in range(0, len(costs), self.update_rows):
            update = costs[start : start + self.update_rows].tolist()
            for number, batch in enumerate(micro_batches(update, self.micro_batch_rows, self.token_budget, padded)):
                yield lengths.micro_batch(start + np.array(batch), padded, anatomy.shares_prefixes, number == 0)
