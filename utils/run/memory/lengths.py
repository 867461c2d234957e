"""The lengths of a sample of training rows, from which the heaviest micro-batch is foreseen."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from tercet.utils.batch import Ints, shared_tokens
from tercet.utils.engine.balancing import token_budget
from tercet.utils.options.flags import TrainFlags
from tercet.utils.run.plan import Generation, Plan

MOST_ROWS, FEWEST_ROWS = 2048, 64
TOKENS_READ = 500_000  # some 60 micro-batches of the default size


@dataclass(frozen=True)
class MicroBatch:
    tokens: float  # that are computed, padding included
    predicted: float  # those that reach the output layer
    longest: int  # sample
    first: bool  # of its update, so no gradients are there yet


@dataclass(frozen=True)
class Lengths:
    """Each array has a value for every sampled row. In step 3, every answer is taken to reach its limit."""

    samples: int  # in a row
    tokens: Ints
    longest: Ints  # sample
    predicted: Ints  # tokens that reach the output layer
    repeated: Ints  # tokens of prefixes that its samples share, which are not computed again
    borrowed: Ints  # tokens of the prefix that it shares with the row before, if that is in its micro-batch

    @classmethod
    def of(cls, plan: Plan[TrainFlags]) -> Self:
        """The rows are in a random order, but the longest is the first."""
        tokens = plan.train.tokens
        others = np.random.default_rng(0).permutation(len(tokens))[:MOST_ROWS]
        chosen = np.append(tokens.argmax(), others[others != tokens.argmax()])
        if plan.generation:
            return cls._of_answers(plan, plan.generation, tokens[chosen])
        return cls._of_rows(plan, chosen[: max(np.searchsorted(tokens[chosen].cumsum(), TOKENS_READ), FEWEST_ROWS)])

    @classmethod
    def _of_answers(cls, plan: Plan[TrainFlags], generation: Generation, prompts: Ints) -> Self:
        borrowed = np.zeros((len(prompts), generation.copies), dtype=np.int64)
        if plan.sizes.update >= plan.sizes.step * generation.copies:  # else a group is scattered over the updates
            borrowed[:, 1:] = prompts[:, None]
        answers = np.full(borrowed.size, generation.answer_tokens)
        tokens = prompts.repeat(generation.copies) + answers
        return cls(1, tokens, tokens, answers, np.zeros_like(tokens), borrowed.ravel())

    @classmethod
    def _of_rows(cls, plan: Plan[TrainFlags], chosen: Ints) -> Self:
        rows, tokens, longest = plan.train.take(chosen), plan.train.tokens[chosen], plan.train.lengths[chosen]
        predicted = np.array([sum(sample.mask.sum() for sample in row) for row in rows])
        repeated = np.array([sum(shared_tokens(*pair) for pair in pairwise(row)) for row in rows], dtype=np.int64)
        borrowed = np.array([0, *(shared_tokens(before[-1], row[0]) for before, row in pairwise(rows))])
        if plan.flags.stage != "sft":
            return cls(len(rows[0]), tokens, longest, predicted, repeated, borrowed)
        part = np.minimum(tokens, np.maximum(longest, token_budget(plan.flags)))  # step 1 divides a row of many samples
        repeated = np.minimum(repeated * part // tokens, part - longest)
        return cls(1, part, longest, predicted * part // tokens, repeated, borrowed)

    def micro_batch(self, rows: Ints, is_padded: bool, shares_prefixes: bool, is_first: bool) -> MicroBatch:
        """`rows` are consecutive places among the sampled rows."""
        longest = self.longest[rows].max()
        tokens = len(rows) * self.samples * longest if is_padded else self.tokens[rows].sum()
        if shares_prefixes:
            tokens -= self.repeated[rows].sum() + self.borrowed[rows[1:]].sum()
        return MicroBatch(tokens, self.predicted[rows].sum(), longest, is_first)
