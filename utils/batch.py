"""Batches without padding: one flat run of real tokens, and the indices that find things in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

MIN_SHARED_TOKENS = 8  # below this, sharing a prefix costs more than it saves


@dataclass(frozen=True)
class Sample:
    """One sequence. `mask` marks the tokens that a loss or an action covers, and is never set on the first."""

    ids: Ints  # [length]
    mask: NDArray[np.bool_]  # [length]

    @classmethod
    def of(cls, context: Sequence[int] | Ints, answer: Sequence[int] | Ints = ()) -> "Sample":
        ids = np.concatenate([context, answer]).astype(np.int64)
        return cls(ids, np.arange(len(ids)) >= len(context))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def prompt(self) -> Ints:
        return self.ids[: self.mask.argmax()]

    @property
    def answer(self) -> Ints:
        return self.ids[self.mask]


Row = tuple[Sample, ...]
"""Samples that stay together in a micro-batch: one, or the two sides of a pair."""


def token_count(row: Row) -> int:
    return sum(map(len, row))


def common_prefix(first: Sequence[int] | Ints, second: Sequence[int] | Ints) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(np.asarray(first[:size]) != np.asarray(second[:size]))
    return int(differences[0]) if len(differences) else size


def shared_tokens(earlier: Sample, sample: Sample) -> int:
    """How many of a sample's first tokens a packed batch takes from the sample before it."""
    count = common_prefix(earlier.ids, sample.ids[:-1])
    return count if count >= MIN_SHARED_TOKENS else 0


@dataclass(frozen=True)
class Batch:
    """N samples with K tokens in all, M of them masked.

    A sample that starts like the one before it borrows that prefix, so only T <= K tokens are computed:
    a pair's prompt runs once. `before` and `last` index the K tokens, and `sources` maps those to the T.
    """

    samples: Sequence[Sample]
    own_lengths: list[int]  # [N] tokens that each sample adds to the run
    input_ids: Tensor  # [T]
    positions: Tensor  # [T]
    sources: Tensor  # [K]
    own_offsets: Tensor  # [N + 1] int32, boundaries among the T
    offsets: Tensor  # [N + 1] int32, boundaries among the K
    targets: Tensor  # [M] ids of the masked tokens
    before: Tensor  # [M] the token that precedes each of them
    last: Tensor  # [N] each sample's final token

    @classmethod
    def pack(
        cls, samples: Sequence[Sample], device: torch.device, share: bool = True, known: Sequence[int] = ()
    ) -> "Batch":
        """`known` says how many of each sample's first tokens are in a cache. Those have no source here."""
        known = known or [0] * len(samples)
        share = share and not any(known)
        positions: list[Ints] = []
        sources: list[Ints] = []
        size = 0
        for index, sample in enumerate(samples):
            shared = shared_tokens(samples[index - 1], sample) if index and share else 0
            earlier = sources[-1][:shared] if shared else np.full(known[index], -1)
            own = np.arange(size, size + len(sample) - len(earlier))
            sources.append(np.concatenate([earlier, own]))
            positions.append(np.arange(len(earlier), len(sample)))
            size += len(own)

        tensor = partial(upload, device=device)
        own_lengths = [len(own) for own in positions]
        offsets = np.cumsum([0, *map(len, samples)])
        return cls(
            samples=samples,
            own_lengths=own_lengths,
            input_ids=tensor(np.concatenate([sample.ids[own] for sample, own in zip(samples, positions, strict=True)])),
            positions=tensor(np.concatenate(positions)),
            sources=tensor(np.concatenate(sources)),
            own_offsets=tensor(np.cumsum([0, *own_lengths], dtype=np.int32)),
            offsets=tensor(offsets.astype(np.int32)),
            targets=tensor(np.concatenate([sample.answer for sample in samples])),
            before=tensor(np.flatnonzero(np.concatenate([sample.mask for sample in samples])) - 1),
            last=tensor(offsets[1:] - 1),
        )

    @property
    def lengths(self) -> list[int]:
        return [len(sample) for sample in self.samples]

    @property
    def answer_lengths(self) -> list[int]:
        return [int(sample.mask.sum()) for sample in self.samples]

    def per_sample_sums(self, values: Tensor) -> Tensor:
        """[M] -> [N]"""
        return torch.stack([part.sum() for part in values.split(self.answer_lengths)])


def pad(sequences: Sequence[Ints], device: torch.device, value: int = 0, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and a mask of real tokens, both [N, longest], for the models that cannot take a packed batch."""
    lengths = np.array([len(sequence) for sequence in sequences])
    real = np.arange(lengths.max()) < lengths[:, None]
    real = real[:, ::-1].copy() if left else real
    ids = np.full(real.shape, value, dtype=np.int64)
    ids[real] = np.concatenate(sequences)
    return upload(ids, device), upload(real, device)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """The host does not wait for the device's earlier work."""
    return torch.from_numpy(values).to(device, non_blocking=True)
