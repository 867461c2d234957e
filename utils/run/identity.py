"""How a run differs from a stored one."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tercet.utils.errors import UserError
from tercet.utils.options.flags import TrainFlags
from tercet.utils.options.launch import planned_ranks
from tercet.utils.options.stored import FORMAT_1_DEFAULTS, defaults
from tercet.utils.run.plan import Plan

IMPORTS = "modules imported by"  # starts the names that format 1 did not record
REFERENCES = "reference answers that rewards get (the data, or --columns)"  # version 0.2.0 did not record these
# What a checkpoint's tensors rest on. The policy's starting weights are also the reference.
_FOUNDATIONS = re.compile(
    r"stage|--from_scratch|end token.*|starting weights of the (model|actor|critic)|"
    r"--(actor_|critic_)?lora_(dim|alpha|module_name)"
)


def with_references(stored: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A stored identity that has no record of the reference answers is taken to have had today's."""
    return {REFERENCES: now[REFERENCES]} | stored if REFERENCES in now else stored


def changed(run: dict[str, Any], plan: Plan[TrainFlags]) -> dict[str, tuple[Any, Any]]:
    """Each differing part of the identity, then and now."""
    now = json.loads(json.dumps(plan.identity))
    # A flag that is newer than the stored run acted as its default does. Anything else that is new was absent.
    unrecorded = {f"--{name}": value for name, value in defaults(type(plan.flags)).items()}
    if "defaults" not in run:
        unrecorded |= {f"--{name}": value for name, value in FORMAT_1_DEFAULTS[plan.flags.stage].items()}
        unrecorded |= {name: value for name, value in now.items() if name.startswith(IMPORTS)}
    then = {name: unrecorded.get(name) for name in now} | with_references(run["identity"], now)
    return {name: (value, now.get(name)) for name, value in then.items() if now.get(name) != value}


def changes(run: dict[str, Any], plan: Plan[TrainFlags], on_any_ranks: bool = False) -> list[str]:
    """In words. On another number of ranks a run keeps its global batch, so that is no change unless asked."""
    lines = [f"{name}: was {then}, now {now}" for name, (then, now) in changed(run, plan).items()]
    if (on_any_ranks or run["ranks"] == planned_ranks(plan.flags)) and run["sizes"] != asdict(plan.sizes):
        sizes = ["{step} rows a step, {update} an update".format(**it) for it in (run["sizes"], asdict(plan.sizes))]
        lines.append(f"global batch (batch sizes times --gradient_accumulation_steps): was {sizes[0]}; now {sizes[1]}")
    return lines


def require_same_start(run: dict[str, Any], plan: Plan[TrainFlags], checkpoint: Path) -> None:
    keeps_critic = "critic" in plan.roles and "starting weights of the critic" in run["identity"]
    for name, (then, now) in changed(run, plan).items():
        if _FOUNDATIONS.fullmatch(name) and (keeps_critic or "critic" not in name):
            raise UserError(
                f"--resume_from keeps the models that {checkpoint} began with, but {name} was {then}, and is now "
                f"{now}. Undo that, or give the checkpoint as the model, which starts a new optimizer and reference."
            )
