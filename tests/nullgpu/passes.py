"""Forward and backward passes. Of many micro-batches only a few run, the largest among them, and stand for all."""

from contextlib import contextmanager

import numpy as np

from tercet.utils.batch import Batch
from tercet.utils.engine import runner
from tercet.utils.engine.trainer import Trainer
from tests.nullgpu.meter import COMMUNICATION, OPTIMIZER, TRANSFERS
from tests.nullgpu.patching import around

MOST_THAT_RUN = 4
ALIKE = 1.1  # the largest micro-batch over the smallest


def install(meter):
    tokens = {"planned": 0, "run": 0}

    @contextmanager
    def standing_for_all(communicates_once=False):
        tokens.update(planned=0, run=0)
        with meter.recording_a_part() as costs:
            yield
        if communicates_once:
            meter.costs.seconds[COMMUNICATION] += costs.seconds.pop(COMMUNICATION, 0.0)
        meter.costs.add(costs, tokens["planned"] / tokens["run"] if tokens["run"] else 1)

    def only_a_few(row_tokens, *limits, plan=runner.micro_batches):
        def size(rows):
            return sum(row_tokens[row] for row in rows)

        batches = chosen = plan(row_tokens, *limits)
        if len(batches) > MOST_THAT_RUN:
            ordered = sorted(batches, key=size)
            count = MOST_THAT_RUN if meter.is_recording and size(ordered[-1]) > ALIKE * size(ordered[0]) else 2
            chosen = [ordered[round(at)] for at in np.linspace(0, len(ordered) - 1, count)]
        tokens["planned"] += sum(map(size, batches))
        tokens["run"] += sum(map(size, chosen))
        return chosen

    runner.micro_batches = only_a_few  # here alone: the memory estimate must see all

    @around(runner.Runner, "map_own")
    def scoring(score, self, rows):
        with standing_for_all():
            outputs = score(self, rows)
        samples = [sample for row in rows for sample in row]
        return [np.zeros(it.mask.sum() if self.network.per_token else len(outputs[0]), np.float32) for it in samples]

    @around(Trainer, "accumulate")
    def training(accumulate, self, *args, **kwargs):
        with standing_for_all(communicates_once=self.role.options.zero_stage < 2):
            accumulate(self, *args, **kwargs)

    @around(Trainer, "step")
    def optimising(step, *args):
        with meter.recording_a_part() as costs:
            found = step(*args)
        on_the_device = sum(costs.seconds.pop(kind) for kind in costs.seconds.keys() - set(TRANSFERS))
        costs.seconds[OPTIMIZER] = on_the_device
        meter.costs.add(costs)
        return found

    @around(Batch, "__init__")
    def noting_lengths(build, batch, **fields):
        build(batch, **fields)
        if batch.offsets.is_cuda:
            meter.note_lengths(batch.offsets, batch.own_lengths, batch.lengths)
