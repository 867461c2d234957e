"""A network on its device, sharded or not, evaluated on all ranks at once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tercet.utils import distributed
from tercet.utils.batch import Batch, Floats, Row, Sample, token_count
from tercet.utils.engine import backend
from tercet.utils.engine.balancing import micro_batches, shared_out, token_budget
from tercet.utils.engine.role import Role
from tercet.utils.engine.settings import deepspeed_settings
from tercet.utils.log import progress, say
from tercet.utils.models.networks import Network
from tercet.utils.models.verify import choose_path
from tercet.utils.options.flags import DataFlags

FILLER = Sample.of([0], [0])  # what a rank runs when it has no rows but the others do


class Runner:
    def __init__(self, name: str, role: Role, flags: DataFlags) -> None:
        self.name, self.role, self.flags = name, role, flags
        self.flops = 0.0  # of the model's own arithmetic on this rank, for the utilisation figure
        self.network = role.load(flags.seed)
        self.network.sharded = role.options.zero_stage == 3
        self.model = self._start(self.network)
        self.network.eval()
        objection = choose_path(self.network, self.recover)
        self.announce(f"plain path, because {objection}" if objection else "fast path")

    def announce(self, path: str) -> None:
        say(f"{self.name} ({self.role.spec.path}): {path}")

    def recover(self) -> None:
        """Be usable again after a forward pass that raised."""
        if self.network.sharded:
            backend.recover(self.model)

    def _start(self, network: Network) -> Any:
        if network.sharded:
            return backend.initialize(network, deepspeed_settings(self.role, self.flags))
        return network.to(distributed.device())

    def map(self, rows: Sequence[Row]) -> list[Floats]:
        """The network's output for each sample of rows that every rank has."""
        return shared_out(rows, self.map_own)

    @torch.no_grad()
    def map_own(self, rows: Sequence[Row]) -> list[Floats]:
        """The same for rows that only this rank has. All ranks must call this together."""
        self.network.eval()
        self.count_work(rows, passes=1)
        outputs = []
        with progress("Scoring", len(rows)) as update:
            for indices, batch in self._batches(rows, self.flags.per_device_eval_batch_size, self.network.sharded):
                output = self.model(batch)
                if indices:
                    outputs.append(output)
                    update(indices[-1] + 1, "")
        values = torch.cat(outputs).cpu().numpy() if outputs else np.zeros(0)
        ends = np.cumsum([np.count_nonzero(sample.mask) for row in rows for sample in row], dtype=int)
        return np.split(values, ends)[:-1] if self.network.per_token else list(values)

    def count_work(self, rows: Sequence[Row], passes: int) -> None:
        anatomy = self.role.anatomy
        samples = (sample for row in rows for sample in row)
        self.flops += 2.0 * passes * sum(anatomy.body * len(it) + anatomy.head * int(it.mask.sum()) for it in samples)

    def close(self) -> None:
        if self.model is not self.network:
            backend.destroy(self.model)

    def _batches(self, rows: Sequence[Row], most_rows: int, in_step: bool) -> Iterator[tuple[list[int], Batch]]:
        """`in_step`, every rank gets equally many, of which some may have no rows."""
        padded = not self.network.can.packs
        costs = [len(row) * max(map(len, row)) if padded else token_count(row) for row in rows]
        plan = micro_batches(costs, most_rows, token_budget(self.flags), padded)
        for indices in plan + [[]] * (distributed.largest(len(plan)) - len(plan) if in_step else 0):
            samples = [sample for index in indices for sample in rows[index]]
            yield indices, self.network.pack(samples or [FILLER])
