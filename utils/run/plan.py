"""A run, settled and checked before any weights load."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from tercet.utils import distributed
from tercet.utils.batch import Ints
from tercet.utils.data.encoding import UNLIMITED, USUAL_LENGTH, Encoding, Kind
from tercet.utils.data.rows import Rows
from tercet.utils.data.splits import Splits, load_splits
from tercet.utils.engine.role import Role
from tercet.utils.models.export import model_card
from tercet.utils.models.origin import origin
from tercet.utils.models.spec import ModelSpec
from tercet.utils.options.flags import OneModelFlags, TrainFlags
from tercet.utils.options.launch import planned_ranks
from tercet.utils.options.stored import began_in_format_1
from tercet.utils.tokens.contract import Contract

F = TypeVar("F", bound=TrainFlags, covariant=True)
M = TypeVar("M", bound=OneModelFlags)


@dataclass(frozen=True)
class Sizes:
    """The global batch, which decides the result however it is split."""

    step: int  # rows that a step takes from the data
    update: int  # rows in an update; in step 3, answers


@dataclass(frozen=True)
class Generation:
    """How the model in the role "actor" answers a step's rows, on each rank."""

    prompts: int  # that it answers at once
    batches: int  # of those in a step
    copies: int  # answers to each prompt
    answer_tokens: int  # at most
    held_out_answers: int  # in an evaluation
    longest_held_out: int  # prompt
    epochs: int  # passes over the answers
    keeps_cache: bool  # while training, if it can
    may_gather: bool  # a sharded actor, if it fits
    team_size: int | None  # ranks that are asked to hold one copy of it
    averages_on_device: bool  # whether the device holds a moving average of the actor

    @property
    def slots(self) -> int:
        return self.prompts * self.copies


@dataclass(frozen=True)
class Plan(Generic[F]):
    flags: F
    contract: Contract
    splits: Splits
    train: Rows
    held_out: Rows
    roles: dict[str, Role]
    sizes: Sizes
    micro_batch_rows: int
    generation: Generation | None = None
    also_decisive: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()  # lines for the log, about what was chosen by default
    concerns: Sequence[str] = ()
    visitors: tuple[str, ...] = ()  # the roles that are loaded only while an evaluation needs them
    available_memory: int = field(default_factory=distributed.available_memory)  # before any of its weights load

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self.sizes.step)

    @property
    def steps(self) -> int:
        limits = (self.flags.max_steps, self.steps_per_epoch * (self.flags.num_train_epochs or 0))
        return min(filter(None, limits), default=self.steps_per_epoch)

    @property
    def precision(self) -> str:
        return str(next(iter(self.roles.values())).dtype).removeprefix("torch.")

    def batches(self, done: int = 0) -> Iterator[tuple[int, Ints]]:
        """Each remaining step's number and rows. The order depends only on the seed and the epoch."""
        return islice(enumerate(shuffled(len(self.train), self.sizes.step, self.flags.seed), 1), done, self.steps)

    def learning_rate_factor(self, step: int, idle: int = 0) -> float:
        """For a model that sits out the first `idle` steps, the schedule covers the others."""
        kind, asked, step, steps = (
            self.flags.lr_scheduler_type,
            self.flags.num_warmup_steps,
            step - idle,
            self.steps - idle,
        )
        warmup = 0 if kind == "constant" else math.ceil(0.03 * steps) if asked is None else asked
        if step <= warmup:
            return step / warmup
        passed = (step - warmup - 1) / (steps - warmup)
        if kind.startswith("cosine"):  # with one cycle, as in transformers, the two cosines are the same
            return (1 + math.cos(math.pi * passed)) / 2
        return 1 - passed if kind in ("linear", "polynomial") else 1.0

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the result, but for the batch sizes. Only a run with the same identity may be resumed."""
        contract = self.contract.to_json()
        return {
            "stage": self.flags.stage,
            **{f"--{name}": value for name, value in self.flags.decisive().items() if name != "objective"},
            "--dtype": self.precision,
            "--objective": contract["objective"],
            "end token (--add_eot_token, --eot_token)": contract["end_token"],
            "data (the files, or a flag that selects, cuts or encodes rows)": self.splits.fingerprint[:16],
            **{f"starting weights of the {name}": role.spec.fingerprint for name, role in self.roles.items()},
            **self.also_decisive,
        }

    def card(self, role: str | None = None, /, **extra: Any) -> dict[str, Any]:
        """Of the first role's model, unless another is named."""
        start = origin(self.flags.stage, asdict(self.flags), self.roles[role or next(iter(self.roles))].spec)
        return model_card(self.contract, start, self.splits.fingerprint) | extra


def encoding_for(kind: Kind, spec: ModelSpec, flags: OneModelFlags, train_on_prompts: bool = False) -> Encoding:
    """With --max_seq_len, or else a limit that follows the data within the model's positions."""
    if flags.max_seq_len is not None:
        spec.require_positions(flags.max_seq_len, "--max_seq_len")
        return Encoding(kind, flags.max_seq_len, train_on_prompts)
    if began_in_format_1(flags):
        return Encoding(kind, min(spec.positions or USUAL_LENGTH, USUAL_LENGTH), train_on_prompts)
    return Encoding(kind, spec.positions or UNLIMITED, train_on_prompts, follows_data=True)


def plan_one_model(flags: M, role: Role, encoding: Encoding, whole: Sequence[str] = ()) -> Plan[M]:
    """The plan of a stage that trains one model on its rows as they are."""
    assert role.contract is not None
    splits = load_splits(flags, role.contract, encoding, whole)
    rows = flags.per_device_train_batch_size * flags.gradient_accumulation_steps * planned_ranks(flags)
    sizes, roles = Sizes(rows, rows), {"model": role}
    return Plan(
        flags, role.contract, splits, splits.train, splits.held_out, roles, sizes, flags.per_device_train_batch_size
    )


def shuffled(rows: int, size: int, seed: int | Sequence[int]) -> Iterator[Ints]:
    """Batches of row numbers, epoch after epoch without end. An epoch's last batch may be smaller."""
    generator = np.random.default_rng(seed)
    while True:
        order = generator.permutation(rows)
        yield from (order[start : start + size] for start in range(0, rows, size))
