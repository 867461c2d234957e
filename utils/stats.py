"""The statistics that summaries and verdicts rest on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z_95 = 1.959964
SIGNIFICANCE = 0.05
JUDGED_ANEW, FEWEST_TO_JUDGE = 1024, 8
OUTLYING = 10  # deviations
SKETCH_SIZE = 4096


def wins(margins: ArrayLike) -> NDArray[np.float64]:
    """1 for a positive margin, 0 for a negative one, a half for a tie."""
    return (np.sign(np.asarray(margins, dtype=np.float64)) + 1) / 2


def wilson_interval(rate: float, count: int) -> list[float]:
    """The 95% interval of a rate seen in `count` trials."""
    spread = Z_95**2 / count
    centre, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return [max((centre - half) / (1 + spread), 0.0), min((centre + half) / (1 + spread), 1.0)]


def sign_test(won: int, lost: int) -> float:
    """The chance of a tally this uneven, either way, between equals. Ties say nothing."""
    return min(2 * sum(math.comb(won + lost, count) for count in range(min(won, lost) + 1)) / 2 ** (won + lost), 1.0)


def mean_interval(values: ArrayLike) -> list[float]:
    """The 95% interval of a mean, by the normal approximation."""
    values = np.asarray(values, dtype=np.float64)
    half = Z_95 * values.std(ddof=min(len(values) - 1, 1)) / math.sqrt(len(values))
    return [float(values.mean() - half), float(values.mean() + half)]


def correlation(first: ArrayLike, second: ArrayLike) -> float | None:
    """Pearson's r, or None where one side is constant."""
    first, second = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    return float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else None


def sketch(keys: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The smallest of the keys' hashes."""
    hashes = keys.astype(np.uint64)
    for _ in range(2):
        hashes = (hashes ^ hashes >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    hashes.sort()
    return hashes[np.diff(hashes, prepend=~hashes[:1]) != 0][:SKETCH_SIZE]


def count_distinct(sketches: Sequence[NDArray[np.uint64]]) -> float:
    """Of the keys behind all the sketches: exactly if they are few, else to about 2% (Bar-Yossef et al., 2002)."""
    smallest = np.unique(np.concatenate(sketches))[:SKETCH_SIZE]
    return len(smallest) if len(smallest) < SKETCH_SIZE else (SKETCH_SIZE - 1) * 2.0**64 / float(smallest[-1])


@dataclass
class RunningMoments:
    """Mean and deviation of everything seen so far, but for outliers.

    The latest values are judged anew each time, since the first few cannot show what is usual.
    """

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # summed squared distance from the mean
    latest: list[float] = field(default_factory=list)  # not yet in the three above

    def add(self, values: Sequence[float]) -> None:
        seen = np.array([*self.latest, *values])
        settled = max(len(seen) - max(JUDGED_ANEW, len(values)), 0)
        self.count, self.mean, self.squares = self._with(seen[:settled][_usual(seen)[:settled]])
        self.latest = seen[settled:].tolist()

    @property
    def deviation(self) -> float:
        return self._mean_and_deviation()[1]

    def standardise(self, values: ArrayLike) -> NDArray[np.float64]:
        mean, deviation = self._mean_and_deviation()
        distances = np.asarray(values, dtype=np.float64) - mean
        return distances / deviation if deviation else distances * 0

    def _mean_and_deviation(self) -> tuple[float, float]:
        latest = np.array(self.latest)
        count, mean, squares = self._with(latest[_usual(latest)])
        if not squares:  # nothing but the outliers has differed so far
            count, mean, squares = self._with(latest)
        return mean, math.sqrt(squares / count) if squares else 0.0

    def _with(self, values: NDArray[np.float64]) -> tuple[int, float, float]:
        """By Chan et al.'s (1979) formula for joining two samples."""
        if not len(values):
            return self.count, self.mean, self.squares
        centre = float(values[0] + (values - values[0]).mean())  # exact where all are equal
        count, distance = self.count + len(values), centre - self.mean
        squares = float(np.square(values - centre).sum()) + distance**2 * self.count * len(values) / count
        return count, self.mean + distance * len(values) / count if self.count else centre, self.squares + squares


def _usual(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """All but the outliers: low values far from the upper 95%, and the highest one if it stands far above all others.

    High values that recur are rare successes, and count however far they lie from the rest.
    """
    if len(values) < FEWEST_TO_JUDGE:
        return np.ones(len(values), dtype=bool)
    bulk = np.sort(values)[math.ceil(len(values) / 20) :]
    if bulk[-1] - bulk[-2] > OUTLYING * bulk[:-1].std(ddof=1):
        bulk = bulk[:-1]
    lowest = bulk.mean() - OUTLYING * bulk.std(ddof=1)
    if bulk[0] == bulk[-1]:  # any lower values are then rare failures, of which the mildest sets the scale
        gaps = bulk[0] - values[values < bulk[0]]
        lowest = bulk[0] - (OUTLYING * gaps.min() if len(gaps) > 1 else 0.0)
    return (lowest <= values) & (values <= bulk[-1])
