"""What DeepSpeed-Chat does, on the same DeepSpeed engine and optimizer as Tercet.

Rows are padded to the maximum, answers come from transformers' greedy `generate`, every pass computes all logits,
and the old log-probabilities take a pass of their own.
"""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from scripts.bench.workload import (
    EOS,
    MAX_ANSWER,
    MAX_PROMPT,
    PAD,
    Example,
    Timing,
    Workload,
    dtype,
    forcing,
    padded,
    timed,
)
from tercet.utils import distributed
from tercet.utils.engine import backend
from tercet.utils.objectives.losses import Ratios, clipped, preference_loss, value_loss
from tercet.utils.run.metrics import Clock, now

WIDTH = MAX_PROMPT + MAX_ANSWER


def sft(work: Workload) -> Iterator[Timing]:
    engine = _engine(_policy(work))

    def step(batch: list[Example]) -> None:
        ids = padded([[*example["prompt"], *example["chosen"], EOS] for example in batch], WIDTH)
        _update(engine, engine(input_ids=ids, attention_mask=ids != PAD, labels=ids, use_cache=False).loss)

    return (timed(step, batch) for batch in work.batches(work.update))


def reward(work: Workload) -> Iterator[Timing]:
    engine = _engine(Values(work))

    def step(batch: list[Example]) -> None:
        rows = [[*it["prompt"], *it["chosen"], EOS] for it in batch] + [
            [*it["prompt"], *it["rejected"], EOS] for it in batch
        ]
        ids = padded(rows, WIDTH)
        chosen, rejected = engine(ids)[ids == EOS].chunk(2)
        _update(engine, preference_loss(chosen - rejected).mean())

    return (timed(step, batch) for batch in work.batches(work.update))


def ppo(work: Workload) -> Iterator[Timing]:
    actor, critic = _engine(_policy(work)), _engine(Values(work))
    reference, scorer = (model.to(distributed.device()).eval() for model in (_policy(work), Values(work)))
    clock = Clock()
    for batch in work.batches(work.sequences):
        clock.start()
        with clock.phase("generate"):
            prompts = padded([example["prompt"] for example in batch], MAX_PROMPT, left=True)
            force = forcing([len(example["chosen"]) + 1 for example in batch], MAX_PROMPT)
            sequences = actor.module.eval().generate(
                prompts, attention_mask=prompts != PAD, max_new_tokens=MAX_ANSWER, logits_processor=[force]
            )
        with clock.phase("score"), torch.no_grad():
            experience = [
                (ids, _log_probs(actor, ids), _log_probs(reference, ids), scorer(ids)[ids == EOS], critic(ids)[:, :-1])
                for ids in sequences.split(work.update)
            ]
        with clock.phase("train"):
            actor.train()
            for part in experience:
                _train(actor, critic, *part)
        yield {"seconds": clock.stop(1, 0)["seconds"], "end": now(), "phases": clock.phases}


def _train(
    actor: Any, critic: Any, ids: Tensor, old: Tensor, reference: Tensor, scores: Tensor, values: Tensor
) -> None:
    answer = slice(MAX_PROMPT - 1, None)
    acted = (ids[:, 1:] != PAD)[:, answer]
    rewards = (-0.1 * (old - reference) + scores[:, None] * (ids[:, 1:] == EOS))[:, answer] * acted
    values = values[:, answer] * acted
    advantages, following, running = torch.zeros_like(values), torch.zeros_like(scores), torch.zeros_like(scores)
    for step in reversed(range(values.shape[1])):
        advantages[:, step] = running = rewards[:, step] + following - values[:, step] + 0.95 * running
        following = values[:, step]
    ratios = Ratios(_log_probs(actor, ids)[:, answer], old[:, answer], (), (0.8, 1.2))
    _update(actor, clipped(ratios, advantages)[0][acted].mean())
    _update(critic, value_loss(critic(ids)[:, :-1][:, answer], values, advantages + values, 0.2)[acted].mean())


class Values(torch.nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(work.critic, dtype=dtype())

    def forward(self, ids: Tensor) -> Tensor:
        states = self.model.base_model(input_ids=ids, attention_mask=ids != PAD, use_cache=False)[0]
        return self.model.score(states).squeeze(2)


def _policy(work: Workload) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(work.actor, dtype=dtype())


def _log_probs(model: Any, ids: Tensor) -> Tensor:
    logits = model(input_ids=ids, attention_mask=ids != PAD, use_cache=False).logits
    return logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2)


def _engine(model: Any) -> Any:
    distributed.start()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 0}, "gradient_clipping": 1.0}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    return backend.initialize(model.train(), config | {"bf16": {"enabled": dtype() == torch.bfloat16}}, optimizer)


def _update(engine: Any, loss: Tensor) -> None:
    engine.backward(loss)
    engine.step()
