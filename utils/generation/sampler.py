"""The sampler: a cache and graphs that last from call to call, and the fastest way in which a policy can use them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from tercet.utils import distributed, hardware
from tercet.utils.batch import Batch, Sample
from tercet.utils.errors import first_line
from tercet.utils.generation.decoder import Decoder, Size
from tercet.utils.generation.draw import Answer, Request, Rule, needs
from tercet.utils.generation.fusion import fusing
from tercet.utils.generation.graphs import Graphs
from tercet.utils.generation.plain import sample_plainly
from tercet.utils.generation.schedule import Schedule
from tercet.utils.log import warn
from tercet.utils.models.networks import Policy
from tercet.utils.models.spec import positions_of

MEANS = SHARING, FUSING, GRAPHS = "shared prompts", "compiled layers", "CUDA graphs"
_IDLE = Request(np.zeros(1, dtype=np.int64), limit=1, seed=0)


class Sampler:
    def __init__(self, rule: Rule, size: Size, keep_cache: bool = False, plain_rows: int | None = None) -> None:
        """`size` grows to suit longer requests. transformers' `generate` gets `plain_rows` at a time."""
        self.rule, self.size, self.keep_cache, self.plain_rows = rule, size, keep_cache, plain_rows or size.rows
        self.given_up: set[str] = set()
        self._watcher: Callable[[float], None] | None = None
        self._decoder: Decoder | None = None
        self._addresses: list[int] = []
        self._failures: dict[str, str] = {}

    @torch.no_grad()
    def sample(self, policy: Policy, requests: Sequence[Request]) -> list[Answer]:
        """This rank's answers. If the policy is sharded, all ranks must call this together."""
        if not policy.can.decodes:
            with policy.eval().plainly():
                return self._sample_plainly(policy, requests)
        with self.open(policy, *needs(requests)) as schedule:
            # Where some must wait, prompts of one length go together, as every slot is read as far as the fullest.
            waits = len(requests) > schedule.space.rows
            order = sorted(range(len(requests)), key=lambda at: len(requests[at].prompt) * waits)
            jobs = dict(zip(order, schedule.submit([requests[at] for at in order]), strict=True))
            while schedule.busy:
                for job in schedule.advance():
                    schedule.release(job)
                if self._watcher and (answered := len(jobs) - len(schedule.live) - len(schedule.waiting)):
                    self._watcher(answered / len(jobs))
        return [jobs[at].answer for at in range(len(jobs))]

    @contextmanager
    def open(self, policy: Policy, length: int, ranked: int = 0, rows: int | None = None) -> Iterator[Schedule]:
        """For requests that come, pause and go on while the weights stay the same."""
        with torch.no_grad():
            yield Schedule(self._prepare(policy.eval(), length, ranked, rows or self.size.rows), self.rule)
            while policy.sharded and distributed.largest(0):  # keep serving shards to the ranks that still decode
                batch = Batch.pack([Sample.of(_IDLE.prompt)], distributed.device())
                policy(policy.feed(batch, batch.last))
        if not self.keep_cache:
            self._decoder = None

    @contextmanager
    def watched(self, watcher: Callable[[float], None]) -> Iterator[None]:
        """`watcher` hears which share of a call's requests is answered."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def agree_on_graphs(self) -> None:
        """What has failed on any rank is given up on all, which must call this together."""
        for failures in distributed.gather(self._failures) if GRAPHS not in self.given_up else ():
            for means in failures.keys() - self.given_up:
                self.give_up(means, failures[means])

    def give_up(self, means: str, reason: str) -> None:
        warn(f"Decoding without {means}: {reason}")
        self.given_up.add(means)
        self._decoder = None

    def means(self, policy: Policy) -> list[str]:
        """Those that it uses of the ways to be faster on a GPU."""
        device, switch = hardware.current(), policy.boundaries.rope_switch
        if not (isinstance(device, hardware.Gpu) and device.has_flash(policy.model.dtype)):
            return []
        lost = self.given_up | self._failures.keys()
        # Past the switch, a step looks at each row's length on the host.
        fixed = policy.can.captures and not policy.sharded and not (switch and self.size.length > switch)
        replays = fixed and GRAPHS not in lost
        wanted = {SHARING: self.size.grouped, FUSING: replays and device.compiles, GRAPHS: replays}
        return [means for means in wanted if wanted[means] and means not in lost]

    def _prepare(self, policy: Policy, length: int, ranked: int, rows: int) -> Decoder:
        """A decoder that is not kept has no more rows than its one call needs."""
        length = length + -length % 64 if length > self.size.length else self.size.length
        self.size = replace(self.size, length=length, ranked=max(ranked, self.size.ranked))
        rows = self.size.rows if self.keep_cache else min(rows, self.size.rows)
        size = replace(self.size, rows=rows, grouped=SHARING in self.means(policy))
        addresses = [weight.data_ptr() for weight in policy.parameters()]  # a graph holds these
        if self._decoder is None or self._decoder.size != size or addresses != self._addresses:
            self._decoder = None  # free the old cache first
            hardware.current().release_unused()
            self._decoder, self._addresses = Decoder(policy, self.rule, size, distributed.device()), addresses
            self._capture(self._decoder)
        self._decoder.policy = policy
        return self._decoder

    def _capture(self, decoder: Decoder) -> None:
        """All graphs at once, on empty rows. A fault of the step itself comes again when it runs eagerly."""
        gpu = hardware.current()
        while decoder.run is None and GRAPHS in (means := self.means(decoder.policy)):
            assert isinstance(gpu, hardware.Gpu)
            decoder.load([])
            try:
                with decoder.policy.for_graphs(gpu), fusing(decoder.policy.body) if FUSING in means else nullcontext():
                    decoder.run = Graphs(gpu, decoder.step, decoder.space.rows)
            except RuntimeError as error:
                self._failures[FUSING if FUSING in means else GRAPHS] = first_line(error)

    def _sample_plainly(self, policy: Policy, requests: Sequence[Request]) -> list[Answer]:
        count = distributed.largest(len(requests)) if policy.sharded else len(requests)
        # All rows of a batch decode as far as the highest limit, which in later turns may pass the model's positions.
        reach = max((len(it.prompt) for it in requests), default=0) + max((it.limit for it in requests), default=0)
        uneven = int(reach > (positions_of(policy.model.config) or reach))
        uneven = distributed.largest(uneven) if policy.sharded else uneven
        size = self.plain_rows if policy.can.pads_prompts and not uneven else 1
        rounds = (requests[start : start + size] for start in range(0, count, size))
        return [answer for part in rounds for answer in sample_plainly(policy, part or [_IDLE], self.rule)[: len(part)]]
