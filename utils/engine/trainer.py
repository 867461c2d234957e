"""A trained network in its DeepSpeed engine. An update depends on the global batch alone."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tercet.utils import distributed
from tercet.utils.batch import Batch, Row
from tercet.utils.engine import backend
from tercet.utils.engine.balancing import own_share
from tercet.utils.engine.role import Role
from tercet.utils.engine.runner import FILLER, Runner
from tercet.utils.engine.settings import deepspeed_settings
from tercet.utils.errors import TercetError
from tercet.utils.log import warn
from tercet.utils.models.experts import balancing_loss, routing
from tercet.utils.models.export import export_noise, write_model
from tercet.utils.models.networks import Network
from tercet.utils.models.rounding import round_stochastically
from tercet.utils.models.tensor_parallel import Team
from tercet.utils.options.flags import TrainFlags

Loss = Callable[[Tensor, Batch, list[int]], Mapping[str, Tensor]]
"""From the network's output on a micro-batch, and which rows those are, to that micro-batch's share of each metric.

Shares add up over micro-batches and ranks, so divide by counts of the global batch. "loss" is minimised.
"""


@dataclass(frozen=True)
class Work:
    rows: Sequence[Row]  # this rank's
    loss: Loss
    arguments: tuple[Any, ...] = ()  # for the network, after the batch
    by_token: bool = False  # whether the loss is a sum of terms that each depend on one output


def likelihood(rows: Sequence[Row], weight: float = 1.0, name: str = "loss", arguments: tuple[Any, ...] = ()) -> Work:
    """The language-model loss: the mean negative log-probability of the masked tokens of rows that every rank has."""
    tokens = sum(int(sample.mask.sum()) for row in rows for sample in row)

    def loss(log_probs: Tensor, *_: object) -> dict[str, Tensor]:
        share = -log_probs.sum() / tokens
        return {name: share, "loss": weight * share}

    return Work([rows[index] for index in own_share(rows)], loss, arguments, by_token=True)


class Trainer(Runner):
    flags: TrainFlags

    def __init__(self, name: str, role: Role, flags: TrainFlags, micro_batch_rows: int) -> None:
        self.micro_batch_rows = micro_batch_rows
        self.applied = self.skipped = self.skipped_in_a_row = 0
        self.stepping = False
        self._shares: list[tuple[str, Tensor]] = []
        super().__init__(name, role, flags)

    def _start(self, network: Network) -> Any:
        options = self.role.options
        self._skeleton = _without_weights(network)  # before DeepSpeed adds its hooks
        self.weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.peak_rate = options.lora_learning_rate if options.lora_dim else options.learning_rate
        groups: list[dict[str, Any]] = [
            {"params": [it for it in self.weights.values() if it.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [it for it in self.weights.values() if it.ndim <= 1], "weight_decay": 0.0},
        ]
        settings = deepspeed_settings(self.role, self.flags)
        adam = {"lr": 0.0, "betas": self.flags.adam_betas, "eps": self.flags.adam_epsilon}
        on_nvme = settings["zero_optimization"].get("offload_optimizer", {}).get("device") == "nvme"
        groups = [group for group in groups if group["params"]]
        self._adam = backend.cpu_adam(groups, **adam) if on_nvme else torch.optim.AdamW(groups, fused=True, **adam)  # type: ignore[arg-type]
        engine = backend.initialize(network, settings, self._adam)
        if engine.optimizer is self._adam:
            self._adam.register_step_pre_hook(self._drop_non_finite_gradients)
        self.optimizer_state = backend.OptimizerState(engine, self._adam)
        return engine

    def update(self, work: Sequence[Work], rate_factor: float) -> dict[str, float]:
        self.accumulate(work, final=True)
        return self.step(rate_factor)

    def accumulate(self, work: Sequence[Work], final: bool) -> None:
        """Add up gradients. Unless `final`, `conclude` must follow."""
        self.network.train()
        batches = [(part, *batch) for part in work for batch in self._batches(part.rows, self.micro_batch_rows, True)]
        batches = batches or [(work[0], [], self.network.pack([FILLER]))]  # Adam also steps on a gradient of zero
        counts = self._routing_counts(batches) if self.network.balancing_weight else None
        chosen = self.role.anatomy.experts_per_token
        for number, (part, indices, batch) in enumerate(batches, 1):
            self.model.set_gradient_accumulation_boundary(final and number == len(batches))
            with self._foreseeing(part, batch, indices), self._watching_routers() as logits:
                output = self.model(batch, *part.arguments)
            shares = part.loss(output, batch, indices) if indices else {"loss": output.sum() * 0}
            loss = shares["loss"]
            if counts is not None:
                balance = balancing_loss(counts, routing(logits, chosen)[1], chosen) * bool(indices)
                shares, loss = {**shares, "balancing_loss": balance}, loss + self.network.balancing_weight * balance
            distributed.milestones.reach()
            self.model.backward(loss * distributed.world_size())  # DeepSpeed averages over ranks
            self._shares += [(name, share.detach()) for name, share in shares.items()]
        for part in work:
            self.count_work(part.rows, passes=2 if self.network.adapter else 3)

    @contextmanager
    def _foreseeing(self, part: Work, batch: Batch, indices: list[int]) -> Iterator[None]:
        """Let the head ask for the loss's gradient before all outputs exist. Unscaled, fp16 would underflow."""

        @torch.enable_grad()
        def slopes(outputs: Tensor, span: slice) -> Tensor:
            whole = nn.functional.pad(outputs, (span.start, len(batch.targets) - span.stop)).requires_grad_()
            return torch.autograd.grad(part.loss(whole, batch, indices)["loss"], whole)[0][span]

        vars(self.network)["slopes"] = slopes if part.by_token and self.role.dtype != torch.float16 else None
        try:
            yield
        finally:
            del self.network.slopes

    @torch.no_grad()
    def _routing_counts(self, batches: Sequence[tuple[Work, list[int], Batch]]) -> Tensor:
        """How often the whole batch chooses each expert. It costs a pass, but then the split changes nothing."""
        each = []
        for part, indices, batch in batches:
            with self._watching_routers() as logits:
                self.model(batch, *part.arguments)
            each.append(routing(logits, self.role.anatomy.experts_per_token)[0] * bool(indices))
        counts = torch.stack(each).sum(0)
        return counts.new_tensor(distributed.total(counts.tolist()))

    @contextmanager
    def _watching_routers(self) -> Iterator[list[Tensor]]:
        """Yield a list that gets each layer's router logits, if the model balances its experts."""
        logits: list[Tensor] = []
        self.network.router_logits = logits if self.network.balancing_weight else None
        try:
            yield logits
        finally:
            self.network.router_logits = None

    def conclude(self, spoil: bool = False) -> None:
        """End accumulation by adding zero to the gradients, or with `spoil` NaN, which makes the step a skip."""
        self.network.train()
        self.model.set_gradient_accumulation_boundary(True)
        output = self.model(Batch.pack([FILLER], distributed.device()))
        self.model.backward(output.sum() * (math.nan if spoil else 0.0))

    def step(self, rate_factor: float) -> dict[str, float]:
        for group in self.model.optimizer.param_groups:
            group["lr"] = self.peak_rate * rate_factor
        distributed.milestones.reach()
        self.stepping = True
        self.model.step()
        norm = float(self.model.get_global_grad_norm()) if self.model.was_step_applied() else math.nan
        self.stepping = False
        self._count(applied=math.isfinite(norm))
        totals: dict[str, float] = defaultdict(float)
        shares, self._shares = self._shares, []
        values = torch.stack([share.float() for _, share in shares]).tolist() if shares else []  # in one wait
        mine = [(name, value) for (name, _), value in zip(shares, values, strict=True)]
        for name, value in chain.from_iterable(distributed.gather(mine)):
            totals[name] += value
        return {"loss": 0.0, **totals, "grad_norm": norm, "learning_rate": self.peak_rate * rate_factor}

    @contextmanager
    def watching_gradients(self) -> Iterator[list[Tensor]]:
        """Yield a list that gets, for each gradient computed on this rank, whether it is finite."""
        finite: list[Tensor] = []
        hooks = [it.register_hook(lambda grad: finite.append(grad.isfinite().all())) for it in self.weights.values()]
        try:
            yield finite
        finally:
            for hook in hooks:
                hook.remove()

    def replica(
        self, device: torch.device | None, instead: Callable[[str], Tensor] | None = None, team: Team | None = None
    ) -> Network | None:
        """An unsharded copy, gathered a tensor at a time. Ranks that pass no device only help gather.

        `instead` gives other values for the trained weights. In a `team`, each rank keeps only its slice.
        """
        replica = copy.deepcopy(self._skeleton) if device else None
        for name, weight in self.network.named_parameters():
            value = instead(name) if instead and name in self.weights else backend.whole(weight)
            if replica is not None:
                replica.get_parameter(name).data = (team.slice_of(replica, name, value) if team else value).to(device)
        if replica is not None:
            replica.sharded = False
            replica.take_path_of(self.network)
            replica.to(device)
            if team:
                team.connect(replica)
        return replica

    def refill(self, replica: Network) -> None:
        """Bring a whole copy up to date where it lies."""
        for name, weight in self.weights.items():
            replica.get_parameter(name).data.copy_(backend.whole(weight))

    def export(self, folder: Path, card: dict[str, Any], instead: Callable[[str], Tensor] | None = None) -> None:
        """`instead` gives other values for the trained weights, which may be more precise than the export is."""
        generator = export_noise(self.role.spec, self.flags.seed)
        rounded = instead and (lambda name: round_stochastically(instead(name).cpu(), self.role.dtype, generator))
        replica = self.replica(torch.device("cpu") if distributed.rank() == 0 else None, rounded)

        def write() -> None:
            assert replica is not None and self.role.contract is not None
            require_finite(dict(replica.named_parameters()))
            write_model(replica, self.role.spec, self.role.contract, card, folder, generator)

        distributed.on_first_rank(write)

    def _drop_non_finite_gradients(self, *_: object) -> None:
        """Without ZeRO or half precision, DeepSpeed applies any gradient. AdamW passes over weights without one."""
        if not math.isfinite(self.model.get_global_grad_norm()):
            self._adam.zero_grad(set_to_none=True)

    def _count(self, applied: bool) -> None:
        self.applied += applied
        self.skipped += not applied
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if not applied:
            warn(f"Skipped an update with a non-finite gradient ({self.skipped} so far).")
        if self.skipped_in_a_row >= self.flags.max_skipped_steps:
            raise TercetError(
                f"{self.skipped_in_a_row} updates in a row had a non-finite gradient. Lower "
                f"--{self.role.options.prefix}learning_rate, or use --dtype bf16 or fp32 in place of fp16."
            )


