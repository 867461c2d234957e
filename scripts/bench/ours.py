"""Tercet, through the plans and tasks that its commands run."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bench import workload
from scripts.bench.workload import GROUP, Timing, Workload, text, timed
from tercet.training.step1_supervised_finetuning import train as step1
from tercet.training.step1_supervised_finetuning.flags import SFTFlags
from tercet.training.step2_dpo_finetuning import train as direct
from tercet.training.step2_dpo_finetuning.flags import DPOFlags
from tercet.training.step2_reward_model_finetuning import train as step2
from tercet.training.step2_reward_model_finetuning.flags import RewardFlags
from tercet.training.step3_rlhf_finetuning import train as step3
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.planning import make_plan
from tercet.utils import distributed, hardware
from tercet.utils.generation.draw import Answer, Request
from tercet.utils.models import linear
from tercet.utils.models.export import model_card
from tercet.utils.models.networks import Policy
from tercet.utils.run.memory.estimate import peak
from tercet.utils.run.memory.load import Load
from tercet.utils.run.metrics import now
from tercet.utils.run.task import Task
from tercet.utils.tokens.contract import CARD, settle_contract


def sft(work: Workload) -> Iterator[Timing]:
    flags = SFTFlags(
        model_name_or_path=work.actor, per_device_train_batch_size=work.update, lora_dim=work.lora_dim, **_data(work)
    )
    return _steps(step1.FineTuning(step1.make_plan(flags)), work, work.update)


def dpo(work: Workload) -> Iterator[Timing]:
    flags = DPOFlags(model_name_or_path=work.actor, per_device_train_batch_size=work.update, **_data(work))
    return _steps(direct.DirectPreferences(direct.make_plan(flags)), work, work.update)


def grpo(work: Workload) -> Iterator[Timing]:
    return _steps(grpo_task(work), work, work.sequences // GROUP)


def grpo_without_onednn(work: Workload) -> Iterator[Timing]:
    linear.FEWEST_WEIGHTS = sys.maxsize
    return grpo(work)


def grpo_task(work: Workload) -> step3.Reinforcement:
    flags = RLHFFlags(
        actor_model_name_or_path=work.actor,
        reward_function=(f"{workload.__file__}:noise",),
        algorithm="grpo",
        num_generations=GROUP,
        kl_coef=0,
        per_device_generation_batch_size=work.sequences // GROUP,
        max_answer_seq_len=work.answer_limit,
        actor_gradient_checkpointing=work.recomputes,
        **_data(replace(work, examples=work.examples[::GROUP])),
    )
    return _with_forced_lengths(step3.Reinforcement(make_plan(flags)), work)


def reward(work: Workload) -> Iterator[Timing]:
    flags = RewardFlags(model_name_or_path=work.critic, per_device_train_batch_size=work.update, **_data(work))
    return _steps(step2.RewardModelling(step2.make_plan(flags)), work, work.update)


def ppo(work: Workload) -> Iterator[Timing]:
    return _steps(_reinforcement(work), work, work.sequences)


def rollouts(work: Workload) -> Iterator[Timing]:
    task = _reinforcement(work)
    for step in range(work.steps):
        rows = np.arange(step * work.sequences, (step + 1) * work.sequences)
        yield timed(task.rollouts, task.plan.splits.train.subset(rows), 1, step)


def _data(work: Workload) -> dict[str, Any]:
    distributed.start()
    file = Path(work.models) / "rows.jsonl"
    rows = ({name: text(example[name]) for name in ("prompt", "chosen", "rejected")} for example in work.examples)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_path": (str(file),), "data_output_path": work.models, "eval_fraction": 0, "objective": "text"}
    return data | {"gradient_checkpointing": work.recomputes}


def _reinforcement(work: Workload) -> step3.Reinforcement:
    flags = RLHFFlags(
        actor_model_name_or_path=work.actor,
        critic_model_name_or_path=work.critic,
        per_device_generation_batch_size=work.sequences,
        per_device_training_batch_size=work.update,
        actor_lora_dim=work.lora_dim,
        max_answer_seq_len=max(len(example["chosen"]) + 1 for example in work.examples),
        **_data(work),
    )
    card = model_card(settle_contract(work.actor, flags, "text"), {}, "")
    (Path(work.critic) / CARD).write_text(json.dumps(card))  # as if step 2 had written it
    return _with_forced_lengths(step3.Reinforcement(make_plan(flags)), work)


def _with_forced_lengths(task: step3.Reinforcement, work: Workload) -> step3.Reinforcement:
    sampler, sample = task.rollouts.actor.sampler, task.rollouts.actor.sampler.sample
    sampler.rule = replace(sampler.rule, stop_ids=())

    def forced(policy: Policy, requests: Sequence[Request]) -> list[Answer]:
        limits = work.answer_lengths(it.prompt.tolist() for it in requests)
        return sample(policy, [replace(it, limit=limit) for it, limit in zip(requests, limits, strict=True)])

    vars(sampler)["sample"] = forced
    return task


def _steps(task: Any, work: Workload, size: int) -> Iterator[Timing]:
    assert isinstance(task, Task) and all(runner.network.is_fast for runner in task.runners.values())
    estimate = peak(Load.of(vars(task)["plan"]))
    for step in range(work.steps):
        task.clock.start()
        metrics = task.step(step + 1, np.arange(step * size, (step + 1) * size)).metrics
        seconds = task.clock.stop(metrics["tokens"], 0)["seconds"]
        notes = {"estimated_bytes": estimate, "peak_bytes_so_far": hardware.current().peak_memory()}
        notes |= {"sampler_mismatch": metrics["sampler_mismatch"]} if "sampler_mismatch" in metrics else {}
        yield {"seconds": seconds, "end": now(), "phases": task.clock.phases, "notes": notes}
