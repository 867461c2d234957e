"""DPO: the preference loss on how much likelier than the reference the policy finds each answer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tercet.training.step2_dpo_finetuning.flags import DPOFlags
from tercet.utils import distributed
from tercet.utils.batch import Batch, Floats, Ints, Row, token_count
from tercet.utils.data.rows import each
from tercet.utils.engine.balancing import own_share, shared_out
from tercet.utils.engine.from_checkpoint import open_model
from tercet.utils.engine.reference import reference_log_probs, reference_roles
from tercet.utils.engine.role import Role
from tercet.utils.engine.trainer import Work
from tercet.utils.models.loading import choose_dtype
from tercet.utils.models.networks import Policy
from tercet.utils.objectives.losses import dpo_margins, preference_loss
from tercet.utils.run.metrics import Step
from tercet.utils.run.plan import Plan, encoding_for, plan_one_model
from tercet.utils.run.task import Task
from tercet.utils.stats import wins
from tercet.utils.tokens.contract import settle_contract


def make_plan(flags: DPOFlags) -> Plan[DPOFlags]:
    spec = open_model(flags.model_name_or_path, flags, flags.from_scratch)
    flags = flags.for_width(spec.width)
    spec.require_causal("DPO's policy")
    contract = settle_contract(spec.path, flags, flags.objective)
    role = Role(spec, Policy, "language", contract, flags.model_options(), choose_dtype(flags))
    plan = plan_one_model(flags, role, encoding_for("pairs", spec, flags))
    return replace(plan, roles=plan.roles | reference_roles(role, flags.offload_reference_model))


class DirectPreferences(Task):
    def __init__(self, plan: Plan[DPOFlags]) -> None:
        super().__init__(plan)
        self.plan, self.flags, self.model = plan, plan.flags, self.trainers["model"]

    def step(self, number: int, indices: Ints) -> Step:
        rows = self.plan.train.take(indices)
        own = [rows[index] for index in own_share(rows)]
        with self.clock.phase("score"):
            reference = _sums(self._reference(own)).view(-1, 2).to(distributed.device())

        def loss(log_probs: Tensor, batch: Batch, picked: list[int]) -> dict[str, Tensor]:
            margins = dpo_margins(batch.per_sample_sums(log_probs), reference[picked].flatten(), self.flags.beta)
            losses = preference_loss(margins, self.flags.label_smoothing)
            return {"loss": losses.sum() / len(rows), "accuracy": (margins > 0).sum() / len(rows)}

        with self.clock.phase("train"):
            metrics = self.model.update([Work(own, loss)], self.plan.learning_rate_factor(number))
        return Step(metrics | {"tokens": sum(map(token_count, rows))})

    def evaluate(self, step: int) -> dict[str, float]:
        rows = list(each(self.plan.held_out))
        margins = dpo_margins(_sums(self.model.map(rows)), _sums(shared_out(rows, self._reference)), self.flags.beta)
        loss = float(preference_loss(margins, self.flags.label_smoothing).mean())
        return {"accuracy": float(wins(margins.numpy()).mean()), "loss": loss, "margin": float(margins.mean())}

    def finish(self, folder: Path) -> dict[str, Any]:
        self.model.export(folder, self.plan.card())
        return {}

    def _reference(self, rows: Sequence[Row]) -> list[Floats]:
        return reference_log_probs(self.model, self.runners.get("reference"), rows)


def _sums(log_probs: Sequence[Floats]) -> Tensor:
    return torch.tensor([torch.from_numpy(answer).sum() for answer in log_probs])


MAKERS = make_plan, DirectPreferences
