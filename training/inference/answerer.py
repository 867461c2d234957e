"""A model with its prompts and rewards, all checked before any weights load."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from tercet.training.inference.flags import InferenceFlags
from tercet.training.step3_rlhf_finetuning.lengths import FEWEST_AT_ONCE, limit_prompts, load_prompts
from tercet.training.step3_rlhf_finetuning.rewards import Rewards
from tercet.training.step3_rlhf_finetuning.rollouts import Rollouts
from tercet.training.step3_rlhf_finetuning.scorers import Scorers
from tercet.training.step3_rlhf_finetuning.tasks import load_tasks
from tercet.utils import distributed, hardware
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.reasoning import shows_reasoning
from tercet.utils.data.splits import Splits
from tercet.utils.engine.balancing import token_budget
from tercet.utils.engine.from_checkpoint import open_model
from tercet.utils.engine.role import Role
from tercet.utils.engine.runner import Runner
from tercet.utils.generation.actor import Actor
from tercet.utils.generation.decoder import Size
from tercet.utils.generation.draw import Rule
from tercet.utils.generation.sampler import Sampler
from tercet.utils.log import say, warn
from tercet.utils.models.head import Distribution
from tercet.utils.models.loading import choose_dtype
from tercet.utils.models.networks import Policy
from tercet.utils.options.flags import ModelOptions
from tercet.utils.options.stored import policy_in
from tercet.utils.run.dry_run import tally_lines
from tercet.utils.run.memory.estimate import MOST_ROWS, cache_room
from tercet.utils.run.memory.load import capacity
from tercet.utils.tokens.contract import Contract, settle_contract

ROWS_ON_A_CPU, PLAIN_ROWS = 128, 16


class Answerer:
    def __init__(
        self,
        path: str,
        flags: InferenceFlags,
        load: Callable[[Contract, Encoding], Splits],
        limit: tuple[str, int | None],
    ) -> None:
        """`load` gives the prompts as held-out rows. `limit` is the flag for an answer's length, and its value."""
        self.flags, self.spec = flags, open_model(policy_in(path), flags)
        self.spec.require_causal("a model that answers")
        self.contract = settle_contract(self.spec.path, flags, flags.objective)
        options = ModelOptions(zero_stage=flags.zero_stage, four_bit=flags.load_in_4bit).frozen(offload=False)
        self.scorers = Scorers(flags, self.contract, lambda it: open_model(it, flags), options)
        actor = Role(self.spec, Policy, "language", self.contract, options, choose_dtype(flags))
        self.roles = {"actor": actor, **self.scorers.roles}
        specs, limits = [role.spec for role in self.roles.values()], (flags.max_prompt_seq_len, limit[1])
        load_own = partial(load_tasks, partial(load, self.contract), self.scorers)
        splits, self.limits = load_prompts(load_own, specs, limits, self.scorers.toolbox, limit[0])
        self.prompts, self.limit = splits.held_out, self.limits.answer
        say("\n".join(line for tally in splits.tallies for line in tally_lines(tally)))
        for tally in splits.tallies:
            for warning in tally.warnings:
                warn(warning)
        self.scorers.settle(splits, flags)
        limit_prompts(self.scorers.toolbox, flags.max_prompt_seq_len, self.limits)
        self.scorers.try_on(self.prompts.records([0])[0])
        if limit[1] is None and shows_reasoning(self.contract, flags.template_kwargs):
            self.limit = self.limits.raised_for_reasoning(self._fits, bool(flags.environment))

    def _fits(self, answer_limit: int) -> bool:
        length = self.limits.prompt + answer_limit
        return cache_room(list(self.roles.values()), self.flags, self.rows, length) >= FEWEST_AT_ONCE * length

    @property
    def fits_unsharded(self) -> bool:
        """Whether whole copies of its models would leave half of a device free."""
        weights = sum(role.anatomy.total * role.dtype.itemsize for role in self.roles.values())
        return weights < capacity(self.flags, distributed.available_memory()) / 2

    @property
    def identity(self) -> dict[str, object]:
        """All that decides its answers and their scores."""
        return {
            **{f"--{name}": value for name, value in self.flags.decisive().items()},
            **{f"weights of the {name}": role.spec.fingerprint for name, role in self.roles.items()},
            **{"--dtype": str(self.roles["actor"].dtype), "end token": self.contract.end_token},
            "data (the files, or a flag that selects or encodes rows)": self.prompts.fingerprint,
            **self.scorers.identity,
        }

    @property
    def rows(self) -> int:
        """Answers at once, on one rank."""
        usual = MOST_ROWS if hardware.current().is_gpu else ROWS_ON_A_CPU
        return self.flags.per_device_generation_batch_size or usual

    @contextmanager
    def loaded(self, copies: int) -> Iterator[tuple[Rollouts, Rewards]]:
        flags, length = self.flags, int(self.prompts.lengths.max()) + self.limit
        limit_prompts(self.scorers.toolbox, flags.max_prompt_seq_len, replace(self.limits, answer=self.limit))
        say(f"Answers may have up to {self.limit} tokens.")
        rows = min(self.rows, len(self.prompts) * copies)
        tokens = cache_room(list(self.roles.values()), flags, rows, length)
        with ExitStack() as held:
            runners = {name: held.enter_context(closing(Runner(name, it, flags))) for name, it in self.roles.items()}
            distribution = Distribution(flags.temperature or 1.0, len(self.contract.tokenizer))
            runners["actor"].network.answer_room = self.limit
            size = Size(rows, token_budget(flags), length, tokens, grouped=copies > 1)
            rule = Rule.of(self.contract, distribution, flags.stop_strings)
            plain_rows = flags.per_device_generation_batch_size or PLAIN_ROWS
            sampler = Sampler(rule, size, keep_cache=True, plain_rows=plain_rows)
            actor = Actor(runners["actor"], sampler, self.prompts.take([0])[0][0].ids)
            yield (
                Rollouts(actor, self.contract, self.limit, flags.seed, self.scorers.toolbox),
                Rewards(self.scorers, runners),
            )
