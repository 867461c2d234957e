"""Checkpoints: safetensors and JSON, with whole tensors, so any number of ranks and any ZeRO stage can resume them.

Data order, learning rate and random state are functions of the step, and need no saving.
"""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tercet.utils import distributed
from tercet.utils.engine.shadow import owner
from tercet.utils.engine.trainer import Trainer, require_finite
from tercet.utils.errors import UserError
from tercet.utils.files import read_json, sync, write_json
from tercet.utils.output import CHECKPOINTS, PARTIAL, checkpoints, discard
from tercet.utils.task import Task

FORMAT_VERSION = 1
_COUNTS = ("applied", "skipped", "skipped_in_a_row")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0
    before: dict[str, float] = field(default_factory=dict)
    log_sizes: dict[str, int] = field(default_factory=dict)


def save(task: Task, position: Position, folder: Path, keep: int) -> Path:
    """Write under a temporary name, then rename: a folder called step-N is always complete."""
    final, partial = folder / CHECKPOINTS / f"step-{position.step}", folder / PARTIAL
    if distributed.rank() == 0:
        partial.mkdir()
        final.parent.mkdir(exist_ok=True)
    distributed.barrier()
    try:
        _write_tensors(task, partial)
        distributed.barrier()
        if distributed.rank() == 0:
            trainers = {name: _trainer_state(trainer) for name, trainer in task.trainers.items()}
            state = {"format_version": FORMAT_VERSION, "position": asdict(position), "trainers": trainers}
            write_json(partial / "state.json", state | {"task": task.state})
            partial.rename(final)
            sync(final.parent)
            for old in checkpoints(folder)[:-keep]:
                discard(old, folder)
    except Exception:
        shutil.rmtree(partial, ignore_errors=True)  # if the disk is full, give the space back
        raise
    distributed.barrier()
    return final


def restore(task: Task, checkpoint: Path) -> Position:
    state = read_json(checkpoint / "state.json")
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(f"{checkpoint} has format {state['format_version']}, which needs a newer Tercet.")
    for role, trainer in task.trainers.items():
        trainer.conclude()
        trainer.step(0.0)  # optimizers make their state in their first step
        for name, weight in trainer.weights.items():
            trainer.optimizer_state.set(weight, load_file(_file(checkpoint, role, name)))
        saved = state["trainers"][role]
        vars(trainer).update({name: saved[name] for name in _COUNTS})
        trainer.optimizer_state.set_step_count(trainer.applied)
        trainer.optimizer_state.loss_scaler = saved["loss_scaler"]
    for role, shadow in task.shadows.items():
        for name, tensor in shadow.tensors.items():
            tensor.copy_(load_file(_file(checkpoint, role, name))["weight"])
    task.state = state["task"]
    return Position(**state["position"])


def _write_tensors(task: Task, checkpoint: Path) -> None:
    """All ranks gather each tensor, and take turns to write."""
    for role, trainer in task.trainers.items():
        for index, (name, weight) in enumerate(trainer.weights.items()):
            tensors = trainer.optimizer_state.get(weight, stepped=trainer.applied > 0)
            if owner(index) == distributed.rank():
                _write(tensors, _file(checkpoint, role, name))
    for role, shadow in task.shadows.items():
        for name, tensor in shadow.tensors.items():
            _write({"weight": tensor}, _file(checkpoint, role, name))


def _write(tensors: dict[str, Tensor], file: Path) -> None:
    require_finite({file.stem: tensors["weight"]})
    save_file({name: tensor.to(torch.device("cpu")).contiguous() for name, tensor in tensors.items()}, file)
    sync(file)


def _file(checkpoint: Path, role: str, name: str) -> Path:
    return checkpoint / f"{role}.{name.removeprefix('model.')}.safetensors"


def _trainer_state(trainer: Trainer) -> dict[str, Any]:
    return {name: getattr(trainer, name) for name in _COUNTS} | {"loss_scaler": trainer.optimizer_state.loss_scaler}
