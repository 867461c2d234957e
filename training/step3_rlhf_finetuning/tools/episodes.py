"""An answer of several turns. Sampled ids are never encoded again, and only they are actions."""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import replace

import numpy as np

from tercet.training.step3_rlhf_finetuning.time_limit import time_limit
from tercet.training.step3_rlhf_finetuning.tools.desk import Desk
from tercet.training.step3_rlhf_finetuning.tools.toolbox import Result, Toolbox
from tercet.training.step3_rlhf_finetuning.trajectory import ToolUse, Trajectory
from tercet.utils import distributed
from tercet.utils.batch import Sample
from tercet.utils.data.conversation import UnusableError
from tercet.utils.data.records import Record
from tercet.utils.errors import TercetError
from tercet.utils.generation.actor import Actor
from tercet.utils.generation.draw import Answer, Request
from tercet.utils.generation.jobs import Job
from tercet.utils.tokens.templates import Message

PATIENT_SECONDS, PATIENT_SHARE = 1.0, 0.1  # of a rollout's time, for which decoding waits for calls that it has started

Calling = Future[list[Result]]


class Episode:
    def __init__(self, toolbox: Toolbox, desk: Desk, record: Record, request: Request) -> None:
        self.toolbox, self.desk, self.record, self._first = toolbox, desk, record, request
        self.ids: list[int] = request.prompt.tolist()
        if desk.observation:
            self.record, self.ids = toolbox.observed(record, desk.observation)
        self.end = len(self.ids) + request.limit
        self.mask, self.log_probs = [False] * len(self.ids), list[float]()
        self.messages: list[Message] = []
        self.turns, self.stopped, self.use = 0, False, ToolUse(desk.environment)
        self.in_opened_reasoning = False

    @property
    def request(self) -> Request:
        """For its next turn."""
        return replace(
            self._first, prompt=np.array(self.ids), limit=self.end - len(self.ids), drawn=len(self.log_probs)
        )

    def take(self, answer: Answer) -> Calling | None:
        """Add a turn, and start its calls unless the answer ends here."""
        ids = answer.ids.tolist()
        parsed = self.toolbox.parser.parse(ids, self.ids, with_calls=answer.stopped)
        calls, self.in_opened_reasoning = parsed.calls, parsed.in_opened_reasoning
        self._add(ids, [parsed.message], acted=True)
        self.log_probs += answer.log_probs.tolist()
        self.turns, self.stopped = self.turns + 1, answer.stopped and not calls
        return self.toolbox.call(self.desk, calls) if calls and self.turns < self.toolbox.flags.max_turns else None

    def follow(self, results: Sequence[Result]) -> list[int]:
        """Add the results, and return their ids. Where they leave no room for another turn, the answer ends without."""
        messages, form = [result.message for result in results], self.toolbox.form
        self.use.calls += len(results)
        self.use.errors += [result.message["content"] for result in results if result.failed]
        assert form is not None
        try:
            ids = form.results(self.record.conversation, self.messages[-1], messages)
        except UnusableError:  # the model has written a call that the template cannot
            return []
        if self.ids[-1] in self.toolbox.contract.stop_ids:  # after a stop string, the turn is still to be closed
            ids = ids[1:]
        if len(self.ids) + len(ids) >= self.end:
            return []
        self._add(ids, messages, acted=False)
        return ids

    def trajectory(self) -> Trajectory:
        sample, log_probs = Sample(np.array(self.ids), np.array(self.mask)), np.array(self.log_probs, dtype=np.float32)
        return Trajectory(
            self.record, sample, log_probs, self.messages, self.stopped, self.use, self.in_opened_reasoning
        )

    def _add(self, ids: list[int], messages: list[Message], acted: bool) -> None:
        self.ids += ids
        self.mask += [acted] * len(ids)
        self.messages += messages


def play(episodes: Sequence[Episode], actor: Actor) -> None:
    """A rank that has to give up waiting first lets the others finish. Then all raise, and so can save."""
    failure = (_side_by_side if actor.pauses else _in_rounds)(episodes, actor)

    def report() -> None:
        if failure:
            raise failure

    distributed.together(report)


def _side_by_side(episodes: Sequence[Episode], actor: Actor) -> TercetError | None:
    """An answer waits in the cache for its calls, and the others go on.

    Quick calls are waited for. Then batches do not depend on timing, and neither does rounding.
    """
    started, waited, failure = time.monotonic(), 0.0, None
    with actor.scheduling(requests := [it.request for it in episodes]) as schedule:
        owners = dict(zip(schedule.submit(requests), episodes, strict=True))
        calling: dict[Job, Calling] = {}
        while schedule.busy or calling:
            if not schedule.busy and (failure := _wait(calling.values(), FIRST_COMPLETED, episodes[0].toolbox)):
                break
            paused = {job: owners[job].take(job.answer) for job in (schedule.advance() if schedule.busy else ())}
            calling |= (new := {job: calls for job, calls in paused.items() if calls})
            now = time.monotonic()
            wait(new.values(), PATIENT_SECONDS + PATIENT_SHARE * (now - started) - waited)
            waited += time.monotonic() - now
            for job in [job for job in paused if job not in new]:
                schedule.release(job)
            for job in [job for job, calls in calling.items() if calls.done()]:
                if ids := owners[job].follow(calling.pop(job).result()):
                    schedule.resume(job, owners[job].end - len(owners[job].ids), ids)
                else:
                    schedule.release(job)
    return failure


def _in_rounds(episodes: Sequence[Episode], actor: Actor) -> TercetError | None:
    """All take a turn, and then all calls run. Each turn reads its context again."""
    failure = None
    with actor.sampling() as sample:
        while distributed.largest(len(episodes)):
            answers = sample([it.request for it in episodes])
            calling = {it: calls for it, answer in zip(episodes, answers, strict=True) if (calls := it.take(answer))}
            if calling and (failure := _wait(calling.values(), ALL_COMPLETED, episodes[0].toolbox)):
                calling = {}
            episodes = [it for it, calls in calling.items() if it.follow(calls.result())]
    return failure


def _wait(calling: Collection[Calling], until: str, toolbox: Toolbox) -> TercetError | None:
    """A call has its own limit. This one is for a request to stop, or an `async` tool that blocks the event loop."""
    try:
        with time_limit("A tool", toolbox.flags.reward_timeout + toolbox.flags.tool_timeout):
            wait(calling, return_when=until)
    except TercetError as error:
        for calls in calling:
            calls.cancel()
        return error
    return None
