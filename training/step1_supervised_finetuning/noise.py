"""Text infilling, as in BART's pretraining: each span of the source becomes one mask token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tercet.utils.batch import Ints, Row, Sample
from tercet.utils.data.rows import Rows


def span_lengths(tokens: int, fraction: float, mean: float, generator: np.random.Generator) -> list[int]:
    """Poisson lengths that add up to `fraction` of the tokens. A span of length 0 only inserts a mask."""
    left = int(tokens * fraction + generator.random())
    lengths = []
    while left:
        lengths.append(min(int(generator.poisson(mean)), left))
        left -= lengths[-1]
    return lengths


def infill(ids: Ints, mask_id: int, fraction: float, mean: float, generator: np.random.Generator) -> list[int]:
    lengths = generator.permutation(span_lengths(len(ids), fraction, mean, generator))
    gaps = len(ids) - int(lengths.sum()) + 1  # around the tokens that stay
    places = np.sort(generator.choice(gaps, len(lengths), replace=len(lengths) > gaps))
    noised: list[int] = []
    read = masked = 0
    for place, length in zip(places, lengths, strict=True):
        noised += [*ids[read : place + masked], mask_id]
        masked += length
        read = place + masked
    return [*noised, *ids[read:]]


@dataclass(frozen=True)
class Noised:
    """Rows whose sources are masked afresh in every epoch. The tokenizer's special tokens around them stay."""

    rows: Rows
    mask_id: int
    frame: tuple[int, int]  # how many special tokens open and close a source
    fraction: float
    mean: float
    limit: int
    seed: int
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int] | Ints) -> list[Row]:
        return [(self._noised(row[0], index),) for index, row in zip(indices, self.rows.take(indices), strict=True)]

    @property
    def lengths(self) -> Ints:
        return self.rows.lengths

    @property
    def tokens(self) -> Ints:
        return self.rows.tokens

    def _noised(self, sample: Sample, index: int) -> Sample:
        source = sample.ids[~sample.mask]
        start, end = self.frame[0], len(source) - self.frame[1]
        generator = np.random.default_rng([self.seed, self.epoch, index])
        inside = infill(source[start:end], self.mask_id, self.fraction, self.mean, generator)
        return Sample.of([*source[:start], *inside[: self.limit - sum(self.frame)], *source[end:]], sample.answer)
