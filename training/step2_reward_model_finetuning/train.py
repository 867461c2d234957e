"""Step 2: a pairwise loss on the scores at the end tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tercet.training.step2_reward_model_finetuning import audit
from tercet.training.step2_reward_model_finetuning.flags import RewardFlags
from tercet.utils.batch import Floats, Ints, Row, token_count
from tercet.utils.data.rows import each
from tercet.utils.engine.balancing import own_share
from tercet.utils.engine.from_checkpoint import open_model
from tercet.utils.engine.reward_model import doubts_about
from tercet.utils.engine.role import Role
from tercet.utils.engine.trainer import Work
from tercet.utils.log import say, warn
from tercet.utils.models.export import separate_pad_token
from tercet.utils.models.loading import choose_dtype
from tercet.utils.models.networks import Scorer
from tercet.utils.objectives.losses import reward_loss
from tercet.utils.options.launch import planned_ranks
from tercet.utils.run.metrics import Step
from tercet.utils.run.plan import Plan, encoding_for, plan_one_model
from tercet.utils.run.task import Task
from tercet.utils.stats import wins
from tercet.utils.tokens.contract import settle_contract

PAIRS_FOR_OFFSET = 64  # of the training rows, if none are held out


def make_plan(flags: RewardFlags) -> Plan[RewardFlags]:
    spec = open_model(flags.model_name_or_path, flags, flags.from_scratch)
    flags = flags.for_width(spec.width)
    spec.require_causal("the model of step 2")
    contract = settle_contract(spec.path, flags, flags.objective)
    separate_pad_token(contract)
    role = Role(spec, Scorer, "score", contract, flags.model_options(), choose_dtype(flags))
    return plan_one_model(flags, role, encoding_for("pairs", spec, flags))


class RewardModelling(Task):
    def __init__(self, plan: Plan[RewardFlags]) -> None:
        super().__init__(plan)
        self.plan, self.model, flags = plan, self.trainers["model"], plan.flags
        most = flags.eval_iters and flags.eval_iters * flags.per_device_eval_batch_size * planned_ranks(flags)
        self.held_out = list(each(plan.held_out))[:most]
        self.held_out_scores: Floats | None = None

    def step(self, number: int, indices: Ints) -> Step:
        rows = self.plan.train.take(indices)
        own = [rows[index] for index in own_share(rows)]

        def loss(scores: Tensor, *_: object) -> dict[str, Tensor]:
            chosen, rejected = scores.view(-1, 2).unbind(1)
            losses = reward_loss(chosen, rejected, self.plan.flags.center_rewards_coefficient)
            return {"loss": losses.sum() / len(rows), "accuracy": (chosen > rejected).sum() / len(rows)}

        metrics = self.model.update([Work(own, loss)], self.plan.learning_rate_factor(number))
        return Step(metrics | {"tokens": sum(map(token_count, rows))})

    def evaluate(self, step: int) -> dict[str, float]:
        scores = self.held_out_scores = self._scores(self.held_out)
        margins = scores[:, 0] - scores[:, 1]
        loss = float(np.logaddexp(0, -margins).mean())
        return {"accuracy": float(wins(margins).mean()), "loss": loss, "mean_score": float(scores.mean())}

    def finish(self, folder: Path) -> dict[str, Any]:
        scores, summary = self.held_out_scores, {}
        if scores is None:
            scores = self._scores(self.plan.train.take(range(min(len(self.plan.train), PAIRS_FOR_OFFSET))))
        else:
            lengths = np.array([[sample.mask.sum() for sample in row] for row in self.held_out])
            summary["audit"] = audit.audit(scores, lengths)
            say(audit.in_words(summary["audit"]))
            for doubt in doubts_about("This model", summary["audit"]):
                warn(doubt)
        self.model.export(folder, self.plan.card(score_offset=float(scores.mean()), **summary))
        return summary

    def _scores(self, rows: Sequence[Row]) -> Floats:
        return np.array(self.model.map(rows)).reshape(-1, 2)


MAKERS = make_plan, RewardModelling
