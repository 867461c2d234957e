"""Step 1: the mean negative log-likelihood of the masked tokens."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tercet.training.step1_supervised_finetuning.flags import SFTFlags
from tercet.training.step1_supervised_finetuning.noise import Noised
from tercet.utils.batch import Ints, Row, token_count
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.rows import Blocks, each
from tercet.utils.engine.balancing import micro_batches, token_budget
from tercet.utils.engine.from_checkpoint import open_model
from tercet.utils.engine.role import Role
from tercet.utils.engine.trainer import likelihood
from tercet.utils.errors import UserError
from tercet.utils.models.loading import choose_dtype
from tercet.utils.models.networks import Policy, Seq2Seq
from tercet.utils.models.spec import ModelSpec
from tercet.utils.run.metrics import Step
from tercet.utils.run.plan import Plan, encoding_for, plan_one_model
from tercet.utils.run.task import Task
from tercet.utils.tokens.contract import Contract, settle_contract
from tercet.utils.tokens.tokenizer import added_around, set_language


def make_plan(flags: SFTFlags) -> Plan[SFTFlags]:
    spec = open_model(flags.model_name_or_path, flags, flags.from_scratch)
    flags = flags.for_width(spec.width)
    if spec.family == "encoder-decoder":
        return _plan_seq2seq(flags, spec)
    spec.require_causal("the model of step 1")
    if flags.objective == "denoise":
        raise UserError(f"--objective denoise needs BART or mBART. For {spec.path}, use --objective text.")
    contract = settle_contract(spec.path, flags, flags.objective or "chat")
    role = Role(spec, Policy, "language", contract, flags.model_options(), choose_dtype(flags))
    encoding = encoding_for("answers", spec, flags, flags.train_on_prompts)
    plan = plan_one_model(
        flags, role, Encoding.whole_texts() if flags.join_lines else encoding, flags.sft_only_data_path
    )
    if not flags.join_lines:
        return plan
    blocks = [Blocks(rows, encoding.block_size) for rows in (plan.splits.train, plan.splits.held_out)]
    return replace(plan, train=blocks[0], held_out=blocks[1], also_decisive={"--max_seq_len": encoding.block_size})


def _plan_seq2seq(flags: SFTFlags, spec: ModelSpec) -> Plan[SFTFlags]:
    if flags.objective == "text" or flags.train_on_prompts or flags.chat_template:
        raise UserError(
            f"{spec.path} is an encoder-decoder model, which takes no --objective text, --train_on_prompts or "
            "--chat_template. To train it on plain text, use --objective denoise."
        )
    denoise = flags.objective == "denoise"
    contract = settle_contract(spec.path, flags, "denoise" if denoise else "text")
    set_language(contract.tokenizer, flags.language_code or spec.card.get("flags", {}).get("language_code"))
    if denoise and contract.tokenizer.mask_token_id is None:
        raise UserError(f"--objective denoise needs a mask token, as BART and mBART have. {spec.path} has none.")
    role = Role(spec, Seq2Seq, "language", contract, flags.model_options(), choose_dtype(flags))
    encoding = encoding_for("denoise" if denoise else "seq2seq", spec, flags)
    plan = plan_one_model(flags, role, encoding, flags.sft_only_data_path)
    return _with_noise(plan, contract, encoding.block_size) if denoise else plan


def _with_noise(plan: Plan[SFTFlags], contract: Contract, limit: int) -> Plan[SFTFlags]:
    flags, (opening, closing) = plan.flags, added_around(contract.tokenizer)
    frame, mask_id = (len(opening), len(closing)), contract.tokenizer.mask_token_id
    noised = Noised(plan.train, mask_id, frame, flags.mask_fraction, flags.mean_span_length, limit, flags.seed)
    return replace(plan, train=noised, held_out=replace(noised, rows=plan.held_out))


class FineTuning(Task):
    def __init__(self, plan: Plan[SFTFlags]) -> None:
        super().__init__(plan)
        self.plan, self.model = plan, self.trainers["model"]

    def step(self, number: int, indices: Ints) -> Step:
        data = self.plan.train
        if isinstance(data, Noised):
            data = replace(data, epoch=(number - 1) // self.plan.steps_per_epoch)
        rows = self._divided(data.take(indices))
        metrics = self.model.update([likelihood(rows)], self.plan.learning_rate_factor(number))
        return Step(metrics | {"tokens": sum(map(token_count, rows))})

    def evaluate(self, step: int) -> dict[str, float]:
        loss = -float(np.concatenate(self.model.map(self._divided(each(self.plan.held_out)))).mean(dtype=np.float64))
        return {"perplexity": math.exp(min(loss, 700)), "loss": loss}

    def finish(self, folder: Path) -> dict[str, Any]:
        self.model.export(folder, self.plan.card())
        return {}

    def _divided(self, rows: Iterable[Row]) -> list[Row]:
        """A conversation may have a sample for each turn. They stay together, to share their start, while they fit."""
        budget = token_budget(self.plan.flags)
        plans = ((row, micro_batches(list(map(len, row)), len(row), budget)) for row in rows)
        return [tuple(row[index] for index in part) for row, parts in plans for part in parts]


MAKERS = make_plan, FineTuning
