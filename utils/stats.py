"""The statistics that summaries and verdicts rest on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z_95 = 1.959964


def wins(margins: ArrayLike) -> NDArray[np.float64]:
    """1 for a positive margin, 0 for a negative one, a half for a tie."""
    return (np.sign(np.asarray(margins, dtype=np.float64)) + 1) / 2


def wilson_interval(rate: float, count: int) -> list[float]:
    """The 95% interval of a rate seen in `count` trials."""
    spread = Z_95**2 / count
    centre, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return [max((centre - half) / (1 + spread), 0.0), min((centre + half) / (1 + spread), 1.0)]


def mean_interval(values: ArrayLike) -> list[float]:
    """The 95% interval of a mean, by the normal approximation."""
    values = np.asarray(values, dtype=np.float64)
    half = Z_95 * values.std(ddof=min(len(values) - 1, 1)) / math.sqrt(len(values))
    return [float(values.mean() - half), float(values.mean() + half)]


def correlation(first: ArrayLike, second: ArrayLike) -> float | None:
    """Pearson's r, or None where one side is constant."""
    first, second = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    return float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else None


@dataclass
class RunningMoments:
    """Mean and deviation of everything seen so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # summed squared distance from the mean

    def add(self, values: Sequence[float]) -> None:
        for value in values:
            self.count += 1
            distance = value - self.mean
            self.mean += distance / self.count
            self.squares += distance * (value - self.mean)

    def standardise(self, values: Sequence[float]) -> NDArray[np.float64]:
        deviation = math.sqrt(self.squares / self.count)
        return (np.array(values) - self.mean) / deviation if deviation else np.zeros(len(values))