@dataclass(frozen=True)
class Job:
    trainer: Trainer
    work: Sequence[Work]
    rate_factor: float
    prefix: str = ""  # of its metrics


def update_together(jobs: Sequence[Job], all_or_none: bool) -> dict[str, float]:
    """With `all_or_none`, a non-finite gradient in one trainer skips the updates of all."""
    if all_or_none:
        overflowed = False
        for job in jobs:
            with job.trainer.watching_gradients() as finite:
                job.trainer.accumulate(job.work, final=False)
            overflowed |= not torch.stack(finite).all()
        overflowed = bool(distributed.largest(int(overflowed)))
        for job in jobs:
            job.trainer.conclude(spoil=overflowed)
    results = (
        it.trainer.step(it.rate_factor) if all_or_none else it.trainer.update(it.work, it.rate_factor) for it in jobs
    )
    return {
        job.prefix + name: value for job, result in zip(jobs, results, strict=True) for name, value in result.items()
    }


def require_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise TercetError(f"{name} is not finite, so nothing is saved. Start again with a lower learning rate.")


def _without_weights(network: Network) -> Network:
    """A copy of the module tree with empty parameters, tied as in the original."""
    empty: dict[int, Any] = {
        id(weight): nn.Parameter(weight.new_empty(0), weight.requires_grad) for weight in network.parameters()
    }
    return copy.deepcopy(network, empty)
