"""Which requests decode, which wait and which are paused."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from tercet.utils.generation.decoder import Decoder
from tercet.utils.generation.draw import Request, Rule
from tercet.utils.generation.jobs import NO_SEAT, Job, Stretch
from tercet.utils.generation.spaces import seat

STEPS_TO_ADMIT = 128  # for which all must have room, or a newcomer would soon be pushed out again


class Schedule:
    """A job pauses at a stop token or its limit. It keeps its cache until it is released, or the room is needed."""

    def __init__(self, decoder: Decoder, rule: Rule) -> None:
        self.decoder, self.space, self.rule = decoder, decoder.space, rule
        self.live: list[Job] = []  # the oldest first
        self.waiting: deque[Job] = deque()
        self._parked: dict[Job, None] = {}  # not live, but in the cache

    @property
    def busy(self) -> bool:
        return bool(self.live or self.waiting)

    def submit(self, requests: Sequence[Request]) -> list[Job]:
        jobs, prompts = [], dict[tuple[int, ...], Stretch]()
        for request in requests:
            ids, horizon = request.prompt.tolist(), self.decoder.horizon(request)
            jobs.append(job := Job(request, ids, len(ids) + request.limit, horizon, drawn=request.drawn))
            if self.space.shares:
                job.split, job.shared = len(ids) - 1, prompts.setdefault((horizon, *ids), job.shared)
        self._enqueue(jobs)
        return jobs

    def pause(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.live:
            self._park(job)

    def resume(self, job: Job, limit: int, ids: Sequence[int] = ()) -> None:
        """Start another turn of a paused job, after `ids`. Its draws go on where they were."""
        job.ids += ids
        job.end, job.log_probs, job.stopped = len(job.ids) + limit, [], False
        self._enqueue([job])

    def release(self, job: Job) -> None:
        """For a paused job that will not go on."""
        self._parked.pop(job, None)
        job.forget()

    def advance(self) -> list[Job]:
        """Decode a few steps, with one wait for the device. Returns the jobs that have paused."""
        self._choose()
        steps = min(self.decoder.steps, max(job.end - len(job.ids) for job in self.live))
        seats = {job: job.seat for job in self.live if job.own.size}
        seat(self.live, range(len(self.live)))
        moves = self.space.place(self.live, list(self._parked), self.decoder.steps)
        reseated = [(old, job.seat, 1) for job, old in seats.items() if old not in (job.seat, NO_SEAT)]
        self.decoder.cache.move(moves, reseated)
        seated = sorted(self.live, key=lambda job: job.seat)
        self.decoder.read([job for job in self.live if job not in seats or job.cached < len(job.ids) - 1])
        drawn = zip(seated, *self.decoder.decode(seated, steps), strict=True)
        paused = [job for job, ids, log_probs in drawn if job.extend(ids, log_probs, self.rule)]
        for job in paused:
            self._park(job)
        return paused

    def _enqueue(self, jobs: Sequence[Job]) -> None:
        if any(job.end > self.decoder.size.length for job in jobs):
            raise ValueError(f"This sampler was opened for sequences of up to {self.decoder.size.length} tokens.")
        self.waiting.extend(jobs)

    def _park(self, job: Job) -> None:
        self.live.remove(job)
        if self.decoder.is_recurrent:  # its state has run on past the end of the turn
            job.forget()
        else:
            job.seat, self._parked[job] = NO_SEAT, None

    def _choose(self) -> None:
        """When room runs out, the paused jobs lose theirs first, and then the youngest."""
        live, rows, steps = self.live, self.space.rows, self.decoder.steps
        if (count := self.space.most(live, steps)) < len(live):
            while len(live) > count:
                live[-1].forget()
                self.waiting.appendleft(live.pop())
        elif self.waiting and (len(live) + len(self.waiting) <= rows or len(live) <= rows * 3 // 4):
            # Reading prompts is worth its cost only for several.
            count = self.space.most([*live, *islice(self.waiting, rows - len(live))], STEPS_TO_ADMIT)
            while len(live) < count:
                live.append(self.waiting.popleft())
                self._parked.pop(live[-1], None)
        held = [*live, *self._parked]
        for job in held[self.space.most(held, steps) :]:
            self.release(job)
