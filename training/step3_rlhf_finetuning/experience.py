"""Rollouts: each rank answers its share of the prompts, and every rank gets all the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from tercet.training.step3_rlhf_finetuning.planning import RLHFPlan
from tercet.utils import distributed
from tercet.utils.batch import Ints, Row, Sample
from tercet.utils.data.encoding import open_prompt
from tercet.utils.data.records import Record
from tercet.utils.data.rows import Selection
from tercet.utils.engine.sharing import balance, token_budget
from tercet.utils.engine.trainer import Trainer
from tercet.utils.errors import first_line
from tercet.utils.log import say
from tercet.utils.memory import gathers_actor
from tercet.utils.models.head import Distribution
from tercet.utils.models.networks import Policy
from tercet.utils.rollout.draw import Answer, Request, Rule
from tercet.utils.rollout.sampler import Sampler

DECODING_TOLERANCE = {torch.float32: 1e-2, torch.float16: 0.1, torch.bfloat16: 0.3}


@dataclass(frozen=True)
class Episode:
    record: Record
    prompt: Ints
    answer: Answer
    text: str

    @cached_property
    def row(self) -> Row:
        """Every answer token is an action, the stop token too."""
        return (Sample.of(self.prompt, self.answer.ids),)

    @property
    def prompt_text(self) -> str:
        messages = open_prompt(self.record.conversation)
        if len(messages) == 1:
            return messages[0]["content"]
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)


class Rollouts:
    def __init__(self, plan: RLHFPlan, actor: Trainer, distribution: Distribution) -> None:
        self.plan, self.actor, flags = plan, actor, plan.flags
        self.gathers = actor.network.sharded and gathers_actor(plan)
        keep_cache = distributed.device().type == "cuda" and not flags.release_inference_cache and not self.gathers
        self.sampler = Sampler(
            Rule(plan.contract.stop_ids, distribution), plan.cache_slots, token_budget(flags), keep_cache
        )
        if actor.network.fast and (reason := self._decoding_fault()):
            say(f"{actor.role.spec.path}: plain path after all, because {reason}")
            actor.network.set_fast(False)

    def __call__(self, data: Selection, indices: Sequence[int] | Ints, copies: int, stream: int) -> list[Episode]:
        """`copies` answers to each prompt, next to each other. An answer's seed comes from `stream` and its place."""
        prompts = [row[0].ids for row in data.take(indices)]
        seeds = np.random.default_rng([self.plan.flags.seed, stream]).integers(2**63, size=(len(prompts), copies))
        shares = balance(list(map(len, prompts)), distributed.world_size())
        limit = self.plan.flags.max_answer_seq_len
        mine = [Request(prompts[at], limit, int(seed)) for at in shares[distributed.rank()] for seed in seeds[at]]
        answers = {
            at: theirs[place * copies : (place + 1) * copies]
            for share, theirs in zip(shares, distributed.gather(self._sample(mine)), strict=True)
            for place, at in enumerate(share)
        }
        episodes = [
            Episode(record, prompts[at], answer, self.plan.contract.decode(answer.ids.tolist()))
            for at, record in enumerate(data.records(indices))
            for answer in answers[at]
        ]
        self.actor.count_work([episode.row for episode in episodes], passes=1)
        return episodes

    def _sample(self, requests: Sequence[Request]) -> list[Answer]:
        policy = self.actor.replica(distributed.device()) if self.gathers else self.actor.network
        assert isinstance(policy, Policy)
        return self.sampler.sample(policy, requests)

    def _decoding_fault(self) -> str | None:
        """Decode a few tokens from the cache, and compare their log-probabilities with the trainer's."""
        prompt, limit = self.plan.train.take([0])[0][0].ids, min(self.plan.flags.max_answer_seq_len, 6)
        requests = [Request(prompt[:length], limit, seed) for seed, length in enumerate((8, 3))]
        try:
            answers = distributed.gather(self._sample(requests))[0]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"decoding fails ({first_line(error)})"
        rows = [(Sample.of(request.prompt, answer.ids),) for request, answer in zip(requests, answers, strict=True)]
        gaps = np.concatenate(self.actor.map(rows)) - np.concatenate([answer.log_probs for answer in answers])
        gap, tolerance = np.abs(gaps).mean(), DECODING_TOLERANCE[self.actor.role.dtype]
        return None if gap * self.plan.flags.temperature <= tolerance else f"decoding is off by {gap:.2g} nats a token"
