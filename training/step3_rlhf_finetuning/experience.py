"""Rollouts: each rank answers its share of the prompts, and every rank gets all the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tercet.training.step3_rlhf_finetuning.planning import RLHFPlan
from tercet.utils import distributed
from tercet.utils.batch import Ints, Row, Sample
from tercet.utils.data.encoding import open_prompt
from tercet.utils.data.records import Record
from tercet.utils.data.rows import Selection
from tercet.utils.engine.sharing import balance, token_budget
from tercet.utils.engine.trainer import Trainer
from tercet.utils.memory import gathers_actor
from tercet.utils.models.head import Distribution
from tercet.utils.models.networks import Policy
from tercet.utils.rollout.draw import Answer, Request, Rule
from tercet.utils.rollout.sampler import Sampler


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

    def __call__(self, data: Selection, indices: Sequence[int] | Ints, copies: int, stream: int) -> list[Episode]:
        """`copies` answers to each prompt, next to each other. An answer's seed comes from `stream` and its place."""
        prompts = [row[0].ids for row in data.take(indices)]
        seeds = np.random.default_rng([self.plan.flags.seed, stream]).integers(2**63, size=(len(prompts), copies))
        shares = balance(list(map(len, prompts)), distributed.world_size())
        limit = self.plan.flags.max_answer_seq_len
        mine = [Request(prompts[at], limit, int(seed)) for at in shares[distributed.rank()] for seed in seeds[at]]

        policy = self.actor.replica(distributed.device()) if self.gathers else self.actor.network
        assert isinstance(policy, Policy)
        answers = {
            at: theirs[place * copies : (place + 1) * copies]
            for share, theirs in zip(shares, distributed.gather(self.sampler.sample(policy, mine)), strict=True)
            for place, at in enumerate(share)
        }
        episodes = [
            Episode(record, prompts[at], answer, self.plan.contract.decode(answer.ids.tolist()))
            for at, record in enumerate(data.records(indices))
            for answer in answers[at]
        ]
        self.actor.count_work([episode.row for episode in episodes], passes=1)
        return episodes
