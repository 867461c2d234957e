"""Each rank answers its share of the prompts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tercet.training.step3_rlhf_finetuning.tools.episodes import Episode, play
from tercet.training.step3_rlhf_finetuning.tools.toolbox import Toolbox
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout, Trajectory
from tercet.utils import distributed
from tercet.utils.batch import Sample
from tercet.utils.data.parsing import PROMPT_END_TOKENS, TurnParser
from tercet.utils.data.records import Record
from tercet.utils.data.rows import Selection
from tercet.utils.engine.balancing import balance
from tercet.utils.generation.actor import Actor
from tercet.utils.generation.draw import ALL, Request
from tercet.utils.tokens.contract import Contract


@dataclass(frozen=True)
class Rollouts:
    actor: Actor
    contract: Contract
    limit: int  # tokens after a prompt
    seed: int
    toolbox: Toolbox | None
    top_k: int = ALL
    top_p: float = 1.0

    def __call__(
        self, prompts: Selection, copies: int, stream: int, temperature: float | None = None, first: int = 0
    ) -> Rollout:
        """`copies` answers to each prompt. Temperature 0 is greedy, and None the sampler's own.

        An answer's seed comes from `stream` and its place, as if `first` prompts had come before these.
        """
        bits = np.random.PCG64([self.seed, stream]).advance(first * copies)
        seeds = np.random.Generator(bits).integers(2**63, size=(len(prompts), copies))
        shares = balance(prompts.lengths.tolist(), distributed.world_size())
        own, top_k = shares[distributed.rank()], 1 if temperature == 0 else self.top_k
        asked = [
            (record, Request(row[0].ids, self.limit, int(seed), temperature, top_k, self.top_p))
            for at, row, record in zip(own, prompts.take(own), prompts.records(own), strict=True)
            for seed in seeds[at]
        ]
        trajectories = self._with_tools(asked, self.toolbox) if self.toolbox else self._in_one_turn(asked)
        places = [[at * copies + copy for at in share for copy in range(copies)] for share in shares]
        rollout = Rollout(trajectories, places, copies)
        self.actor.runner.count_work(rollout.rows, passes=1)
        return rollout

    @cached_property
    def _parser(self) -> TurnParser:
        return TurnParser(self.contract)

    def _in_one_turn(self, asked: list[tuple[Record, Request]]) -> list[Trajectory]:
        with self.actor.sampling() as sample:
            answers = sample([request for _, request in asked])
        trajectories = []
        for (record, request), answer in zip(asked, answers, strict=True):
            parsed = self._parser.parse(answer.ids.tolist(), request.prompt[-PROMPT_END_TOKENS:].tolist())
            whole, messages = Sample.of(request.prompt, answer.ids), [parsed.message]
            trajectories.append(
                Trajectory(record, whole, answer.log_probs, messages, answer.stopped, None, parsed.in_opened_reasoning)
            )
        return trajectories

    def _with_tools(self, asked: list[tuple[Record, Request]], toolbox: Toolbox) -> list[Trajectory]:
        episodes: list[Episode] = []

        def begin() -> None:
            desks = toolbox.desks([record for record, _ in asked])
            episodes.extend(Episode(toolbox, desk, *it) for desk, it in zip(desks, asked, strict=True))

        distributed.together(begin)
        play(episodes, self.actor)
        return [episode.trajectory() for episode in episodes]
