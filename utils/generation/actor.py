"""A runner's policy with the sampler through which it answers: as it is, as a whole copy, or as a team's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tercet.utils import distributed
from tercet.utils.batch import Ints
from tercet.utils.engine.runner import Runner
from tercet.utils.engine.trainer import Trainer
from tercet.utils.generation.check import check_decoding, settle_decoding
from tercet.utils.generation.draw import Answer, Request, needs
from tercet.utils.generation.sampler import Sampler
from tercet.utils.generation.schedule import Schedule
from tercet.utils.log import warn
from tercet.utils.models.networks import Network, Policy
from tercet.utils.models.tensor_parallel import Team


class Actor:
    """All ranks must make and use theirs together."""

    def __init__(
        self, runner: Runner, sampler: Sampler, probe: Ints, gathers: bool = False, team: Team | None = None
    ) -> None:
        """Decoding is checked on the prompt `probe`. If it `gathers`, a copy of the trained policy answers."""
        self.runner, self.sampler, self.gathers, self.team = runner, sampler, gathers, team
        self._replica: Network | None = None  # where it is kept
        assert isinstance(runner.network, Policy)
        if fault := settle_decoding(runner.network, partial(self._decoding_fault, probe)):
            runner.announce(f"runs packed, but generates on the plain path, because {fault}")

    @property
    def pauses(self) -> bool:
        """Whether an answer can wait in the cache while others go on."""
        return self.runner.network.can.decodes and self.team is None

    @contextmanager
    def sampling(self) -> Iterator[Callable[[Sequence[Request]], list[Answer]]]:
        """Yield what answers requests, for as long as the weights stay the same."""
        yield partial(self._sample, self._policy())
        self.sampler.agree_on_graphs()

    @contextmanager
    def scheduling(self, requests: Sequence[Request]) -> Iterator[Schedule]:
        """The same for an actor that `pauses`."""
        with self.sampler.open(self._policy(), *needs(requests)) as schedule:
            yield schedule
        self.sampler.agree_on_graphs()

    def _sample(self, policy: Policy, requests: Sequence[Request]) -> list[Answer]:
        """A team answers the requests of all its members together, and each keeps its own answers."""
        each, place = (self.team.share(requests), self.team.place) if self.team else ([requests], 0)
        answers = self.sampler.sample(policy, [request for theirs in each for request in theirs])
        return answers[sum(map(len, each[:place])) :][: len(requests)]

    def _decoding_fault(self, probe: Ints) -> str | None:
        assert isinstance(self.runner.network, Policy)
        fault = check_decoding(self.sampler, self._policy(), self.runner.network, probe, self.runner.recover)
        if fault is None or self.team is None:
            return fault
        warn(f"Decoding without tensor parallelism, because {fault}.")
        size = self.sampler.size
        tokens = size.tokens and size.tokens // self.team.size
        self.sampler.size = replace(size, rows=size.rows // self.team.size, tokens=tokens)
        self.team, self.gathers = None, False
        return self._decoding_fault(probe)

    def _policy(self) -> Policy:
        policy, runner = self._replica, self.runner
        if self.gathers and isinstance(runner, Trainer):
            if policy:
                runner.refill(policy)
                policy.take_path_of(runner.network)
            else:
                policy = runner.replica(distributed.device(), team=self.team)
                self._replica = policy if self.sampler.keep_cache else None
        policy = policy or runner.network
        assert isinstance(policy, Policy)
        return policy
