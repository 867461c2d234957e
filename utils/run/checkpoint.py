"""Checkpoints, which any number of ranks can resume at any ZeRO stage.

Data order, learning rate and random state are functions of the step, and need no saving.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from tercet.utils import distributed
from tercet.utils.engine.backend import MOMENTS, stage_0_loss_scale
from tercet.utils.engine.trainer import Trainer, require_finite
from tercet.utils.log import say, warn
from tercet.utils.models.alignment import spare_values
from tercet.utils.options.stored import CHECKPOINTS, FORMAT_VERSION, read_state
from tercet.utils.run.task import Task
from tercet.utils.storage import shards
from tercet.utils.storage.ledger import Ledger
from tercet.utils.storage.shards import WEIGHT, Piece, Shards

_COUNTS = ("applied", "skipped", "skipped_in_a_row")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0
    before: dict[str, float] = field(default_factory=dict)
    log_sizes: dict[str, int] = field(default_factory=dict)
    unlogged: dict[str, Any] | None = None  # the step, until it has been evaluated and logged


def save(task: Task, position: Position, ledger: Ledger) -> Path:
    """All ranks write at once, under a temporary name. A folder called step-N is always complete."""
    final = ledger.folder / CHECKPOINTS / f"step-{position.step}"
    with ExitStack() as publishing:

        def begin() -> Path:
            ledger.remove(ledger.files(final))  # one that was found damaged
            folder = publishing.enter_context(ledger.staging(final.parent)) / final.name
            folder.mkdir()
            return folder

        def end() -> None:
            trainers = {name: _trainer_state(trainer) for name, trainer in task.trainers.items()}
            state = {"format_version": FORMAT_VERSION, "position": asdict(position), "trainers": trainers}
            shards.write_state(state | {"task": task.state(), "run": ledger.run, "files": files}, staged)
            publishing.close()

        staged = distributed.on_first_rank(begin)
        listings = distributed.together(lambda: shards.write_pieces(_pieces(task), staged, distributed.rank()))
        files = dict(chain.from_iterable(listing.items() for listing in listings))
        distributed.on_first_rank(end)
    return final


def newest_sound(candidates: Sequence[Path]) -> Path | None:
    """All ranks check a share of the files, before any weights load."""
    for candidate in reversed(candidates):
        found = shards.damage(candidate, distributed.rank(), distributed.world_size())
        if (damage := next(filter(None, distributed.gather(found)), None)) is None:
            return candidate
        older = " Falling back to an older checkpoint." if candidate != candidates[0] else ""
        warn(f"{candidate} is damaged: {damage}.{older}")
    return None


def restore(task: Task, checkpoint: Path) -> tuple[Position, dict[str, Any]]:
    """Load the tensors, and return the position and the task's state. A model that it lacks starts afresh."""
    state, stored = read_state(checkpoint), Shards(checkpoint)
    for role, trainer in task.trainers.items():
        if role in state["trainers"]:
            _restore_trainer(trainer, stored, role, state["trainers"][role])
    return Position(**state["position"]), state["task"]


def restore_weight_copies(task: Task, checkpoint: Path, roles: Sequence[str]) -> None:
    stored = Shards(checkpoint)
    for role in roles:
        if role not in stored.roles:
            task.weight_copies[role].follow()
            continue
        for name, tensor in task.weight_copies[role].tensors.items():
            spare = spare_values(task.weight_copies[role].trainer.weights[name])
            tensor.copy_(stored.read(role, name, WEIGHT, 0, tensor.numel(), spare).view_as(tensor))


def _restore_trainer(trainer: Trainer, stored: Shards, role: str, saved: dict[str, Any]) -> None:
    held = trainer.optimizer_state

    def load(*kinds: str) -> None:
        for name, weight in trainer.weights.items():
            for kind in kinds:
                held.write(weight, kind, stored.read(role, name, kind, *held.span(weight), spare_values(weight)))

    load(WEIGHT)
    trainer.conclude()
    trainer.step(0.0)  # passes the master weights on to the model, and makes the optimizer's state
    load(*MOMENTS if saved["applied"] else ())
    vars(trainer).update({name: saved[name] for name in _COUNTS})
    held.set_step_count(trainer.applied)
    # A checkpoint without this key comes from a release that, at stage 0, divided by a loss scale it had not applied.
    unapplied_scale = 1.0 if "scales_loss" in saved else stage_0_loss_scale(saved["loss_scaler"])
    if unapplied_scale != 1:  # that scale was never tested against overflow, so the run takes a fresh one
        if saved["applied"]:
            say(f"The {role}'s Adam moments were saved from gradients {unapplied_scale:g} times too small. Rescaling.")
            _rescale_moments(trainer, unapplied_scale)
    elif _scales_loss(trainer) and saved.get("scales_loss", saved["loss_scaler"].get("cur_scale", 1) != 1):
        held.loss_scaler = saved["loss_scaler"]


def _rescale_moments(trainer: Trainer, factor: float) -> None:
    """Give Adam the moments of gradients that are `factor` times as large."""
    held = trainer.optimizer_state
    for weight in trainer.weights.values():
        mean = held.read(weight, "exp_avg") * factor
        square = held.read(weight, "exp_avg_sq") * factor * factor
        held.write(weight, "exp_avg", mean)
        # A second moment that had underflowed would make the next updates huge. This bounds them by the learning rate.
        held.write(weight, "exp_avg_sq", torch.maximum(square, mean.square()))


def _scales_loss(trainer: Trainer) -> bool:
    return trainer.role.dtype == torch.float16


def _pieces(task: Task) -> Iterator[Piece]:
    """What this rank holds. Of what every rank holds, it writes an equal share."""
    rank, ranks = distributed.rank(), distributed.world_size()
    for role, trainer in task.trainers.items():
        held = trainer.optimizer_state
        for name, weight in trainer.weights.items():
            start, stop = held.span(weight)
            own = slice(stop * rank // ranks, stop * (rank + 1) // ranks) if held.unsharded else slice(0, None)
            require_finite({name: held.read(weight, WEIGHT)[own]})
            for kind in (WEIGHT, *MOMENTS) if trainer.applied else (WEIGHT,):
                yield Piece(role, name, kind, start + own.start, held.read(weight, kind)[own])
    for role, other in task.weight_copies.items():
        yield from (Piece(role, name, WEIGHT, 0, tensor.flatten()) for name, tensor in other.tensors.items())


def _trainer_state(trainer: Trainer) -> dict[str, Any]:
    counts = {name: getattr(trainer, name) for name in _COUNTS}
    return counts | {"loss_scaler": trainer.optimizer_state.loss_scaler, "scales_loss": _scales_loss(trainer)}
